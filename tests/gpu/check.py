"""Runs items of the GPU check one after another, and sums up what became of them.

The exit status is 0 if all passed, 1 if any failed, and 77 if the others passed but some were
skipped.
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

from tests.gpu.items import GROUPS, ITEMS, MODELS, Need

ROOT = Path(__file__).parents[2]
LIMIT_S = 570  # with the start and the summary, the whole command then ends within ten minutes
LARGE_CARD_GIB = 70
SOME_SKIPPED = 77  # as in Automake

# It is a process of its own, so that this one holds no memory on any card.
_PRINT_FREE_BYTES = """
import torch
for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(torch.cuda.mem_get_info(number)[0])
"""


class Machine(NamedTuple):
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    free_gib: float  # on the first
    checkpoint: Path | None = None
    is_isolated: bool = False

    def lack(self, need):
        """Says why the need is not met here, or returns None."""
        if need is Need.LARGE_CARD and self.free_gib < LARGE_CARD_GIB:
            return f"it needs {LARGE_CARD_GIB} GiB of free GPU memory, not {self.free_gib:.0f}"
        if need is Need.TWO_GPUS and len(self.gpus) < 2:
            return "it needs two GPUs, and this machine has one"
        if need is Need.CHECKPOINT and not self.checkpoint:
            return "it needs --checkpoint FOLDER"
        if need is Need.NAMESPACES and not self.is_isolated:
            return "it needs the namespaces of tests/rigs/isolate.sh"
        return None


class Result(NamedTuple):
    verdict: str  # passed, failed or skipped
    detail: str


def find_machine(checkpoint):
    probe = subprocess.run([sys.executable, "-c", _PRINT_FREE_BYTES], stdout=subprocess.PIPE)
    free_bytes = [int(line) for line in probe.stdout.split()]
    if not free_bytes:
        sys.exit("torch finds no GPU")
    gpus = [str(number) for number in range(len(free_bytes))]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = visible.split(",")[: len(gpus)]
    return Machine(gpus, free_bytes[0] / 2**30, checkpoint, "ISOLATED" in os.environ)


def run_item(item, machine, limit_s):
    if lack := machine.lack(item.need):
        return Result("skipped", lack)
    deadline = time.monotonic() + limit_s
    num_gpus = 2 if item.need is Need.TWO_GPUS else 1
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": ",".join(machine.gpus[:num_gpus]),
            "RANDOM_MODELS": folder,
            "TRAINED_CHECKPOINT": str(machine.checkpoint or ""),
        }
        try:
            results = [
                _run_command(each, Path(folder), environment, deadline) for each in item.commands
            ]
        except subprocess.TimeoutExpired:
            return Result("failed", f"it was stopped after {limit_s:g} s")
    has_failed = any(result.verdict == "failed" for result in results)
    details = "; ".join(result.detail for result in results)
    return Result("failed" if has_failed else "passed", details)


def _run_command(command, folder, environment, deadline):
    arguments = [word.replace(MODELS, str(folder)) for word in command.arguments]
    environment = environment | command.environment
    if command.module != "pytest":
        status = _run_module(command.module, arguments, environment, deadline)
        if status:
            return Result("failed", f"{command.module} exited with {status}")
        return Result("passed", f"{command.module} ran")

    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        # -v names each test as it starts, which shows where an item was when it was stopped.
        options = ["-v", "-rfEs", f"--junitxml={report.name}", f"--basetemp={folder}/pytest"]
        status = _run_module("pytest", options + arguments, environment, deadline)
        counts = _count_tests(report.read())
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    if not counts["passed"] and not counts["failed"]:
        return Result("failed", f"no test ran ({summary or f'pytest exited with {status}'})")
    return Result("failed" if status else "passed", f"tests: {summary}")


def _count_tests(junit_xml):
    counts = Counter()
    if not junit_xml:  # pytest crashed
        return counts
    for case in ElementTree.fromstring(junit_xml).iter("testcase"):
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        elif "skipped" in tags:
            counts["skipped"] += 1
        else:
            counts["passed"] += 1
    return counts


def _run_module(module, arguments, environment, deadline):
    """Returns the exit status. At the deadline, it ends all that it started, and raises."""
    print(f"$ python -m {module} {shlex.join(arguments)}", flush=True)
    process = subprocess.Popen(
        [sys.executable, "-m", module, *arguments], cwd=ROOT, env=environment
    )
    try:
        return process.wait(deadline - time.monotonic())
    finally:
        if process.poll() is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
            for each in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def run_items(items, machine, limit_s):
    """Returns the exit status."""
    lines, counts = [], Counter()
    for item in items:
        print(f"\n=== {item.name}: {item.covers}", flush=True)
        started = time.monotonic()
        verdict, detail = run_item(item, machine, limit_s)
        counts[verdict] += 1
        lines.append(f"{verdict:8}{item.name:19}{time.monotonic() - started:4.0f} s  {detail}")
        print(lines[-1], flush=True)
    print("\n=== Summary", *lines, sep="\n")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    if counts["failed"]:
        return 1
    return SOME_SKIPPED if counts["skipped"] else 0


def choose_items(names):
    """Each name is that of an item or a group, or `all`. Raises KeyError for any other."""
    known = {name: [item] for name, item in ITEMS.items()} | GROUPS | {"all": ITEMS.values()}
    chosen = {item.name: item for name in names for item in known[name]}
    return list(chosen.values())


def print_list():
    print("The minutes are estimates for an H100. A group's name runs all of its items.")
    for group, items in GROUPS.items():
        print(f"\n{group}")
        for item in items:
            need = f" (needs {item.need.value})" if item.need else ""
            print(f"  {item.name:19}{item.minutes} min  {item.covers}{need}")


def main():
    parser = argparse.ArgumentParser(prog="tests/gpu/check.sh", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["basic"],
        metavar="ITEM",
        help="an item, a group, or all (default: basic)",
    )
    parser.add_argument("--list", action="store_true", help="name the items and groups")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FOLDER", help="a 16-bit model, for the item trained"
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=LIMIT_S,
        metavar="SECONDS",
        help="for each item (default: %(default)s)",
    )
    arguments = parser.parse_intermixed_args()
    if arguments.list:
        print_list()
        return 0
    try:
        items = choose_items(arguments.names)
    except KeyError as unknown:
        parser.error(f"there is no item {unknown}; --list names them")
    checkpoint = arguments.checkpoint and arguments.checkpoint.resolve()
    if checkpoint and not (checkpoint / "config.json").is_file():
        parser.error(f"--checkpoint: {checkpoint} has no config.json")
    return run_items(items, find_machine(checkpoint), arguments.limit)


if __name__ == "__main__":
    sys.exit(main())
