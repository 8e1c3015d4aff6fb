"""The table that a benchmark returns, and the command line that all benchmarks share."""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.server import DEFAULT_MODEL


@dataclass
class Table:
    """A benchmark's result, with its figures already formatted for a reader.

    A figure that misses its target is still a result. A benchmark that cannot measure raises.
    """

    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""  # sentences about this run that fit no cell
    has_missed: bool = False

    def add(self, *cells: object, met: bool = True) -> None:
        """Adds a row, and shows it as progress. With `met`, the last cell is the row's target."""
        row = [str(cell) for cell in cells]
        if len(row) != len(self.header):
            raise ValueError(f"the row {row} does not fit the header {self.header}")
        if not met:
            row[-1] += " **(missed)**"
            self.has_missed = True
        self.rows.append(row)
        progress("; ".join(filter(None, row)))

    def markdown(self) -> str:
        rule = ["---"] * len(self.header)
        grid = "\n".join(_line(cells) for cells in [self.header, rule, *self.rows])
        return f"{grid}\n\n{self.note}" if self.note else grid


def _line(cells: list[str]) -> str:
    escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def digits(figure: float) -> str:
    """Formats a figure with three significant digits, or with all of its whole ones."""
    return f"{figure:,.0f}" if figure >= 99.95 else f"{figure:#.3g}"


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def new_parser(doc: str | None, model: str | None = DEFAULT_MODEL) -> argparse.ArgumentParser:
    """Returns a parser with `--json`, and with `--model` unless `model` is None."""
    parser = argparse.ArgumentParser(description=doc, allow_abbrev=False)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table there")
    if model:
        parser.add_argument("--model", default=model)
    return parser


def report(table: Table, given: argparse.Namespace) -> int:
    """Prints the table, and returns the exit status: 1 if a figure has missed its target."""
    print(f"\n{table.markdown()}", flush=True)
    if given.json:
        given.json.write_bytes(msgspec.json.encode(table))
    return int(table.has_missed)
