"""Codex CLI and Vercel's AI SDK, unchanged, go round a tool loop through a handoff."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.server import Server
from tests.support.live import Growth
from tests.support.real_model import REAL_MODEL
from tests.support.tool_caller import ANSWER, THOUGHT, Errand, ask, save_tool_caller

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(600)

SECRET = "swordfish"  # only a tool that really ran can know it
PATCH = '*** Begin Patch\n*** Add File: new.txt\n+Grüße "you"\n*** End Patch'
SCRIPT = 'text(await tools.exec_command({cmd: "cat secret.txt"}));'
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b5500"
    "00000a49444154789c636000000002000148afa4710000000049454e44ae426082"
)
CODEX_ERRANDS = {
    "function": Errand("exec_command", {"cmd": "cat secret.txt"}, SECRET),
    "namespace": Errand("goals__get_goal", {}, "remainingTokens"),
    "image": Errand("view_image", {"path": "dot.png"}, "Left out: an image"),
    "patch": Errand("apply_patch", {"input": PATCH}, "A new.txt"),
    "search": Errand("tool_search", {"query": "goal"}, "goals__get_goal"),
    "script": Errand("exec", {"input": SCRIPT}, SECRET),
}
SDK_ERRANDS = {
    "function": Errand("read_file", {"path": "secret.txt"}, SECRET),
    "namespace": Errand("files__read_file", {"path": "./secret.txt"}, SECRET),
    "custom": Errand("open", {"input": "secret.txt"}, SECRET),
    "shell": Errand("shell", {"commands": ["cat secret.txt"]}, SECRET),
    "apply_patch": Errand("apply_patch", {"type": "delete_file", "path": "secret.txt"}, SECRET),
}
# Codex picks its tools by the model's name, and has further ones for the names that it knows.
OWN_NAME, WITH_PATCHES, WITH_SCRIPTS = "caller", "gpt-5.5", "gpt-6.3-astra"


def serve(folder, errands):
    save_tool_caller(folder, errands, max_len=1 << 16)  # nearly every byte is a token
    names = ["--served-model-name", OWN_NAME, WITH_PATCHES, WITH_SCRIPTS]
    return Server(folder, "--api-key=key", *names)


@pytest.fixture(scope="module")
def codex_server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("codex"), CODEX_ERRANDS) as server:
        yield server


@pytest.fixture(scope="module")
def sdk_server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("sdk"), SDK_ERRANDS) as server:
        yield server


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "workspace"
    folder.mkdir()
    (folder / "secret.txt").write_text(SECRET)
    return folder


@pytest.fixture
def run_node(isolated, tmp_path, workspace):
    def run(*arguments, **variables):
        node = Path(os.environ["NODE_CLIENTS"]) / "bin/node"
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | variables
        return subprocess.run(
            [node, *arguments],
            env=environment,
            cwd=workspace,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )

    return run


@pytest.fixture
def codex(run_node, tmp_path):
    """Runs Codex with the configuration in the docs, and returns the events that it prints."""

    def run(server, model, *arguments):
        manual = (HERE.parents[1] / "docs/agents.md").read_text()
        configuration = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
        (tmp_path / ".codex").mkdir(exist_ok=True)
        (tmp_path / ".codex/config.toml").write_text(
            configuration.replace("http://localhost:8000", server.url)
        )
        program = Path(os.environ["NODE_CLIENTS"]) / "node_modules/.bin/codex"
        options = ["--skip-git-repo-check", "--json", f"--model={model}"]
        ended = run_node(program, "exec", *options, *arguments, KVBATON_API_KEY="key")
        print(ended.stdout)
        return [json.loads(line) for line in ended.stdout.splitlines()]

    return run


def texts(events, item_type):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item["text"] for item in items if item["type"] == item_type]


@pytest.mark.parametrize(
    ("errand", "model"),
    [
        ("function", OWN_NAME),
        ("namespace", OWN_NAME),
        ("search", WITH_PATCHES),
        ("script", WITH_SCRIPTS),
    ],
)
def test_codex_runs_a_tool_and_gets_an_answer(codex, codex_server, errand, model):
    growth = Growth(codex_server)
    events = codex(codex_server, model, ask(errand))
    assert texts(events, "agent_message") == [ANSWER]
    assert events[-1]["type"] == "turn.completed"
    growth.assert_moved(2)
    if model == OWN_NAME:  # for the others Codex asks for no summary
        assert texts(events, "reasoning") == [THOUGHT]
        usage = events[-1]["usage"]
        assert usage["cached_input_tokens"] > 0.45 * usage["input_tokens"]


def test_codex_applies_a_patch_from_a_custom_tool(codex, codex_server, workspace):
    events = codex(codex_server, WITH_PATCHES, "--sandbox=workspace-write", ask("patch"))
    assert texts(events, "agent_message") == [ANSWER]
    assert (workspace / "new.txt").read_text() == 'Grüße "you"\n'


def test_codex_goes_on_after_it_has_viewed_an_image(codex, codex_server, workspace):
    (workspace / "dot.png").write_bytes(PNG)
    assert texts(codex(codex_server, OWN_NAME, ask("image")), "agent_message") == [ANSWER]


def test_codex_recognises_a_context_overflow(codex, server):
    events = codex(server, REAL_MODEL, "word " * 9000)
    assert "ran out of room in the model's context window" in events[-1]["error"]["message"]


@pytest.fixture
def ai_sdk(run_node, sdk_server, tmp_path):
    """Returns the steps of an errand, which must be the same with a stream and without."""

    def run(errand, **options):
        # Node looks for packages beside the program.
        program = shutil.copy(HERE / "programs/use_ai_sdk.mjs", tmp_path)
        (tmp_path / "node_modules").symlink_to(Path(os.environ["NODE_CLIENTS"]) / "node_modules")
        api = {"OPENAI_BASE_URL": f"{sdk_server.url}/v1", "OPENAI_API_KEY": "key"}
        growth = Growth(sdk_server)
        ended = run_node(program, errand, ask(errand), json.dumps(options), MODEL=OWN_NAME, **api)
        assert ended.returncode == 0
        whole, streamed = json.loads(ended.stdout)
        assert whole == streamed
        assert [step["text"] for step in whole] == ["", ANSWER]
        assert len(whole[0]["results"]) == 1
        growth.assert_moved(4)
        return whole

    return run


@pytest.mark.parametrize("errand", SDK_ERRANDS)
def test_the_ai_sdk_runs_a_tool_and_refers_to_stored_items(ai_sdk, errand):
    _, second = ai_sdk(errand)
    assert "item_reference" in second["sent"]


@pytest.mark.parametrize("errand", SDK_ERRANDS)
def test_the_ai_sdk_shows_and_returns_the_reasoning_without_a_store(ai_sdk, errand):
    first, second = ai_sdk(errand, store=False, forceReasoning=True, reasoningSummary="auto")
    assert first["reasoning"] == THOUGHT
    assert "reasoning" in second["sent"]
    assert "item_reference" not in second["sent"]
