"""Waits for all children of this process, including those that it adopts."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

_PR_SET_CHILD_SUBREAPER = 36


class ChildProcess:
    """A child that a Reaper watches."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        # Its exit status, or minus the signal that ended it.
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def send_signal(self, signum: int) -> None:
        if not self.status.done():  # afterwards the pid may be another process's
            os.kill(self.pid, signum)


class Reaper:
    """Makes this process the parent of its orphaned descendants, and collects every exit status.

    That is how a worker that the fork server has forked becomes a child of `serve`. Other orphans,
    such as the ranks of a killed worker, are collected and forgotten.

    Use it on the main thread's event loop. Nothing else in the process may wait for a child.
    """

    def __init__(self) -> None:
        self._watched: dict[int, ChildProcess] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        try:
            yield
        finally:
            loop.remove_signal_handler(signal.SIGCHLD)

    def spawn(
        self, command: Sequence[str], environment: Mapping[str, str], pass_fds: Sequence[int]
    ) -> ChildProcess:
        """Runs a command in a process group of its own, which Ctrl-C does not reach."""
        popen = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, pass_fds=pass_fds, process_group=0
        )
        popen.returncode = 0  # or `subprocess` would wait for it too
        return self.watch(popen.pid)

    def watch(self, pid: int) -> ChildProcess:
        """Raises ChildProcessError unless this is a child whose status is still to be collected."""
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        self._watched[pid] = ChildProcess(pid)
        return self._watched[pid]

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):  # there are no children
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
                if child := self._watched.pop(ended.si_pid, None):
                    has_exited = ended.si_code == os.CLD_EXITED
                    child.status.set_result(ended.si_status if has_exited else -ended.si_status)
