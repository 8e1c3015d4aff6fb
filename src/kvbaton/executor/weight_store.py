"""The copies of packed weights that a host's workers share, in one sparse file in memory.

The file begins with a table of entries. Each entry describes one copy, which has a fixed place
further on. An entry goes through these states:

    FREE -> PACKING -> READY -> CORRUPT

A process locks an entry for as long as it uses the copy, and the kernel unlocks it when the process
dies. A copy is freed only while nobody uses it, and only if it will not be wanted again.
"""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum

import xxhash

from kvbaton.errors import WorkerError
from kvbaton.executor.pages import HUGE_PAGE_BYTES, SharedMapping, free_pages
from kvbaton.kernels.padding import round_up
from kvbaton.shared_memory import SharedMemory

log = logging.getLogger(__name__)

_NUM_ENTRIES = 1024
_COPY_SPACING_BYTES = 1 << 42  # what is never written costs no memory
_TABLE_LOCK = _NUM_ENTRIES  # lock i is that of entry i
_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length and pid

_POLL_PERIOD_S = 0.02
_STALL_TIMEOUT_S = 60.0  # for a process that holds the table, or packs, to make any progress
_CORRUPT_USERS_TIMEOUT_S = 5.0  # for a corrupt copy's users to stop, so that its memory is free
_CHECK_PERIOD_S = 0.5
_CHECK_BYTES = 4 << 20  # in each period, which takes under a millisecond

_CORRUPT = "the weights in shared memory no longer match their checksum"


class _State(IntEnum):
    FREE = 0
    PACKING = 1
    READY = 2
    CORRUPT = 3


class _Entry(ctypes.Structure):
    _fields_ = (
        ("state", ctypes.c_uint64),
        ("files_stamp", ctypes.c_char * 64),
        ("key", ctypes.c_char * 64),
        ("progress", ctypes.c_double),  # of the packing, from 0 to 1
        ("note", ctypes.c_char * 128),
        ("checksum", ctypes.c_uint64),  # of the note and the copy
    )


_Table = _Entry * _NUM_ENTRIES


class SharedCopy:
    """One copy of packed weights, as one process has mapped it.

    While a packer fills it, `data` is writable zeros. Afterwards it is read-only for everyone.
    """

    def __init__(self, entry: _Entry, mapping: SharedMapping) -> None:
        self.data = mapping.data
        self._entry = entry
        self._mapping = mapping

    @property
    def note(self) -> bytes:
        """The text that the packer has left for the others."""
        return bytes(self._entry.note)

    def prepare(self, num_bytes: int) -> None:
        """A packer calls this before it writes within the first `num_bytes`."""
        self._mapping.use_huge_pages(num_bytes)

    def report_progress(self, share: float) -> None:
        """A packer calls this often, or those who wait for it give up."""
        self._entry.progress = share

    def start_checking(self, on_corrupt: Callable[[WorkerError], None]) -> None:
        """Starts the thread "weights-check", which compares the copy with its checksum for ever.

        That thread calls `on_corrupt` once, when it or any other process has found a mismatch.
        """

        def run() -> None:
            self._check_until_corrupt()
            advice = "a restart loads them afresh, but this host's memory may be faulty"
            on_corrupt(WorkerError(f"{_CORRUPT}; {advice}"))

        threading.Thread(target=run, name="weights-check", daemon=True).start()

    def _check_until_corrupt(self) -> None:
        while True:
            checksum = xxhash.xxh3_64(self.note)
            for start in range(0, len(self.data), _CHECK_BYTES):
                time.sleep(_CHECK_PERIOD_S)
                if self._entry.state != _State.READY:
                    return
                checksum.update(self.data[start : start + _CHECK_BYTES])  # without the GIL
            if checksum.intdigest() != self._entry.checksum:
                self._entry.state = _State.CORRUPT
                return


# Fills a copy, and returns a note of at most 127 characters for those who only map it.
Packer = Callable[[SharedCopy], bytes]


