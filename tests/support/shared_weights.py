"""Looks at the shared copies of the weights from outside, through /proc."""

import re
from pathlib import Path
from typing import NamedTuple


class Mapped(NamedTuple):
    permissions: str
    offset: int
    inode: int


def mapped_copies(pid, name="kvbaton-weights"):
    """The copies that a process maps. The table of copies, at offset 0, is left out."""
    pattern = rf"^\S+ (\S+) (\S+) \S+ (\d+) +/memfd:{name}"
    found = re.findall(pattern, Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    mappings = [Mapped(flags, int(offset, 16), int(inode)) for flags, offset, inode in found]
    return [each for each in mappings if each.offset]


def path_of(memory):
    return Path(f"/proc/{memory.pid}/fd/{memory.descriptor}")


def used_bytes(path):
    return path.stat().st_blocks * 512


def flip_bit(path, offset):
    with path.open("r+b", buffering=0) as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
