"""The processes of `serve`: started together, restarted when they end, stopped in order."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvbaton.errors import SetupError
from kvbaton_cli.processes import parent
from kvbaton_cli.processes.forking import ForkRequest, ForkServer
from kvbaton_cli.processes.parent import HostResources, Parent, Report, describe_exit
from kvbaton_cli.processes.private_store import PrivateStore
from kvbaton_cli.processes.reaper import ChildProcess, Reaper
from kvbaton_cli.processes.stop_signals import stop_signals
from kvbaton_cli.runtime.ports import Sockets

log = logging.getLogger(__name__)

_RESTART_MIN_S = 0.5
_RESTART_MAX_S = 30.0
_EXIT_GRACE_S = 10.0  # beyond the drain timeout, which a child keeps by itself


@dataclass(eq=False)
class Child:
    """A router or a worker of `serve`. It keeps its sockets from one process to the next."""

    name: str
    arguments: list[str]  # of the `kvbaton` command
    environment: dict[str, str]
    sockets: Sockets
    resources: HostResources
    num_local_ranks: int = 0  # 0 for the router
    rank_memory_bytes: int = 0
    private_store: PrivateStore | None = None  # the router's
    process: ChildProcess | None = None  # while it runs
    # Of its latest process
    error: str | None = None  # why it failed by itself, as against being killed
    loaded: bool = False

    def signal(self, signum: int) -> None:
        if self.process:
            self.process.send_signal(signum)


class Deployment:
    """Keeps a router and its workers running on this host, from the main thread's event loop.

    Until the router first reports that it is ready, a child that ends stops them all. After that,
    such a child is started again at once, or after a pause that doubles while it keeps failing.
    """

    def __init__(
        self,
        router: Child,
        workers: list[Child],
        drain_timeout_s: float,
        on_report: Callable[[Child, Report], None],
        *,
        fork_model: Path | None,
    ) -> None:
        """With `fork_model`, workers are forked from a process that is prepared for that model."""
        self._router = router
        self._workers = workers
        self._drain_timeout_s = drain_timeout_s
        self._on_report = on_report
        self._reaper = Reaper()
        self._fork_server: ForkServer | None = None
        if fork_model:
            self._fork_server = ForkServer(self._reaper, fork_model, workers[0].environment)
        self._ready = False
        self._failure: str | None = None
        self._stop = asyncio.Event()
        self._stopping: set[Child] = set()  # these are not started again

    async def run(self) -> None:
        """Runs until a signal comes, and then drains the children.

        Raises SetupError if a child ends before the first readiness, or if SIGQUIT cuts it short.
        """
        loop = asyncio.get_running_loop()
        for signum in stop_signals():
            loop.add_signal_handler(signum, self._stop.set)
        loop.add_signal_handler(signal.SIGQUIT, self._abort)
        with self._reaper.running():
            await self._run_until_stopped()
            if self._fork_server:
                await self._fork_server.stop()
        if self._failure:
            raise SetupError(self._failure)

    async def _run_until_stopped(self) -> None:
        children = [self._router, *self._workers]
        tasks = {child: asyncio.create_task(self._supervise(child)) for child in children}
        await self._stop.wait()
        if self._ready:
            log.info("finishing the open streams; Ctrl-\\ stops at once")
        # The router goes first, since its streams need the workers.
        for group in ([self._router], self._workers):
            await self._stop_children({child: tasks[child] for child in group})

    def _abort(self) -> None:
        self._failure = "stopped without draining"
        self._stop.set()
        for child in (self._router, *self._workers):
            self._stopping.add(child)
            child.signal(signal.SIGKILL)

    async def _stop_children(self, tasks: dict[Child, asyncio.Task[None]]) -> None:
        self._stopping.update(tasks)
        for child, task in tasks.items():
            if child.process is None:
                task.cancel()
            child.signal(signal.SIGTERM if self._ready else signal.SIGKILL)
            child.signal(signal.SIGCONT)  # a frozen process would not see SIGTERM
            for listener in child.sockets:
                listener.close()
        await asyncio.wait(tasks.values(), timeout=self._drain_timeout_s + _EXIT_GRACE_S)
        for child in tasks:
            child.signal(signal.SIGKILL)
        await asyncio.wait(tasks.values())

    async def _supervise(self, child: Child) -> None:
        pause_s = 0.0
        while child not in self._stopping:
            started_at = time.monotonic()
            child.error = None
            child.loaded = False
            try:
                ending = await self._run_once(child)
            except OSError as error:
                ending = f"could not be started: {error}"
            if child in self._stopping:
                return
            if not self._ready:
                self._failure = self._failure or child.error or f"{child.name} {ending}"
                self._stop.set()
                return
            failed_soon = child.error and time.monotonic() - started_at < _RESTART_MAX_S
            keeps_failing = failed_soon or not child.loaded
            longer_pause_s = min(max(2 * pause_s, _RESTART_MIN_S), _RESTART_MAX_S)
            pause_s = longer_pause_s if keeps_failing else 0.0
            log.warning("%s %s; restarting it", child.name, ending)
            await asyncio.sleep(pause_s)

    async def _run_once(self, child: Child) -> str:
        """Runs one process of the child, and returns a phrase that says how it ended."""
        process, reports = await self._fork(child) or self._spawn(child)
        child.process = process
        reader, writer = await asyncio.open_connection(sock=reports)
        async for line in _lines(reader):
            report = msgspec.json.decode(line, type=Report)
            self._ready = self._ready or report.ready
            child.loaded = child.loaded or report.ready or report.loaded == 1
            child.error = report.error or child.error
            self._on_report(child, report)
        writer.close()
        status = await process.status
        child.process = None
        if child.error:
            return f"failed: {child.error}"
        child.error = f"{child.name} {describe_exit(status)}" if status > 0 else None
        return describe_exit(status)

    async def _fork(self, child: Child) -> tuple[ChildProcess, socket.socket] | None:
        """Like `_spawn`, but quicker. Returns None if this child cannot be forked."""
        if child is self._router or not self._fork_server:
            return None
        reports, childs_end = socket.socketpair()
        request = ForkRequest(child.name, child.arguments, self._handover(child, childs_end))
        with childs_end, contextlib.ExitStack() as undo:
            undo.callback(reports.close)
            try:
                process = await self._fork_server.fork(request, reports, childs_end)
            except OSError as error:
                reason = str(error) or "the fork server does not answer"
                log.warning("%s starts more slowly, without a fork: %s", child.name, reason)
                return None
            undo.pop_all()
        return process, reports

    def _spawn(self, child: Child) -> tuple[ChildProcess, socket.socket]:
        """Starts a process of the child, and returns it with the socket on which it reports."""
        reports, childs_end = socket.socketpair()
        with childs_end:
            handover = self._handover(child, childs_end)
            process = self._reaper.spawn(
                [sys.executable, "-P", "-m", "kvbaton_cli", *child.arguments],
                child.environment | {parent.VARIABLE: msgspec.json.encode(handover).decode()},
                pass_fds=(handover.main_fd, handover.admin_fd, handover.report_fd),
            )
        return process, reports

    def _handover(self, child: Child, childs_end: socket.socket) -> Parent:
        earlier = [] if child is self._router else self._workers[: self._workers.index(child)]
        return Parent(
            pid=os.getpid(),
            main_fd=child.sockets.main.fileno(),
            admin_fd=child.sockets.admin.fileno(),
            report_fd=childs_end.fileno(),
            num_workers=len(self._workers),
            private_store=child.private_store,
            is_restart=self._ready,
            memory_bytes=child.rank_memory_bytes * child.num_local_ranks,
            first_local_rank=sum(worker.num_local_ranks for worker in earlier),
            local_world_size=sum(worker.num_local_ranks for worker in self._workers),
            resources=child.resources,
        )


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """A worker that is killed before it has read the answer to its fork resets the socket."""
    with contextlib.suppress(ConnectionResetError):
        async for line in reader:
            yield line
