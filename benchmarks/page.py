"""The tables on a Markdown page. Each stands between two comments that carry its name."""

import re
from pathlib import Path

from benchmarks.table import Table

_TABLE = re.compile(
    r"^<!-- table: (?P<name>\S+) -->\n(?P<body>(?:(?!<!-- table: ).*\n)*?)<!-- end: (?P=name) -->$",
    re.MULTILINE,
)


def table_names(page: Path) -> list[str]:
    """Returns the names that have both of their markers, in the page's order."""
    return [match["name"] for match in _TABLE.finditer(page.read_text())]


def write_table(page: Path, name: str, table: Table, caption: str) -> None:
    """Replaces what stands between that name's markers. The page is never left half written."""
    text = page.read_text()
    matches = [match for match in _TABLE.finditer(text) if match["name"] == name]
    if len(matches) != 1:
        raise ValueError(f"{page} has {len(matches)} tables named {name}, and must have one")
    start, end = matches[0].span("body")
    draft = page.with_name(f".{page.name}.new")
    draft.write_text(f"{text[:start]}{table.markdown()}\n\n*{caption}*\n{text[end:]}")
    draft.replace(page)
