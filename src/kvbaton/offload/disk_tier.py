"""The disk tier: one file for each entry and range of heads."""

# Paths are strings here, since making a Path costs more than most calls on a file.
# ruff: noqa: PTH104, PTH108, PTH120

import contextlib
import errno
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from kvbaton.offload import entry_file
from kvbaton.offload.entries import Bytes, Content, Key, Parts, checksum_of
from kvbaton.offload.entry_file import FORMAT, HEADER_BYTES, Damaged, Header, Identity
from kvbaton.offload.folder import (
    ABSENT,
    HEADS_FOLDER,
    OPEN_FLAGS,
    Folder,
    entry_path,
    names_in,
    set_aside,
    space_for,
    temporary_path,
)
from kvbaton.offload.markers import Distrust, Markers, covers
from kvbaton.offload.quota import Quota
from kvbaton.offload.stats import Cause, Stats

Found = TypeVar("Found")
# The ranges of heads that have a folder, by `Key.is_state`. The most useful come first.
HeadRanges = dict[bool, list[range]]

# Damage seldom comes alone. So for this long after any, a save reads the files that it finds in
# full, and one recompute replaces all the bad files of its prefix.
_WARY_S = 3600.0
_FULL_DISK_SWEEP_PERIOD_S = 60.0
_NOT_A_FILE = (errno.ELOOP, errno.ENXIO)  # a symbolic link, and a socket


class _File(NamedTuple):
    heads: range
    header: Header
    data: Bytes | None  # if it was asked for