class WeightStore:
    """One process's access to the shared copies. It gets one copy, and keeps it until it exits.

    Of the processes that ask for the same copy, one packs it while the others wait. If the packer
    dies or fails, the next one starts again from zeros.

    It raises OSError if the memory is out of reach, or if another process holds it up for a minute
    without progress. The caller can then load a copy of its own.
    """

    def __init__(self, memory: SharedMemory, files_stamp: str) -> None:
        """`files_stamp` identifies the checkpoint's files as they are now."""
        self._files_stamp = files_stamp.encode()
        self._descriptor = memory.open()
        os.ftruncate(self._descriptor, _offset_of(_NUM_ENTRIES))
        self._entries = _Table.from_buffer(mmap.mmap(self._descriptor, ctypes.sizeof(_Table)))

    def get(
        self, key: str, size: int, pack: Packer, on_progress: Callable[[float], None]
    ) -> SharedCopy:
        """Returns a complete copy that matches its checksum. It calls `pack` if there is none.

        Apart from the files, `key` must identify everything that decides the bytes. `on_progress`
        is told how far another process is with packing them.
        """
        size = round_up(size, HUGE_PAGE_BYTES)
        while True:
            index, must_pack = self._wait_for_entry(key.encode(), on_progress)
            entry = self._entries[index]
            with contextlib.ExitStack() as undo:
                undo.callback(self._set_lock, index, fcntl.F_UNLCK)
                offset = _offset_of(index)
                mapping = SharedMapping(self._descriptor, offset, size, writable=must_pack)
                undo.callback(mapping.unmap)
                copy = SharedCopy(entry, mapping)
                if must_pack:
                    entry.note = pack(copy)
                    mapping.make_read_only()
                    entry.checksum = _checksum_of(copy)
                    with self._table_locked():
                        entry.state = _State.READY
                mapping.use_huge_pages(size)
                if must_pack or _checksum_of(copy) == entry.checksum:
                    undo.pop_all()
                    return copy
                entry.state = _State.CORRUPT
                log.error("%s; loading them afresh, and stopping their users", _CORRUPT)

    def _wait_for_entry(self, key: bytes, on_progress: Callable[[float], None]) -> tuple[int, bool]:
        """Locks the entry of a ready copy, or else a new one. Says whether it must be packed."""
        started_at = progressed_at = time.monotonic()
        progress = 0.0
        while time.monotonic() - progressed_at < _STALL_TIMEOUT_S:
            with self._table_locked():
                self._free_unwanted_copies()
                by_state = {
                    entry.state: index
                    for index, entry in enumerate(self._entries)
                    if entry.key == key and entry.files_stamp == self._files_stamp
                }
                if _State.READY in by_state:
                    self._set_lock(by_state[_State.READY], fcntl.F_RDLCK)
                    return by_state[_State.READY], False
                packing = by_state.get(_State.PACKING)
                is_early = time.monotonic() - started_at < _CORRUPT_USERS_TIMEOUT_S
                awaits_memory = _State.CORRUPT in by_state and is_early
                if packing is None and not awaits_memory:
                    return self._begin_packing(key), True
            if packing is not None and self._entries[packing].progress != progress:
                progress = self._entries[packing].progress
                progressed_at = time.monotonic()
                on_progress(progress)
            time.sleep(_POLL_PERIOD_S)
        raise TimeoutError(f"the worker that packs them has stalled for {_STALL_TIMEOUT_S:g} s")

    def _begin_packing(self, key: bytes) -> int:
        for index, entry in enumerate(self._entries):
            if entry.state == _State.FREE:
                self._set_lock(index, fcntl.F_RDLCK)
                self._entries[index] = _Entry(_State.PACKING, self._files_stamp, key)
                return index
        raise OSError(f"there are {_NUM_ENTRIES} copies already")

    def _free_unwanted_copies(self) -> None:
        """Frees the unused ones that are half packed, corrupt, or of files that have changed."""
        for index, entry in enumerate(self._entries):
            is_wanted = entry.state == _State.READY and entry.files_stamp == self._files_stamp
            if entry.state == _State.FREE or is_wanted or self._is_locked_by_another(index):
                continue
            entry.state = _State.CORRUPT  # in case this process dies before the memory is zeros
            free_pages(self._descriptor, _offset_of(index), _COPY_SPACING_BYTES)
            entry.state = _State.FREE

    @contextlib.contextmanager
    def _table_locked(self) -> Iterator[None]:
        """Only its holder may lock an entry or free a copy, so the two cannot cross."""
        deadline = time.monotonic() + _STALL_TIMEOUT_S
        while True:
            with contextlib.suppress(BlockingIOError):
                self._set_lock(_TABLE_LOCK, fcntl.F_WRLCK)
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"another worker has locked them for {_STALL_TIMEOUT_S:g} s")
            time.sleep(_POLL_PERIOD_S)
        try:
            yield
        finally:
            self._set_lock(_TABLE_LOCK, fcntl.F_UNLCK)

    def _set_lock(self, lock: int, kind: int) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, lock, 1, 0))

    def _is_locked_by_another(self, lock: int) -> bool:
        wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, lock, 1, 0)
        obstacle, *_ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, wanted))
        return bool(obstacle != fcntl.F_UNLCK)


def _offset_of(index: int) -> int:
    return (index + 1) * _COPY_SPACING_BYTES


def _checksum_of(copy: SharedCopy) -> int:
    checksum = xxhash.xxh3_64(copy.note)
    checksum.update(copy.data)
    return checksum.intdigest()
