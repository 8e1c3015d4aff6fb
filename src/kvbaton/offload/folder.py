"""The names below --kv-offload-dir, and how files there are made.

    kvbaton-kv/
        usage, sweep.lock
        distrusted/WORKER-UNTIL
        v1/FINGERPRINT/kv-0-4/3f/3f...9a-0.kv     heads 0 to 3 of a block of group 0
        v1/FINGERPRINT/state-0-2/...              heads 0 and 1 of checkpoints

Nothing stays open between calls, so the folder may vanish, or be replaced, at any time.
"""

# Paths are strings here, since making a Path costs more than most calls on a file.
# ruff: noqa: PTH104, PTH108, PTH111, PTH120, PTH208

import contextlib
import errno
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from kvbaton.kernels.padding import round_up
from kvbaton.offload.entries import Key

HEADS_FOLDER = re.compile(r"(kv|state)-([0-9]{1,6})-([0-9]{1,6})")
# Every format must keep to these three, so that each release can sweep the others' files.
OWN_FOLDER = re.compile(rf"v[0-9]+|[0-9a-f]{{32}}|{HEADS_FOLDER.pattern}|[0-9a-f]{{2}}")
ENTRY_FILE = re.compile(r"[0-9a-f]{64}-[0-9]+\.kv")
TEMPORARY_FILE = re.compile(r"[0-9a-f]{16}\.tmp")

# A symbolic link is not followed, and a FIFO does not wait for its other end.
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
ABSENT = (FileNotFoundError, NotADirectoryError)
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BLOCK_BYTES = 4096
_CREATE_TRIES = 3  # another writer's sweep may remove a folder that is still empty


class Folder:
    """Our own subfolder of the user's folder. Every method may block, or raise OSError."""

    def __init__(self, given: str) -> None:
        self._given = Path(os.path.expanduser(given)).absolute()
        self.root = str(self._given / "kvbaton-kv")

    def create(self, path: str, flags: int = os.O_WRONLY | os.O_EXCL) -> int:
        """Opens a file below the root, and makes it and its folders for this user alone."""
        flags |= os.O_CREAT | OPEN_FLAGS
        for _ in range(_CREATE_TRIES):
            with contextlib.suppress(*ABSENT):
                return os.open(path, flags, 0o600)
            with contextlib.suppress(FileNotFoundError):
                self._make_folders(os.path.dirname(path))
        return os.open(path, flags, 0o600)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[int]:
        """Gives the descriptor of a file in the root, which no other writer holds meanwhile."""
        path = f"{self.root}/{name}"
        with contextlib.suppress(*ABSENT):
            if not stat.S_ISREG(os.lstat(path).st_mode):
                set_aside(path)
        descriptor = self.create(path, os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def try_writing(self) -> None:
        path = temporary_path(self.root)
        descriptor = self.create(path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, b"\0")
        finally:
            os.close(descriptor)
            os.unlink(path)

    def _make_folders(self, last: str) -> None:
        self._given.mkdir(parents=True, exist_ok=True)
        path = self._given
        for name in Path(last).relative_to(self._given).parts:
            path /= name
            try:
                path.mkdir(0o700, exist_ok=True)
            except FileExistsError:  # and it is no folder
                set_aside(str(path))
                path.mkdir(0o700, exist_ok=True)


def entry_path(fingerprint_folder: str, key: Key, heads: range) -> str:
    kind = "state" if key.is_state else "kv"
    name = key.block_hash.hex()
    return (
        f"{fingerprint_folder}/{kind}-{heads.start}-{heads.stop}/{name[:2]}/{name}-{key.group}.kv"
    )


def temporary_path(parent: str) -> str:
    return f"{parent}/{secrets.token_hex(8)}.tmp"


def set_aside(path: str) -> None:
    """Frees one of our names of something that we did not make, without deleting that."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, f"{path}.foreign-{secrets.token_hex(4)}")


def names_in(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except ABSENT:
        return []


def space_for(file_bytes: int) -> int:
    """Returns what a file of that size counts toward the limit."""
    return round_up(file_bytes, _BLOCK_BYTES)
