"""Takes UCX's output, which would go to stdout, to parse it and to pass it on to the log."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_RELAY_S = 0.5
_CHUNK_BYTES = 1 << 20
_MESSAGE = re.compile(r" UCX +(?P<level>[A-Z]+) +(?P<text>.*)")
# Where TCP is ruled out, UCX complains of a setting that the user did not make.
_NOISE = re.compile(r"unused environment variable: UCX_TCP_CONN_NB$|UCX_WARN_UNUSED_ENV_VARS=n")
_LEVELS = {
    "FATAL": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARN": logging.WARNING,
    "DIAG": logging.INFO,
    "INFO": logging.INFO,
}
_QUIET_LEVELS = list(_LEVELS)  # those below UCX's DEBUG, from the least verbose


def loaded_libraries() -> list[Path]:
    """This process's shared libraries, by its memory map, since a wheel renames its own."""
    entries = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    paths = dict.fromkeys(entry[5] for entry in entries if ".so" in entry[-1])
    return [Path(path) for path in paths]


def find_library(name: str) -> Path | None:
    """A loaded library. Of several copies, as where torch is built with UCX, it is NIXL's."""
    found = [path for path in loaded_libraries() if re.match(rf"{name}[-.]", path.name)]
    return max(found, key=lambda path: "nixl" in str(path), default=None)


class UcxLog:
    """The file in memory that UCX logs to, and the relay from there to Python's log.

    It is not a pipe, since a full pipe would block a call into UCX that holds the GIL. The daemon
    thread "ucx-log" relays new lines twice a second. Any thread may relay or capture too.
    """

    def __init__(self) -> None:
        self._file = os.memfd_create("ucx-log")
        self.path = f"/proc/self/fd/{self._file}"  # for UCX_LOG_FILE, when UCX is first loaded
        self._offset = 0  # the file has been read up to here
        self._freed_offset = 0  # and its memory has been given back up to here
        self._partial_line = b""
        self._lock = threading.RLock()
        self._ucs: ctypes.CDLL | None = None  # the part of UCX that does its logging
        self._user_level = "WARN"  # that the user has asked of UCX

    def attach(self) -> None:
        """Starts the relay's thread, if UCX has been loaded and the thread does not run yet."""
        with self._lock:
            if self._ucs is None and (path := find_library("libucs")):
                self._ucs = ctypes.CDLL(str(path))
                level = ctypes.create_string_buffer(16)
                self._ucs.ucs_global_opts_get_value(b"LOG_LEVEL", level, ctypes.c_size_t(16))
                self._user_level = level.value.decode().upper() or self._user_level
                threading.Thread(target=self._keep_relaying, name="ucx-log", daemon=True).start()

    def relay(self) -> list[str]:
        """Logs the lines that are new, and returns them."""
        with self._lock:
            lines = self._take_new_lines()
            for line in lines:
                self._log(line)
            return lines

    @contextlib.contextmanager
    def capture(self) -> Iterator[list[str]]:
        """Yields a list that, once the block has ended, holds the lines printed during it."""
        with self._lock:
            self.relay()
            lines: list[str] = []
            try:
                yield lines
            finally:
                lines += self.relay()

    @contextlib.contextmanager
    def debugging(self) -> Iterator[None]:
        """Sets UCX's debug level for the block.

        UCX describes a new connection only at that level, which is too costly to leave on.
        """
        if self._ucs is None or self._user_level not in _QUIET_LEVELS:
            yield
            return
        self._ucs.ucs_global_opts_set_value(b"LOG_LEVEL", b"DEBUG")
        try:
            yield
        finally:
            self._ucs.ucs_global_opts_set_value(b"LOG_LEVEL", self._user_level.encode())

    def _keep_relaying(self) -> None:
        while True:
            time.sleep(_RELAY_S)
            self.relay()

    def _take_new_lines(self) -> list[str]:
        if self._ucs:
            self._ucs.ucs_log_flush()
        text = self._partial_line
        size = os.fstat(self._file).st_size
        while self._offset < size and (chunk := os.pread(self._file, _CHUNK_BYTES, self._offset)):
            text += chunk
            self._offset += len(chunk)
        if self._offset - self._freed_offset >= _CHUNK_BYTES:
            os.ftruncate(self._file, 0)  # UCX writes on at its own offset, after a hole
            self._freed_offset = self._offset
        text, _, self._partial_line = text.replace(b"\0", b"").rpartition(b"\n")
        return text.decode(errors="replace").splitlines()

    def _log(self, line: str) -> None:
        found = _MESSAGE.search(line)
        if found is None or _NOISE.search(line):
            log.debug("UCX: %s", line)
        elif self._is_wanted(found["level"]):
            log.log(_LEVELS.get(found["level"], logging.DEBUG), "UCX: %s", found["text"])

    def _is_wanted(self, level: str) -> bool:
        """Whether UCX would have printed a message of that level without `debugging`."""
        if self._user_level not in _QUIET_LEVELS:
            return True
        return level in _QUIET_LEVELS[: _QUIET_LEVELS.index(self._user_level) + 1]


@functools.cache
def ucx_log() -> UcxLog:
    """The process's one `UcxLog`, as UCX has only one log."""
    if "UCX_LOG_FILE" in os.environ:
        log.warning("UCX_LOG_FILE is ignored: UCX's messages go to this log")
    return UcxLog()
