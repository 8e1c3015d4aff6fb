"""The GPU check, as far as it can be checked without a GPU."""

import argparse
import json
import re
import runpy
import subprocess
import sys

import psutil
import pytest

from benchmarks.server import has_ended, wait_for
from tests.gpu import check
from tests.gpu.check import ROOT, Machine, choose_items, run_item, run_items
from tests.gpu.items import GROUPS, ITEMS, Command, Item, Need

ONE_GPU = Machine(gpus=["0"], free_gib=79)
COMMANDS = [(item.name, command) for item in ITEMS.values() for command in item.commands]
EVERY_GPU_TEST = "tests/gpu tests/kernels/cuda --ignore=tests/kernels/cuda/test_compiling.py"

# The check runs from a plain source tree, where the C++ extension has not been built.
COLLECT_WITHOUT_THE_EXTENSION = """
import json, os, sys, pytest
sys.modules["kvbaton.kernels.cpu._native"] = None
import benchmarks.adapters, benchmarks.gpu, benchmarks.planning, tests.gpu.sweep_tiles

class Recorder:
    def pytest_collection_finish(self, session):
        self.tests = [test.nodeid for test in session.items]

# Otherwise each run loads every plugin, and ends with five collections of garbage.
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
options = ["--collect-only", "-qq", "-pxdist.plugin", "-pno:unraisableexception"]
selections = []
for arguments in json.load(sys.stdin):
    status = pytest.main(options + arguments, [recorder := Recorder()])
    assert status == 0, arguments
    selections.append(recorder.tests)
print(json.dumps(selections))
"""


def test_each_item_selects_tests_and_together_they_select_every_gpu_test():
    selections = [command.arguments for _, command in COMMANDS if command.module == "pytest"]
    listing = subprocess.run(
        [sys.executable, "-c", COLLECT_WITHOUT_THE_EXTENSION],
        input=json.dumps([EVERY_GPU_TEST.split(), *selections]),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert listing.returncode == 0, listing.stdout + listing.stderr
    every_test, *selected = json.loads(listing.stdout.splitlines()[-1])
    assert set(every_test) - set().union(*selected) == set()

    # Otherwise a renamed test could drop out of one item, or into another that cannot run it.
    for arguments, tests in zip(selections, selected, strict=True):
        if "-k" in arguments:
            expression = arguments[arguments.index("-k") + 1]
            among = set().union(*selected) if expression.startswith("not") else tests
            for word in set(re.findall(r"[\w.-]+", expression)) - {"not", "or"}:
                assert any(word in test for test in among), f"{word} names no test"


class Parsed(Exception):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "command",
    [pytest.param(each, id=name) for name, each in COMMANDS if each.module != "pytest"],
)
def test_each_other_command_parses(command, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        _, unknown = parse(*arguments)
        raise Parsed(*unknown)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [command.module, *command.arguments])
    with pytest.raises(Parsed) as parsed:
        runpy.run_module(command.module, run_name="__main__")
    flags_for_serve = ("--mixed=1",) if command.module == "benchmarks.adapters" else ()
    assert parsed.value.args == flags_for_serve


def test_the_page_has_a_row_for_each_item():
    page = (ROOT / "docs/gpu.md").read_text()
    section = page.split("\n## Not run on real hardware\n")[1].split("\n##")[0]
    expected = []
    for group, items in GROUPS.items():
        expected.append(f"| **`{group}`** | | | |")
        for item in items:
            need = f" {item.need.value} " if item.need else " "
            expected.append(f"| `{item.name}` | {item.covers} | {item.minutes} |{need}|")
    assert re.findall(r"^\| [*`].*", section, re.MULTILINE) == expected
    assert max(item.minutes for item in ITEMS.values()) * 60 < 0.8 * check.LIMIT_S


def test_a_name_is_an_item_or_a_group_and_no_item_runs_twice():
    assert not ITEMS.keys() & GROUPS.keys()
    assert len(choose_items(["all"])) == sum(map(len, GROUPS.values()))
    chosen = choose_items(["gpt-oss", "flagships"])
    names = ["gpt-oss", "deepseek", "deepseek-served", "gpt-oss-served"]
    assert [item.name for item in chosen] == names


@pytest.mark.parametrize(
    ("argument", "status", "words"),
    [
        ("--list", 0, "two-gpus-ranks"),
        ("kernel", 2, "there is no item 'kernel'"),
        ("--checkpoint=nowhere", 2, "nowhere has no config.json"),
    ],
)
def test_the_script_lists_its_items_and_names_a_wrong_argument(argument, status, words, tmp_path):
    run = subprocess.run(
        [ROOT / "tests/gpu/check.sh", argument],
        env={"PYTHON": sys.executable, "PATH": "/usr/bin:/bin"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == status
    assert words in run.stdout + run.stderr


def test_an_item_passes_only_if_a_test_ran_and_none_failed(tmp_path, capfd):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): raise ValueError\n"
        "def test_absent(): pytest.skip()\n"
    )

    def item(name, *keywords, need=None):
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        commands = [Command("pytest", [str(tmp_path), "-k", k], environment) for k in keywords]
        return Item(name, 1, "", commands, need)

    items = [
        item("sound", "good or absent"),
        item("broken", "bad", "good"),
        item("all-skipped", "absent"),
        item("empty", "nothing"),
        item("pair", "good", need=Need.TWO_GPUS),
    ]
    assert run_items(items, ONE_GPU, 60) == 1
    summary = capfd.readouterr().out.split("=== Summary\n")[1]
    assert [re.sub(r" +\d+ s  ", ": ", line) for line in summary.splitlines()] == [
        "passed  sound: tests: 1 passed, 1 skipped",
        "failed  broken: tests: 1 failed; tests: 1 passed",
        "failed  all-skipped: no test ran (1 skipped)",
        "failed  empty: no test ran (pytest exited with 5)",
        "skipped pair: it needs two GPUs, and this machine has one",
        "1 passed, 3 failed, 1 skipped",
    ]
    assert run_items(items[-1:], ONE_GPU, 60) == check.SOME_SKIPPED


def test_the_limit_ends_an_item_and_what_it_started(tmp_path):
    (tmp_path / "hanging.py").write_text(
        "import pathlib, subprocess\n"
        "child = subprocess.Popen(['sleep', '60'], start_new_session=True)\n"
        "pathlib.Path(__file__).with_name('pid').write_text(str(child.pid))\n"
        "child.wait()\n"
    )
    item = Item("hang", 1, "", [Command("hanging", [], {"PYTHONPATH": str(tmp_path)})])
    assert run_item(item, ONE_GPU, 2) == ("failed", "it was stopped after 2 s")
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), 5)
