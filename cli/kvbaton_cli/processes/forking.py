"""How `serve` has a worker forked from a process that has already imported torch.

1. `serve` sends the fork server a ForkRequest, with the worker's three sockets.
2. The fork server forks twice, and the process in between exits. So `serve` adopts the worker.
3. The worker writes its pid to its report socket, and waits.
4. `serve` answers with GO. A worker whose socket is closed instead exits, so none runs unwatched.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from kvbaton_cli.processes.parent import Parent
from kvbaton_cli.processes.reaper import ChildProcess, Reaper

GO = b"!"
FORK_TIMEOUT_S = 60.0  # the first request waits for the imports too
MAX_MESSAGE_BYTES = 1 << 16

_COMMAND = (sys.executable, "-P", "-m", "kvbaton_cli.processes.fork_server")
_EXIT_TIMEOUT_S = 10.0


class ForkRequest(Struct):
    """It comes with the descriptors that `parent` names: main, admin and report, in that order."""

    name: str  # for `ps` and `top`
    arguments: list[str]  # of the `kvbaton` command
    parent: Parent


class ForkServer:
    """`serve`'s side of the fork server. Only the event loop may call it.

    The server's process starts when a worker is wanted and none runs. Workers do not depend on it
    once they are forked, so its death only makes the next start slower.
    """

    def __init__(self, reaper: Reaper, model_folder: Path, environment: Mapping[str, str]) -> None:
        """Every worker inherits `environment`."""
        self._reaper = reaper
        self._model_folder = model_folder
        self._environment = environment
        self._process: ChildProcess | None = None
        self._requests: socket.socket | None = None
        self._turn = asyncio.Lock()

    async def fork(
        self, request: ForkRequest, reports: socket.socket, workers_end: socket.socket
    ) -> ChildProcess:
        """Returns a running worker, and closes `workers_end` of its report socket.

        Raises OSError if the server fails or takes too long. The caller must then close `reports`.
        """
        parent = request.parent
        descriptors = [parent.main_fd, parent.admin_fd, parent.report_fd]
        reports.setblocking(False)
        async with self._turn:  # so that the socket for requests is never full
            try:
                with workers_end:
                    socket.send_fds(self._connect(), [msgspec.json.encode(request)], descriptors)
                async with asyncio.timeout(FORK_TIMEOUT_S):
                    pid = await asyncio.get_running_loop().sock_recv(reports, MAX_MESSAGE_BYTES)
                if not pid:
                    raise ChildProcessError("the fork server, or its fork, has ended")
                worker = self._reaper.watch(int(pid))
                reports.send(GO)
            except OSError:
                await self.stop()
                raise
        return worker

    async def stop(self) -> None:
        """Kills the server's process, if it runs."""
        if self._requests:
            self._requests.close()
            self._requests = None
        if self._process:
            self._process.send_signal(signal.SIGKILL)
            await asyncio.wait([self._process.status], timeout=_EXIT_TIMEOUT_S)

    def _connect(self) -> socket.socket:
        if self._requests and self._process and not self._process.status.done():
            return self._requests
        if self._requests:
            self._requests.close()
        self._requests, servers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with servers_end:
            descriptor = servers_end.fileno()
            command = [*_COMMAND, str(os.getpid()), str(descriptor), str(self._model_folder)]
            self._process = self._reaper.spawn(command, self._environment, [descriptor])
        return self._requests
