import copy
import os
import random
import re
import subprocess

import pytest

from benchmarks.server import KVBATON, Server
from kvbaton.errors import SetupError
from kvbaton_cli.completions import Choice, Completion
from kvbaton_cli.tools.drill.command import Tally, drill
from kvbaton_cli.tools.drill.faults import FAULTS, order_faults


def completion():
    choice = Choice([1, 2], [(-0.5, {"a": -0.5}), (-1.0, {"b": -0.25})], "ab", "length", [0.0, 3.0])
    return Completion({0: choice, 1: copy.deepcopy(choice)}, status=200)


def test_the_tally_tells_lost_changed_and_refused_streams_apart():
    tally, results = Tally(), [completion() for _ in range(6)]
    results[0].choices[0].times = [0.0, 9.0]
    results[1].choices[0].tokens[1] = 3
    results[2].choices[1].logprobs[1][1]["b"] = -0.2500001
    results[3].choices[1].finish_reason = None
    results[4].error = "gone"
    results[5].status = 503
    for result in results:
        tally.add(result, completion())
    assert (tally.streams, tally.changed, tally.refused) == (10, 2, 1)
    assert tally.lost == ["no finish reason", "gone", "gone"]
    assert max(tally.pauses_s) == 9


def test_a_round_has_each_chosen_kind_once_in_an_order_that_the_seed_fixes():
    rounds = [order_faults(FAULTS, random.Random(seed)) for seed in (0, 0, 1)]
    assert rounds[0] == rounds[1] != rounds[2]
    assert set(rounds[0][:5]) == {"kill", "freeze", "pause", "terminate", "drain"}
    assert rounds[0][5:] == ["disconnect", "wave"]
    assert order_faults(["wave", "kill", "wave"], random.Random(0)) == ["kill", "wave"]


@pytest.mark.parametrize(("kinds", "named"), [("kill, flood", "'flood'"), ("", "''")])
def test_an_unknown_kind_of_fault_is_named_before_anything_is_struck(kinds, named):
    with pytest.raises(SetupError, match=f"--fault-kinds has {named}, which is none of kill, "):
        drill(fault_kinds=kinds)


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--prefill=1", "--decode=3", "--threads=1") as started:
        yield started


def run_drill(server, *flags):
    """Returns the line of each fault."""
    ports = (f"--port={server.client.port}", f"--admin-port={server.admin_port}")
    command = [*KVBATON, "drill", *ports, "--tokens=150", "--clients=8", *flags]
    environment = os.environ | {"KVBATON_CLUSTER_TOKEN": server.token}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for line in ("streams lost      0", "streams changed   0", "blocks leaked     0"):
        assert line in run.stdout
    return re.findall(r"^\d+/\d+: (.*)", run.stdout, re.MULTILINE)


def pids(server):
    return {worker["id"]: worker["pid"] for worker in server.workers()}


def test_dropped_links_lose_no_stream_and_restart_no_worker(server):
    before, failovers = pids(server), server.total("failovers_total")
    faults = run_drill(server, "--fault-kinds=disconnect", "--faults=3")
    victims = [re.match(r"disconnect (\S+),", fault)[1] for fault in faults]
    assert len(victims) == 3
    for victim in victims:
        assert server.process.log().count(f"{victim} has joined") == 1 + victims.count(victim)
    assert pids(server) == before
    assert server.total("failovers_total") > failovers


def test_a_wave_kills_three_workers_of_four_and_loses_no_stream(server):
    before, failovers = pids(server), server.total("failovers_total")
    (fault,) = run_drill(server, "--fault-kinds=wave", "--faults=1")
    victims = re.match(r"wave of kills: (.*), which held", fault)[1].split(", ")
    after = pids(server)
    assert (len(victims), len(after)) == (3, 4)
    assert before.keys() - after.keys() == set(victims)
    assert server.total("failovers_total") > failovers