class DiskTier:
    """Finds, reads and writes one rank's heads of entries, in a folder that workers may share.

    It reads files that were written for any number of ranks, and writes its own range of heads.
    Every method blocks, perhaps for ever, so none is for the event loop. None raises OSError or
    touches the pool: trouble is reported to `stats`, and makes a miss. Any number of threads may
    read, and one at a time may `write`.
    """

    def __init__(
        self, folder: Folder, max_bytes: int, fingerprint: str, parts: Parts, stats: Stats
    ) -> None:
        self.markers = Markers(folder)
        self.quota = Quota(folder, max_bytes)
        self._folder = folder
        self._path = f"{folder.root}/v{FORMAT}/{fingerprint}"
        self._fingerprint = fingerprint
        self._parts = parts
        self._stats = stats
        self._damage_seen_at = -math.inf
        self._swept_full_disk_at = -math.inf

    def list_head_ranges(self) -> HeadRanges:
        ranges: HeadRanges = {False: [], True: []}
        try:
            names = names_in(self._path)
        except OSError as error:
            self._report_io("list", error)
            return ranges
        for match in filter(None, map(HEADS_FOLDER.fullmatch, names)):
            is_state = match[1] == "state"
            part = self._parts.state if is_state else self._parts.kv
            heads = range(int(match[2]), int(match[3]))
            if part and heads.stop <= part.num_heads:
                ranges[is_state].insert(0 if heads == part.heads else len(names), heads)
        return ranges

    def seems_to_have(self, key: Key, ranges: HeadRanges) -> bool:
        """Goes by the names of files alone."""
        return bool(self._gather(key, ranges, partial(self._exists, key)))

    def read(self, keys: Sequence[Key]) -> list[Content]:
        """Returns the entries before the first miss, verified, and marks them as recently used."""
        distrust = self._read_markers()
        if distrust is None:
            return []
        ranges = self.list_head_ranges()
        contents = []
        for key in keys:
            files = self._gather(key, ranges, partial(self._use, key, distrust, with_data=True))
            if not files:
                break
            contents.append(self._join(key, files))
        return contents

    def find_lacking(self, keys: Sequence[Key]) -> set[Key]:
        """Returns those that need to be written, and marks the others as recently used."""
        self.publish_markers()  # in case that failed, or the folder has been replaced
        distrust = self._read_markers()
        if distrust is None:
            return set()
        ranges = self.list_head_ranges()
        lacking = set()
        for key in keys:
            is_wary = time.monotonic() - self._damage_seen_at < _WARY_S
            if not self._gather(key, ranges, partial(self._use, key, distrust, with_data=is_wary)):
                lacking.add(key)
        return lacking

    def write(self, entries: Sequence[tuple[Key, Content]], written_at: float) -> None:
        """Writes the entries in order, as far as the limit and the disk allow."""
        fitting = []
        needed_bytes = 0
        for key, content in entries:
            space = space_for(HEADER_BYTES + len(content.data))
            if needed_bytes + space <= self.quota.max_bytes:
                fitting.append((key, content))
                needed_bytes += space
        try:
            if fitting and self.quota.reserve(needed_bytes):
                self._write_reserved(fitting, written_at)
        except OSError as error:
            self._report_io("write to", error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._on_full_disk()

    def publish_markers(self) -> None:
        try:
            self.markers.publish()
        except OSError as error:
            self._report_io("mark distrusted KV in", error)

    # Reading

    def _read_markers(self) -> Distrust | None:
        try:
            return self.markers.read()
        except OSError as error:
            self._report_io("list", error)
            return None

    def _gather(
        self, key: Key, ranges: HeadRanges, look: Callable[[range], Found | None]
    ) -> list[Found]:
        """Returns what `look` found in files that together have all of this rank's heads, or []."""
        own = self._parts.of(is_state=key.is_state).heads
        found = []
        next_head = own.start
        while next_head < own.stop:
            for heads in ranges[key.is_state]:
                if next_head in heads and (result := look(heads)):
                    found.append(result)
                    next_head = heads.stop
                    break
            else:
                return []
        return found

    def _exists(self, key: Key, heads: range) -> bool:
        try:
            os.lstat(entry_path(self._path, key, heads))
        except ABSENT:
            return False
        except OSError as error:
            self._report_io("read", error)
            return False
        return True

    def _use(self, key: Key, distrust: Distrust, heads: range, *, with_data: bool) -> _File | None:
        """Checks a file and marks it as recently used. A bad one stays until a save replaces it."""
        path = entry_path(self._path, key, heads)
        try:
            descriptor = os.open(path, os.O_RDONLY | OPEN_FLAGS)
            try:
                header = entry_file.read_header(descriptor, self._identity(key, heads))
                if covers(distrust, header.origins, header.written_at):
                    return None
                data = entry_file.read_data(descriptor, header) if with_data else None
                with contextlib.suppress(OSError):  # a read-only disk still serves
                    os.utime(descriptor)
                return _File(heads, header, data)
            finally:
                os.close(descriptor)
        except ABSENT:
            return None
        except Damaged as damage:
            self._stats.report(Cause.CORRUPT, f"{path} {damage}")
        except OSError as error:
            if error.errno in _NOT_A_FILE:
                self._stats.report(Cause.CORRUPT, f"{path} is not a regular file")
            else:
                self._report_io("read", error)
        self._damage_seen_at = time.monotonic()
        return None

    def _join(self, key: Key, files: list[_File]) -> Content:
        part = self._parts.of(is_state=key.is_state)
        pieces = []
        next_head = part.heads.start
        for file in files:
            assert file.data is not None
            if file.heads == part.heads:
                return Content(file.data, file.header.data_checksum, file.header.origins)
            by_head = file.data.reshape(len(file.heads), part.head_bytes)
            pieces.append(
                by_head[next_head - file.heads.start : part.heads.stop - file.heads.start]
            )
            next_head = file.heads.stop
        data = np.concatenate(pieces, axis=None)
        origins = frozenset(origin for file in files for origin in file.header.origins)
        return Content(data, checksum_of(data), origins)

    def _identity(self, key: Key, heads: range) -> Identity:
        data_bytes = len(heads) * self._parts.of(is_state=key.is_state).head_bytes
        block_hash = key.block_hash.hex()
        return Identity(
            self._fingerprint, key.group, block_hash, heads.start, heads.stop, data_bytes
        )

    # Writing

    def _write_reserved(self, entries: list[tuple[Key, Content]], written_at: float) -> None:
        written_bytes = 0
        try:
            for key, content in entries:
                heads = self._parts.of(is_state=key.is_state).heads
                header = Header(
                    self._identity(key, heads), content.origins, written_at, content.checksum
                )
                if encoded := entry_file.encode_header(header):
                    self._write_file(entry_path(self._path, key, heads), encoded, content.data)
                    written_bytes += space_for(HEADER_BYTES + len(content.data))
                    self._stats.count_saved(len(content.data))
        finally:
            self.quota.settle(written_bytes)

    def _write_file(self, path: str, header: bytes, data: Bytes) -> None:
        """It needs no fsync, since the checksums show what a crash has torn."""
        temporary = temporary_path(os.path.dirname(path))
        descriptor = self._folder.create(temporary)
        try:
            try:
                entry_file.write(descriptor, header, data)
            finally:
                os.close(descriptor)
            try:
                os.rename(temporary, path)
            except IsADirectoryError:
                set_aside(path)
                os.rename(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def _on_full_disk(self) -> None:
        if time.monotonic() - self._swept_full_disk_at > _FULL_DISK_SWEEP_PERIOD_S:
            self._swept_full_disk_at = time.monotonic()
            with contextlib.suppress(OSError):
                self.quota.make_room_on_full_disk()

    def _report_io(self, verb: str, error: OSError) -> None:
        self._stats.report(Cause.IO, f"cannot {verb} {self._folder.root}: {error}")
