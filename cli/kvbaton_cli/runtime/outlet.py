"""Writes to standard output or error without ever waiting for whoever reads them."""

import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import Callable

_MAX_BYTES = 4 << 20


class Outlet:
    """A bounded queue of lines, and a thread that writes them to a file descriptor.

    When the queue is full, its oldest lines are dropped, since the newest may say why the process
    ended. Once writing goes on, a line from `describe_gap` takes their place. The thread does not
    use `sys.stderr`, whose lock it would hold while it waits. Any thread may call an outlet.
    """

    def __init__(
        self,
        fd: int,
        describe_gap: Callable[[int], str] = "{} lines were dropped".format,
        max_bytes: int = _MAX_BYTES,
    ) -> None:
        self._fd = fd
        self._describe_gap = describe_gap
        self._max_bytes = max_bytes
        self._changed = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._num_bytes = 0
        self._num_dropped = 0
        self._writing = False
        threading.Thread(target=self._run, name="outlet", daemon=True).start()

    def put(self, line: str) -> None:
        data = _encode(line)
        with self._changed:
            while self._lines and self._num_bytes + len(data) > self._max_bytes:
                self._num_bytes -= len(self._lines.popleft())
                self._num_dropped += 1
            self._lines.append(data)
            self._num_bytes += len(data)
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        """Waits until everything is written, or that time has passed."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._lines or self._writing), timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                self._writing = True
                lines = self._take_lines()
                num_dropped, self._num_dropped = self._num_dropped, 0
            with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
                if num_dropped:
                    self._write(_encode(self._describe_gap(num_dropped)))
                self._write(lines)

    def _take_lines(self) -> bytes:
        """Takes as many lines as a pipe writes atomically, so no other process's can split one."""
        taken = self._lines.popleft()
        while self._lines and len(taken) + len(self._lines[0]) <= select.PIPE_BUF:
            taken += self._lines.popleft()
        self._num_bytes -= len(taken)
        return taken

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # another process has made the shared pipe non-blocking
                select.select([], [self._fd], [])


def _encode(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")
