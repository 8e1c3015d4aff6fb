"""Reads traces of requests: Azure's CSV and Mooncake's JSON lines."""

import csv
import itertools
import json
import logging
import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from kvbaton.errors import SetupError
from kvbaton.text_files import open_text
from kvbaton_cli.tools.bench.load import TOKEN_IDS, Body, request

log = logging.getLogger(__name__)

_YEAR_S = 366 * 86400
_HASHED_TOKENS = 512  # that each of Mooncake's ids stands for
_MAX_TOKENS = 1 << 22
_MAX_TITLE_LINES = 50
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t|"
_BLANK = _DELIMITERS + ' "\n'  # what a spreadsheet writes for an empty row
_WITH_THOUSANDS_SEPARATORS = re.compile(r"\d{1,3}([.,]\d{3})+")


@dataclass(frozen=True)
class Entry:
    """One request of a trace: its lengths and its time, but no text."""

    prompt_tokens: int
    output_tokens: int
    at_s: float = 0.0
    hashes: tuple[int, ...] = ()  # entries that begin with the same ones share a prefix
    hashed_tokens: int = 0  # that each hash stands for

    def body(self, salt: int) -> Body:
        """A request whose prompt has the same tokens wherever it has the same hash and salt.

        With a new salt, nothing is cached from an earlier run.
        """
        num_hashes = math.ceil(self.prompt_tokens / max(self.hashed_tokens, 1))
        shared: list[int] = []
        for hash_id in self.hashes[:num_hashes]:
            shared += random.Random(f"{salt} {hash_id}").choices(TOKEN_IDS, k=self.hashed_tokens)
        body = request(max(0, self.prompt_tokens - len(shared)), self.output_tokens)
        return body | {"prompt": shared[: self.prompt_tokens] + body["prompt"]}


def read_trace(path: Path, count: int, divisor: int, max_tokens: int) -> list[Entry]:
    """The first `count` requests that have at most `max_tokens`, with all lengths divided."""
    entries = []
    skipped = 0
    for entry in _parse(path, divisor):
        if entry.prompt_tokens + entry.output_tokens > max_tokens:
            skipped += 1
            continue
        entries.append(entry)
        if len(entries) == count:
            break
    if not entries:
        raise SetupError(f"{path} has no request of up to {max_tokens} tokens")
    if skipped:
        total = skipped + len(entries)
        log.warning("skipped %d of %d requests, for over %d tokens", skipped, total, max_tokens)
    entries.sort(key=lambda each: each.at_s)
    start_s = entries[0].at_s
    if entries[-1].at_s - start_s > _YEAR_S:
        raise SetupError(f"the times in {path} span more than a year; check their unit")
    return [replace(each, at_s=each.at_s - start_s) for each in entries]


def _parse(path: Path, divisor: int) -> Iterator[Entry]:
    with open_text(path) as file:
        lines = ((n, line) for n, line in enumerate(file, 1) if line.strip(_BLANK))
        first_lines = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
        if not first_lines:
            return
        read_entry, skipped = _find_format(path, first_lines)
        for number, line in itertools.chain(first_lines[skipped:], lines):
            with _errors_at_line(path, number):
                entry = read_entry(line, divisor)
            yield entry


@contextmanager
def _errors_at_line(path: Path, line_number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError, csv.Error) as error:
        raise SetupError(f"{path}, line {line_number}: {str(error)[:200]}") from None


def _find_format(
    path: Path, lines: list[tuple[int, str]]
) -> tuple[Callable[[str, int], Entry], int]:
    """Returns the reader of an entry, and how many of `lines` are a title or the header."""
    problem = (
        f"{path} has no header with TIMESTAMP, ContextTokens and GeneratedTokens near its start, "
        "as Azure's CSV has, nor one JSON object on each line, as Mooncake's trace has"
    )
    for index, (number, line) in enumerate(lines):
        if line.lstrip().startswith("{"):
            return _parse_mooncake_line, index
        for delimiter in _DELIMITERS:
            with _errors_at_line(path, number):
                columns = [_key(cell) for cell in _cells(line, delimiter)]
            missing = [name for name in _AZURE_COLUMNS if _key(name) not in columns]
            if not missing:
                return partial(_parse_azure_row, columns, delimiter), index + 1
            if len(missing) < len(_AZURE_COLUMNS):
                problem = f"{path}, line {number}: the header lacks {' and '.join(missing)}"
    raise SetupError(problem)


def _parse_azure_row(columns: list[str], delimiter: str, line: str, divisor: int) -> Entry:
    cells = _cells(line, delimiter)
    if any(cells[len(columns) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(columns)}")
    row = dict(zip(columns, cells, strict=False))
    prompt = _length(row, "ContextTokens", divisor)
    output = _length(row, "GeneratedTokens", divisor)
    written = _get(row, "TIMESTAMP")
    try:
        time = datetime.fromisoformat(written)
    except ValueError:
        raise ValueError(f"{written[:40]!r} is not a time like 2023-11-16 18:15:46.68") from None
    return Entry(prompt, output, time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def _parse_mooncake_line(line: str, divisor: int) -> Entry:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"each line must be one whole JSON object ({error.msg})") from None
    if not isinstance(fields, dict):
        raise ValueError("each line must be one whole JSON object")
    row = {_key(name): value for name, value in fields.items()}
    prompt = _length(row, "input_length", divisor)
    output = _length(row, "output_length", divisor)
    written = _get(row, "timestamp")
    at_ms = _number(written)
    if not math.isfinite(at_ms):
        raise ValueError(f"the timestamp {written!r:.40} is not a number")
    hashes = tuple(map(int, row.get(_key("hash_ids")) or ()))
    return Entry(prompt, output, at_ms / 1000, hashes, max(1, _HASHED_TOKENS // divisor))


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _key(name: str) -> str:
    """The same for ContextTokens, context_tokens and "Context tokens"."""
    return re.sub(r"[\s_-]", "", name).lower()


def _get(row: dict[str, Any], name: str) -> Any:
    if _key(name) not in row:
        raise ValueError(f"{name} is missing")
    return row[_key(name)]


def _length(row: dict[str, Any], name: str, divisor: int) -> int:
    written = _get(row, name)
    problem = f"{written!r:.40} is not a number of tokens in {name}"
    if _WITH_THOUSANDS_SEPARATORS.fullmatch(str(written)):  # 1.000 could be one or a thousand
        raise ValueError(f"{problem}; write it without thousands separators")
    tokens = _number(written)
    if not (0 <= tokens <= _MAX_TOKENS and tokens.is_integer()):
        raise ValueError(problem)
    return math.ceil(max(tokens, 1) / divisor)


def _number(written: Any) -> float:
    """NaN for anything but a number."""
    try:
        return float(written)
    except (ValueError, TypeError):
        return math.nan
