"""Users' text files: UTF-8, or UTF-16 with a byte-order mark, as editors on Windows save them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvbaton.errors import SetupError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Failing to read or to decode the file, even later, raises SetupError."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
