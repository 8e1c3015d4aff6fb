"""The docs point only at pages, files and names that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ["src", "router", "cli", "services"]
FOLDERS = [*SOURCE_FOLDERS, "tests", "benchmarks", "monitoring", "docker"]
MADE_UP = "soft_cap"  # the example of a new operation


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


def test_the_source_files_that_are_named_exist():
    files = [str(path) for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    named = {
        name for page in PAGES for name in re.findall(r"`([\w/]+\.(?:py|h))`", page.read_text())
    }
    missing = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert len(named) > 20
    assert {name for name in missing if MADE_UP not in name} == set()


def test_the_methods_on_the_architecture_page_exist():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    classes = re.split(r"^class ", "".join(path.read_text() for path in paths), flags=re.M)
    named = re.findall(r"`([A-Z]\w+)\.(\w+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 10
    for owner, method in named:
        bodies = [body for body in classes if re.match(rf"{owner}\b", body)]
        assert any(f"def {method}(" in body for body in bodies), f"{owner}.{method}"
