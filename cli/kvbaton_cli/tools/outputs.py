"""The files that `plan`, `profile` and `bench` write."""

import os
from pathlib import Path

from kvbaton.errors import SetupError


def check_writable(path: Path) -> None:
    """Raises SetupError before the work if its result could not be written. It creates no file."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: it must be a file in a folder that may be written")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
