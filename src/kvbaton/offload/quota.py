"""The limit on the disk tier's size, which all writers to the folder keep together."""

import contextlib
import math
import os
import secrets
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvbaton.offload.folder import Folder
from kvbaton.offload.sweep import STALE_S, Sweep

_SWEEP_TO = 7 / 8
_MAX_USAGE_FILE_BYTES = 1 << 20
_Size = Annotated[int, Meta(ge=0)]


class _Reservation(Struct):
    num_bytes: _Size
    made_at: float  # Unix time


class _Usage(Struct):
    """The content of the file `usage`. It may count too much, which the next sweep corrects."""

    is_counted: bool  # by a sweep, since the file was last found missing or unreadable
    used_bytes: _Size
    reservations: dict[str, _Reservation]  # by writer, for files that are being written

    @property
    def reserved_bytes(self) -> int:
        return sum(each.num_bytes for each in self.reservations.values())


class Quota:
    """Lets one writer reserve space before it writes, and sweeps the folder when there is none.

    Call `settle` after each `reserve` that succeeded. One thread must make all calls. Each takes
    locks that other workers may hold, and may raise OSError.
    """

    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.sweep_progressed_at = -math.inf  # on the monotonic clock; any thread may read it
        self._folder = folder
        self._writer = secrets.token_hex(8)

    def reserve(self, num_bytes: int) -> bool:
        """Fails only if other writers have taken the space that a sweep made."""
        if self._try_to_reserve(num_bytes):
            return True
        with self._folder.locked("sweep.lock"):
            if self._try_to_reserve(num_bytes):  # another writer has just swept
                return True
            self._sweep(num_bytes)
            return self._try_to_reserve(num_bytes)

    def settle(self, written_bytes: int) -> None:
        with self._usage() as usage:
            usage.reservations.pop(self._writer, None)
            usage.used_bytes += written_bytes

    def make_room_on_full_disk(self) -> None:
        """Or a disk that is smaller than the limit would keep its first entries for ever.

        It leaves the usage as it is, since there may be no room to write that.
        """
        with self._folder.locked("sweep.lock"):
            sweep = Sweep(self._folder.root, self._on_sweep_progress)
            sweep.shrink_to(int(sweep.used_bytes * _SWEEP_TO))

    def _try_to_reserve(self, num_bytes: int) -> bool:
        with self._usage() as usage:
            usage.reservations.pop(self._writer, None)
            total_bytes = usage.used_bytes + usage.reserved_bytes + num_bytes
            if not usage.is_counted or total_bytes > self.max_bytes:
                return False
            usage.reservations[self._writer] = _Reservation(num_bytes, time.time())
            return True

    def _sweep(self, needed_bytes: int) -> None:
        with self._usage() as before:
            needed_bytes += before.reserved_bytes
        sweep = Sweep(self._folder.root, self._on_sweep_progress)
        target_bytes = min(int(self.max_bytes * _SWEEP_TO), self.max_bytes - needed_bytes)
        sweep.shrink_to(max(0, target_bytes))
        with self._usage() as usage:
            written_meanwhile = max(0, usage.used_bytes - before.used_bytes)
            usage.used_bytes = sweep.used_bytes + written_meanwhile
            usage.is_counted = True

    def _on_sweep_progress(self) -> None:
        self.sweep_progressed_at = time.monotonic()

    @contextlib.contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Locks the file and reads it, and writes back the changes."""
        with self._folder.locked("usage") as descriptor:
            size = os.fstat(descriptor).st_size
            text = os.pread(descriptor, min(size, _MAX_USAGE_FILE_BYTES), 0)
            try:
                usage = msgspec.json.decode(text, type=_Usage)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                usage = _Usage(is_counted=False, used_bytes=0, reservations={})
            _settle_for_dead_writers(usage)
            yield usage
            text = msgspec.json.encode(usage)
            os.pwrite(descriptor, text, 0)
            os.ftruncate(descriptor, len(text))


def _settle_for_dead_writers(usage: _Usage) -> None:
    for writer, reservation in list(usage.reservations.items()):
        if abs(time.time() - reservation.made_at) > STALE_S:
            usage.used_bytes += reservation.num_bytes
            del usage.reservations[writer]
