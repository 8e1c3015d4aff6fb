"""The store that `serve` keeps for its router if --store names none."""

import contextlib
import fcntl
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

log = logging.getLogger(__name__)

_MEMORY = Path("/dev/shm")
_PREFIX = "kvbaton-store-"
_FILE_NAME = "responses.db"
# KV travels through the same file system, which has only 64 MiB in a container.
_SHARE_OF_FREE_MEMORY = 0.25
_MIN_BYTES = 1 << 20
# It leaves a process behind that waits for the end of its standard input, and then removes $0.
_JANITOR = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


class PrivateStore(Struct, frozen=True):
    path: str  # of a SQLite database, which the router makes
    size_bytes: int


@contextlib.contextmanager
def private_store(max_bytes: int) -> Iterator[PrivateStore | None]:
    """Yields a place in memory that goes when this process does, or None if there is no room.

    It cannot be a SharedMemory, since SQLite needs a folder for its journal.
    """
    with contextlib.ExitStack() as stack:
        store = None
        try:
            store = _create(stack, max_bytes) if max_bytes else None
        except OSError as error:
            log.warning("responses are not stored, unless --store names a database: %s", error)
        yield store


def _create(stack: contextlib.ExitStack, max_bytes: int) -> PrivateStore:
    _remove_abandoned()
    size_bytes = min(max_bytes, int(shutil.disk_usage(_MEMORY).free * _SHARE_OF_FREE_MEMORY))
    if size_bytes < _MIN_BYTES:
        raise OSError(f"{_MEMORY} is full")
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_MEMORY))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.enter_context(_locked(folder))
    stack.enter_context(_janitor(folder))
    return PrivateStore(str(folder / _FILE_NAME), size_bytes)


@contextlib.contextmanager
def _janitor(folder: Path) -> Iterator[None]:
    """Has the folder removed even after a SIGKILL of this process, or of its group."""
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb"):
        with os.fdopen(reading, "rb") as pipe:
            subprocess.run(
                ["/bin/sh", "-c", _JANITOR, folder],
                stdin=pipe,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                start_new_session=True,
                check=False,
            )
        yield


def _remove_abandoned() -> None:
    """Removes the stores of those whose janitor was killed with them."""
    for database in _MEMORY.glob(f"{_PREFIX}*/{_FILE_NAME}"):
        with contextlib.suppress(OSError), _locked(database.parent):
            shutil.rmtree(database.parent)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError if a living process has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
