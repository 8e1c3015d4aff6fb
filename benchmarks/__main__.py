"""Runs the CPU benchmarks in turn, and writes each one's table to docs/performance.md."""

import argparse
import contextlib
import datetime
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import psutil

from benchmarks.catalog import BENCHMARKS, NEEDS, Benchmark
from benchmarks.page import table_names, write_table
from benchmarks.provenance import describe_commit, describe_processor
from benchmarks.table import Table

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "performance.md"


class BenchmarkError(Exception):
    """A benchmark gave no table."""


def measure(module: str, arguments: Sequence[str], time_limit_s: float) -> Table:
    """Runs a benchmark in a process of its own, so that a crash or a hang costs only its table."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "table.json"
        command = [sys.executable, "-m", module, *arguments, f"--json={result}"]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                process.wait(time_limit_s)
            except subprocess.TimeoutExpired:
                raise BenchmarkError(f"it passed its limit of {time_limit_s:g} s") from None
            finally:
                if process.poll() is None:
                    _kill_with_descendants(psutil.Process(process.pid))
        # The status alone does not tell, since it is also 1 after a missed target.
        if not result.exists():
            raise BenchmarkError(f"it ended with status {process.returncode}, and gave no table")
        return msgspec.json.decode(result.read_bytes(), type=Table)


def _kill_with_descendants(parent: psutil.Process) -> None:
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _caption(benchmark: Benchmark, *, quick: bool) -> str:
    """The command has placeholders, since a path means nothing on another machine."""
    words = ["python -m benchmarks", benchmark.name]
    words += [f"--{need} {need.upper()}" for need in benchmark.needs]
    if quick:
        words.append("--quick")
    caption = (
        f"Measured by `{' '.join(words)}` at {describe_commit(ROOT, PAGE)}, "
        f"on {describe_processor()}, on {datetime.date.today()}."
    )
    return f"{caption} A quick run's figures mean nothing." if quick else caption


def run(
    benchmarks: Sequence[Benchmark],
    paths: Mapping[str, Path],
    page: Path | None,
    tiny_model: Path | None = None,
) -> int:
    """Returns the exit status. With a tiny model, the run is a quick one."""
    quick = tiny_model is not None
    outcomes = {benchmark.name: "not run" for benchmark in benchmarks}
    status = 0
    try:
        for benchmark in benchmarks:
            if lacking := benchmark.lacks(paths, quick=quick):
                outcomes[benchmark.name] = f"skipped, since it needs {_as_flags(lacking)}"
                continue
            print(f"\n## {benchmark.name}", flush=True)
            caption = _caption(benchmark, quick=quick)
            arguments = benchmark.arguments(paths, tiny_model)
            started_at = time.monotonic()
            try:
                table = measure(benchmark.module, arguments, benchmark.time_limit_s)
            except BenchmarkError as error:
                outcomes[benchmark.name] = f"FAILED: {error}"
                status = 1
                continue
            if page:
                write_table(page, benchmark.name, table, caption)
            outcomes[benchmark.name] = f"done in {(time.monotonic() - started_at) / 60:.1f} minutes"
            if table.has_missed and not quick:
                outcomes[benchmark.name] += ", and missed a target"
    except KeyboardInterrupt:
        status = 130
    print()
    for name, outcome in outcomes.items():
        print(f"{name:17}{outcome}")
    return status


def _as_flags(needs: Sequence[str]) -> str:
    return " and ".join(f"--{need}" for need in needs)


def _print_list(benchmarks: Sequence[Benchmark]) -> None:
    print(f"{'name':17}{'minutes':>7}  {'module':28}needs")
    for each in benchmarks:
        needs = _as_flags(each.needs)
        print(f"{each.name:17}{each.minutes:7.1f}  {each.module:28}{needs}".rstrip())
    print(f"{'all of these':17}{sum(each.minutes for each in benchmarks):7.1f}")


def _new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default all benchmarks")
    parser.add_argument("--list", action="store_true", help="show names, rough minutes and needs")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write there; a new file starts as the page"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="use the smallest sizes, to check that the benchmarks run; writes only to --output",
    )
    for need, meaning in NEEDS.items():
        parser.add_argument(f"--{need}", dest=need, type=Path, metavar="PATH", help=meaning)
    return parser


def _chosen(names: Sequence[str]) -> list[Benchmark]:
    by_name = {benchmark.name: benchmark for benchmark in BENCHMARKS}
    if unknown := [name for name in names if name not in by_name]:
        raise ValueError(f"no benchmark is named {' or '.join(unknown)}; --list shows the names")
    return [by_name[name] for name in dict.fromkeys(names or by_name)]


def _given_paths(given: argparse.Namespace) -> dict[str, Path]:
    paths = {need: path.resolve() for need in NEEDS if (path := getattr(given, need))}
    for need, path in paths.items():
        if need != "layers" and not path.exists():
            raise ValueError(f"--{need}: {path} does not exist")
    return paths


def _prepared_page(given: argparse.Namespace, benchmarks: Sequence[Benchmark]) -> Path | None:
    """Returns the file to write to, once it is sure to have a place for each table."""
    if given.quick and not given.output:
        return None
    page: Path = (given.output or PAGE).resolve()
    if given.quick and page.is_relative_to(PAGE.parent):
        raise ValueError("the figures of --quick mean nothing, so it does not write to the docs")
    if not page.exists():
        shutil.copyfile(PAGE, page)
    names = table_names(page)
    if misplaced := [each.name for each in benchmarks if names.count(each.name) != 1]:
        raise ValueError(f"{page} must have one pair of markers for {', '.join(misplaced)}")
    return page


def main(argv: Sequence[str] | None = None) -> int:
    parser = _new_parser()
    given = parser.parse_intermixed_args(argv)
    try:
        benchmarks = _chosen(given.names)
        if given.list:
            _print_list(benchmarks)
            return 0
        paths = _given_paths(given)
        page = _prepared_page(given, benchmarks)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not given.quick:
        return run(benchmarks, paths, page)

    from benchmarks.random_models import tiny_checkpoint  # it loads torch

    with tempfile.TemporaryDirectory() as folder:
        return run(benchmarks, paths, page, tiny_checkpoint(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
