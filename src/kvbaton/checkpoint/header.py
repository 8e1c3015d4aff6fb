"""Reads where each tensor lies in a safetensors file."""

import json
from pathlib import Path
from typing import NamedTuple

from kvbaton.checkpoint.files import open_weights

_LENGTH_BYTES = 8  # a file begins with the length of its header


class HeaderEntry(NamedTuple):
    dtype: str  # by safetensors' name, such as BF16
    shape: list[int]
    offset: int  # of its first byte in the file


def read_header(path: Path) -> dict[str, HeaderEntry]:
    """Raises a SetupError if the file is unreadable or malformed."""
    # The library checks the header against the file, but does not tell the offsets.
    with open_weights(path, "numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + length
    return {
        name: HeaderEntry(entry["dtype"], entry["shape"], data_start + entry["data_offsets"][0])
        for name, entry in sorted(header.items())
    }
