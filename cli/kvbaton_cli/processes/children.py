"""A local deployment's processes: started together, restarted when they end, stopped in order."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvbaton.errors import SetupError
from kvbaton_cli.processes import parent
from kvbaton_cli.processes.parent import Parent, Report, describe_exit

log = logging.getLogger(__name__)

_RESTART_MIN_S = 0.25
_RESTART_MAX_S = 30.0
_EXIT_GRACE_S = 10.0  # beyond the drain timeout, which a child keeps by itself


@dataclass(eq=False)
class Child:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    sockets: tuple[socket.socket, socket.socket]
    ranks: int = 0  # on this host, if it is a worker
    process: subprocess.Popen[bytes] | None = None  # while it runs
    error: str | None = None
    loaded: bool = False

    def signal(self, signum: int) -> None:
        if self.process:
            self.process.send_signal(signum)


class Deployment:
    def __init__(
        self,
        router: Child,
        workers: list[Child],
        rank_memory_bytes: int,
        drain_timeout_s: float,
        on_report: Callable[[Child, Report], None],
    ) -> None:
        self._router = router
        self._workers = workers
        self._rank_memory_bytes = rank_memory_bytes
        self._drain_timeout_s = drain_timeout_s
        self._on_report = on_report
        self._ready = False
        self._failure: str | None = None
        self._stop = asyncio.Event()
        self._retired: set[Child] = set()

    async def run(self) -> None:
        """Until SIGTERM or SIGINT. Raises SetupError if a child ends before the first readiness."""
        loop = asyncio.get_running_loop()
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(signum, self._stop.set)
        loop.add_signal_handler(signal.SIGQUIT, self._abort)
        keepers = {c: asyncio.create_task(self._keep(c)) for c in (self._router, *self._workers)}
        await self._stop.wait()
        if self._ready:
            log.info("finishing the open streams; Ctrl-\\ stops at once")
        # The router goes first, since its streams need the workers.
        for group in ([self._router], self._workers):
            await self._retire({child: keepers[child] for child in group})
        if self._failure:
            raise SetupError(self._failure)

    def _abort(self) -> None:
        self._failure = "stopped without draining"
        self._stop.set()
        for child in (self._router, *self._workers):
            self._retired.add(child)
            child.signal(signal.SIGKILL)

    async def _retire(self, keepers: dict[Child, asyncio.Task[None]]) -> None:
        self._retired.update(keepers)
        for child, keeper in keepers.items():
            if child.process is None:
                keeper.cancel()
            child.signal(signal.SIGTERM if self._ready else signal.SIGKILL)
            child.signal(signal.SIGCONT)
            for listener in child.sockets:
                listener.close()
        await asyncio.wait(keepers.values(), timeout=self._drain_timeout_s + _EXIT_GRACE_S)
        for child in keepers:
            child.signal(signal.SIGKILL)
        await asyncio.wait(keepers.values())

    async def _keep(self, child: Child) -> None:
        pause_s = _RESTART_MIN_S
        while child not in self._retired:
            started, child.error, child.loaded = time.monotonic(), None, False
            try:
                ending = await self._run_once(child)
            except OSError as error:
                ending = f"could not be started: {error}"
            if child in self._retired:
                return
            if not self._ready:
                self._failure = self._failure or child.error or f"{child.name} {ending}"
                self._stop.set()
                return
            failing = not child.loaded or (
                child.error and time.monotonic() - started < _RESTART_MAX_S
            )
            pause_s = min(2 * pause_s, _RESTART_MAX_S) if failing else _RESTART_MIN_S
            log.warning("%s %s; restarting it", child.name, ending)
            await asyncio.sleep(pause_s)

    async def _run_once(self, child: Child) -> str:
        """Returns how it ended."""
        ours, theirs = socket.socketpair()
        fds = (child.sockets[0].fileno(), child.sockets[1].fileno(), theirs.fileno())
        number = 0 if child is self._router else self._workers.index(child)
        ranks = [worker.ranks for worker in self._workers]
        seat = (sum(ranks[:number]), sum(ranks))
        share = (len(self._workers), self._rank_memory_bytes * child.ranks, *seat)
        handover = Parent(os.getpid(), *fds, *share, restart=self._ready)
        with theirs:
            child.process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvbaton_cli", *child.arguments],
                env=child.environment | {parent.VARIABLE: msgspec.json.encode(handover).decode()},
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                process_group=0,  # Ctrl-C reaches only this process, which orders the stop
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        async for line in reader:
            report = msgspec.json.decode(line, type=Report)
            self._ready |= report.ready
            child.loaded |= report.ready or report.loaded == 1
            child.error = report.error or child.error
            self._on_report(child, report)
        writer.close()
        status = await asyncio.to_thread(process.wait)
        child.process = None
        if child.error:
            return f"failed: {child.error}"
        child.error = f"{child.name} {describe_exit(status)}" if status > 0 else None
        return describe_exit(status)
