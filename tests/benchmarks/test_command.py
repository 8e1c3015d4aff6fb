"""`python -m benchmarks`, with real processes that stand in for the benchmarks."""

import contextlib
import datetime
import signal

import psutil
import pytest

from benchmarks import __main__ as command
from benchmarks.catalog import Benchmark
from benchmarks.server import has_ended, wait_for

SAMPLE = "tests.benchmarks.sample"
NAMES = ["first", "second", "third"]


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Takes the place of docs/performance.md."""
    page = tmp_path / "docs" / "performance.md"
    page.parent.mkdir()
    page.write_text("".join(f"<!-- table: {n} -->\nold {n}\n<!-- end: {n} -->\n" for n in NAMES))
    monkeypatch.setattr(command, "PAGE", page)
    monkeypatch.setattr(command, "describe_commit", lambda *_: "commit abc1234")
    return page


@pytest.fixture
def run(page, monkeypatch):
    """Runs the command with three benchmarks. The second ends as given, and may have needs."""

    def run(*argv, second="pass", needs=()):
        benchmarks = [
            Benchmark("first", SAMPLE, minutes=1, quick="", flags="pass"),
            Benchmark("second", SAMPLE, minutes=1, quick="", flags=second, needs=needs),
            Benchmark("third", SAMPLE, minutes=1, quick="", flags="pass"),
        ]
        monkeypatch.setattr(command, "BENCHMARKS", benchmarks)
        return command.main([str(word) for word in argv])

    return run


def unchanged(page):
    return [name for name in NAMES if f"old {name}" in page.read_text()]


def test_a_table_is_written_with_its_command_commit_processor_and_date(run, page, tmp_path):
    assert run("second", "--peers", tmp_path, needs=("peers",)) == 0
    assert unchanged(page) == ["first", "third"]
    assert (
        "| pass |\n\n*Measured by `python -m benchmarks second --peers PEERS` at commit abc1234, "
        f"on {command.describe_processor()}, on {datetime.date.today()}.*\n"
    ) in page.read_text()


def test_a_failure_keeps_its_table_is_named_and_stops_no_other(run, page, capsys):
    assert run(second="crash") == 1
    assert unchanged(page) == ["second"]
    assert capsys.readouterr().out.splitlines()[-2].split()[:2] == ["second", "FAILED:"]


def test_a_missed_target_is_written_and_named(run, page, capsys):
    assert run("second", second="miss") == 0
    assert "| miss |" in page.read_text()
    assert "missed a target" in capsys.readouterr().out


def test_an_interrupted_run_keeps_what_it_has(run, page, request):
    # A shell's background job starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    assert run(second="interrupt") == 130
    assert unchanged(page) == ["second", "third"]


def test_a_benchmark_without_its_need_is_skipped_by_name(run, page, capsys):
    assert run("second", needs=("azure-trace",)) == 0
    assert unchanged(page) == NAMES
    assert "second           skipped, since it needs --azure-trace" in capsys.readouterr().out


def test_the_time_limit_ends_a_benchmark_and_its_servers(tmp_path):
    with pytest.raises(command.BenchmarkError, match="passed its limit"):
        command.measure(SAMPLE, [f"hang:{tmp_path / 'pid'}"], time_limit_s=1.5)
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_for(lambda: has_ended(server), within_s=5)


def test_another_output_starts_as_the_page_and_gathers_tables(run, page, tmp_path):
    output = tmp_path / "mine.md"
    assert run("first", "--output", output) == run("--output", output, "third") == 0
    assert unchanged(output) == ["second"]
    assert unchanged(page) == NAMES


def test_a_quick_run_leaves_the_page_alone(run, page, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.random_models.tiny_checkpoint", lambda folder: folder)
    assert run("first", "--quick") == 0
    assert "first            done" in capsys.readouterr().out
    assert unchanged(page) == NAMES


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["fourth"], "no benchmark is named fourth"),
        (["--quick", "--output", "docs/performance.md"], "does not write to the docs"),
        (["--quick", "--output", "docs/../docs/new.md"], "does not write to the docs"),
        (["--peers", "absent"], "absent does not exist"),
        (["--output", "notes.md"], "one pair of markers for first, second, third"),
        (["--output", "absent/new.md"], "No such file or directory"),
    ],
)
def test_a_mistake_is_refused_before_any_run(run, tmp_path, monkeypatch, capsys, argv, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.md").write_text("No markers.\n")
    with pytest.raises(SystemExit, match="2"):
        run(*argv)
    output = capsys.readouterr()
    assert complaint in output.err
    assert not output.out
