"""Tables as Markdown, their places on a page, and the line that says where they come from."""

import subprocess

import pytest

from benchmarks.__main__ import PAGE, ROOT
from benchmarks.catalog import BENCHMARKS, NEEDS
from benchmarks.page import table_names, write_table
from benchmarks.provenance import describe_commit, describe_processor
from benchmarks.table import Table, digits
from kvbaton import host


def marked(name, body):
    return f"<!-- table: {name} -->\n{body}<!-- end: {name} -->\n"


def test_the_page_has_one_table_for_each_benchmark_in_the_same_order():
    assert table_names(PAGE) == [benchmark.name for benchmark in BENCHMARKS]
    assert PAGE.read_text().count("<!--") == 2 * len(BENCHMARKS)


@pytest.mark.parametrize("benchmark", BENCHMARKS, ids=lambda each: each.name)
def test_a_benchmark_names_a_module_and_needs_that_exist(benchmark):
    path = ROOT / benchmark.module.replace(".", "/")
    assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()
    assert set(benchmark.needs) <= set(NEEDS)


def test_a_table_marks_a_missed_target_and_keeps_each_row_on_one_line():
    table = Table(["What", "Target"], note="A note.")
    table.add("a | b\nc", 1)
    assert not table.has_missed
    table.add("d", 2, met=False)
    assert table.has_missed
    assert table.markdown().splitlines() == [
        "| What | Target |",
        "| --- | --- |",
        r"| a \| b c | 1 |",
        "| d | 2 **(missed)** |",
        "",
        "A note.",
    ]


def test_a_row_must_fit_the_header():
    with pytest.raises(ValueError, match="does not fit"):
        Table(["What", "Result"]).add("only one")


def test_figures_have_three_digits_or_all_their_whole_ones():
    figures = [0.06312, 2.5, 72.66, 99.96, 1585.2]
    assert list(map(digits, figures)) == ["0.0631", "2.50", "72.7", "100", "1,585"]


def test_only_the_named_table_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    before = "Prose.\n" + marked("one-more", "kept\n")
    page.write_text(before + marked("one", "old\n\n*Old.*\n") + "After.\n")
    for _ in range(2):
        write_table(page, "one", Table(["A"], [[r"\1"]]), "New.")
        new = marked("one", "| A |\n| --- |\n| \\1 |\n\n*New.*\n")
        assert page.read_text() == f"{before}{new}After.\n"
    assert list(tmp_path.iterdir()) == [page]


@pytest.mark.parametrize(
    "text",
    [
        "Prose.\n",
        marked("one", "") * 2,
        "<!-- table: one -->\nProse.\n" + marked("two", "") + "<!-- end: one -->\n",
    ],
    ids=["none", "twice", "around another"],
)
def test_a_page_without_one_place_for_the_table_is_left_alone(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(ValueError, match="must have one"):
        write_table(page, "one", Table(["A"]), "New.")
    assert page.read_text() == text


def test_the_commit_is_marked_if_anything_but_the_page_has_changed(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    page, code = tmp_path / "page.md", tmp_path / "code.py"
    page.touch()
    code.touch()
    git("init", "--quiet")
    assert describe_commit(tmp_path, page) == "an unknown commit"
    git("add", ".")
    git("commit", "--quiet", "--message=Begin")
    clean = f"commit {git('rev-parse', '--short', 'HEAD').strip()}"
    page.write_text("a table")
    assert describe_commit(tmp_path, page) == clean
    code.write_text("a change")
    assert describe_commit(tmp_path, page) == f"{clean} with uncommitted changes"


@pytest.mark.parametrize(
    ("cpuinfo", "ending"),
    [
        (
            "cpu family\t: 25\nmodel\t: 17\nmodel name\t: AMD EPYC\nflags\t: sse avx2 avx512f\n",
            "2 cores of AMD EPYC (family 25, model 17) with AVX2, AVX-512",
        ),
        ("processor\t: 0\nFeatures\t: fp asimd bf16\n", " with NEON, BF16"),
    ],
    ids=["x86", "arm"],
)
def test_the_processor_is_described(tmp_path, monkeypatch, cpuinfo, ending):
    monkeypatch.setattr(host, "cores", lambda: 2)
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert describe_processor(tmp_path / "cpuinfo").endswith(ending)
