"""Counts the disk tier's files, of every fingerprint and format, and deletes the oldest."""

# Paths are strings here, since making a Path costs more than most calls on a file.
# ruff: noqa: PTH106, PTH108

import contextlib
import os
import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvbaton.offload.folder import ABSENT, ENTRY_FILE, OWN_FOLDER, TEMPORARY_FILE, space_for

STALE_S = 600  # a writer that has taken this long is taken for dead
_MAX_DEPTH = 8


class _Listing(NamedTuple):
    path: str
    names: str  # of its entries, with a slash between them
    num_entries: int


class Sweep:
    """One pass over the folder. It touches only files of our own naming, and follows no link.

    It keeps no Python object for each file, and leaves the sorting to numpy. So it holds the GIL
    only briefly, however many files there are. Both methods may raise OSError.
    """

    def __init__(self, root: str, on_progress: Callable[[], None]) -> None:
        """Scans the folder, and deletes stale temporary files."""
        self.used_bytes = 0
        self._root = root
        self._on_progress = on_progress
        self._listings: list[_Listing] = []  # each folder comes after its subfolders
        # These two have the entries of all listings, in order.
        self._mtimes = array("d")
        self._sizes = array("q")
        self._scan(root, 0)

    def shrink_to(self, target_bytes: int) -> None:
        """Deletes entries, the least recently used first, and then the folders that are empty."""
        sizes = np.array(self._sizes, np.int64)
        mtimes = np.array(self._mtimes, np.float64)
        mtimes[sizes > target_bytes] = -np.inf  # or all older ones would go for nothing
        oldest_first = np.argsort(mtimes, kind="stable")
        freed_before = np.cumsum(sizes[oldest_first]) - sizes[oldest_first]
        is_doomed = np.zeros(len(sizes), bool)
        is_doomed[oldest_first[freed_before < self.used_bytes - target_bytes]] = True

        first = 0
        for listing in self._listings:
            doomed = np.flatnonzero(is_doomed[first : first + listing.num_entries]).tolist()
            names = listing.names.split("/")
            for index in doomed:
                if self._delete(f"{listing.path}/{names[index]}"):
                    self.used_bytes -= self._sizes[first + index]
            if len(doomed) == listing.num_entries and listing.path != self._root:
                with contextlib.suppress(OSError):
                    os.rmdir(listing.path)
            first += listing.num_entries

    def _scan(self, path: str, depth: int) -> None:
        entries = []
        with contextlib.suppress(*ABSENT), os.scandir(path) as items:
            for item in items:
                self._on_progress()
                if item.is_dir(follow_symlinks=False):
                    if OWN_FOLDER.fullmatch(item.name) and depth < _MAX_DEPTH:
                        self._scan(item.path, depth + 1)
                    continue
                with contextlib.suppress(FileNotFoundError):
                    if ENTRY_FILE.fullmatch(item.name):
                        entries.append((item.name, item.stat(follow_symlinks=False)))
                    elif TEMPORARY_FILE.fullmatch(item.name):
                        self._count_temporary(item)
        for _, status in entries:
            self._mtimes.append(status.st_mtime)
            self._sizes.append(space_for(status.st_size))
            self.used_bytes += self._sizes[-1]
        self._listings.append(_Listing(path, "/".join(name for name, _ in entries), len(entries)))

    def _count_temporary(self, item: os.DirEntry[str]) -> None:
        status = item.stat(follow_symlinks=False)
        is_stale = time.time() - status.st_mtime > STALE_S
        if not (is_stale and self._delete(item.path)):
            self.used_bytes += space_for(status.st_size)

    def _delete(self, path: str) -> bool:
        """Returns whether the file is gone."""
        self._on_progress()
        try:
            os.unlink(path)
        except PermissionError:
            return False
        except ABSENT:
            pass
        return True
