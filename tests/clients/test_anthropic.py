"""Anthropic's Python SDK, unchanged, through a handoff."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.server import Server
from tests.support.live import Growth
from tests.support.pods import Pods
from tests.support.tool_caller import ANSWER, THOUGHT, Errand, ask, save_tool_caller

PROGRAMS = Path(__file__).parent / "programs"
ERRANDS = {"weather": Errand("weather", {"city": "Tromsø"}, "dry in Tromsø")}
PYTHON_CLIENT = Path(__file__).parents[2] / "clients/python"
pytestmark = pytest.mark.timeout(600)


def test_a_program_written_for_anthropic_works(run, server):
    growth = Growth(server)
    run("python", PROGRAMS / "use_anthropic.py")
    growth.assert_moved(9)


def start(program, *arguments):
    command = [Path(os.environ["CLIENTS"]) / "python", PROGRAMS / program, *arguments]
    return subprocess.Popen(command, env={"PYTHONPATH": PYTHON_CLIENT}, stdout=subprocess.PIPE)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = save_tool_caller(tmp_path_factory.mktemp("caller"), ERRANDS)
    with Server(folder, "--api-key=key", "--served-model-name=caller") as server:
        yield server


@pytest.mark.parametrize("manner", ["whole", "streamed"])
def test_the_sdk_runs_a_tool_and_gets_an_answer(isolated, caller, manner):
    growth = Growth(caller)
    with start("use_anthropic_tools.py", caller.url, ask("weather"), manner) as program:
        first, second = json.load(program.stdout)
    thinking, call = first["content"]
    assert (thinking["thinking"], call["input"]) == (THOUGHT, {"city": "Tromsø"})
    assert [block["text"] for block in second["content"]] == [ANSWER]
    assert (first["stop_reason"], second["stop_reason"]) == ("tool_use", "end_turn")
    assert second["usage"]["cache_read_input_tokens"] > 0
    growth.assert_moved(2)


def test_with_the_resuming_client_the_sdk_sees_nothing_of_a_routers_death(isolated, tiny):
    with Pods(tiny) as pods:
        router = pods.router([pods.worker("mixed", step_s=0.01)], "--served-model-name=tiny")
        with start("use_anthropic_resuming.py", router.url) as program:
            assert program.stdout.readline() == b"begun\n"
            router.kill()
            router.restart()
            resumed = json.load(program.stdout)
        with start("use_anthropic_resuming.py", router.url) as program:
            undisturbed = json.loads(program.stdout.readlines()[-1])
    assert (resumed.pop("resumptions"), undisturbed.pop("resumptions")) == (1, 0)
    assert resumed == undisturbed
    assert resumed["output_tokens"] == 300
