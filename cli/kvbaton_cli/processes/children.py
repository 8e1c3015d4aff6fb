"""The processes of `serve`: started together, restarted when they end, stopped in order."""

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
from kvbaton_cli.processes.parent import HostResources, Parent, Report, describe_exit
from kvbaton_cli.runtime.ports import Sockets

log = logging.getLogger(__name__)

_RESTART_MIN_S = 0.25
_RESTART_MAX_S = 30.0
_EXIT_GRACE_S = 10.0  # beyond the drain timeout, which a child keeps by itself


@dataclass(eq=False)
class Child:
    """A router or a worker of `serve`. It keeps its sockets from one process to the next."""

    name: str
    arguments: list[str]  # of the `kvbaton` command
    environment: dict[str, str]
    sockets: Sockets
    num_local_ranks: int = 0  # 0 for the router
    process: subprocess.Popen[bytes] | None = None  # while it runs
    # Of its latest process
    error: str | None = None  # why it failed by itself, as against being killed
    loaded: bool = False

    def signal(self, signum: int) -> None:
        if self.process:
            self.process.send_signal(signum)


class Deployment:
    """Keeps a router and its workers running on this host, from the main thread's event loop.

    Until the router first reports that it is ready, a child that ends stops them all. After that,
    such a child is started again, with a pause that doubles while it keeps failing.
    """

    def __init__(
        self,
        router: Child,
        workers: list[Child],
        rank_memory_bytes: int,
        resources: HostResources,
        drain_timeout_s: float,
        on_report: Callable[[Child, Report], None],
    ) -> None:
        self._router = router
        self._workers = workers
        self._rank_memory_bytes = rank_memory_bytes
        self._resources = resources
        self._drain_timeout_s = drain_timeout_s
        self._on_report = on_report
        self._ready = False
        self._failure: str | None = None
        self._stop = asyncio.Event()
        self._stopping: set[Child] = set()  # these are not started again

    async def run(self) -> None:
        """Runs until a signal comes, and then drains the children.

        Raises SetupError if a child ends before the first readiness, or if SIGQUIT cuts it short.
        """
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._stop.set)
        loop.add_signal_handler(signal.SIGQUIT, self._abort)
        children = [self._router, *self._workers]
        tasks = {child: asyncio.create_task(self._supervise(child)) for child in children}
        await self._stop.wait()
        if self._ready:
            log.info("finishing the open streams; Ctrl-\\ stops at once")
        # The router goes first, since its streams need the workers.
        for group in ([self._router], self._workers):
            await self._stop_children({child: tasks[child] for child in group})
        if self._failure:
            raise SetupError(self._failure)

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
        pause_s = _RESTART_MIN_S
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
            pause_s = min(2 * pause_s, _RESTART_MAX_S) if keeps_failing else _RESTART_MIN_S
            log.warning("%s %s; restarting it", child.name, ending)
            await asyncio.sleep(pause_s)

    async def _run_once(self, child: Child) -> str:
        """Runs one process of the child, and returns a phrase that says how it ended."""
        reports, childs_end = socket.socketpair()
        with childs_end:
            child.process = process = self._spawn(child, childs_end.fileno())
        reader, writer = await asyncio.open_connection(sock=reports)
        async for line in reader:
            report = msgspec.json.decode(line, type=Report)
            self._ready = self._ready or report.ready
            child.loaded = child.loaded or report.ready or report.loaded == 1
            child.error = report.error or child.error
            self._on_report(child, report)
        writer.close()
        status = await asyncio.to_thread(process.wait)
        child.process = None
        if child.error:
            return f"failed: {child.error}"
        child.error = f"{child.name} {describe_exit(status)}" if status > 0 else None
        return describe_exit(status)

    def _spawn(self, child: Child, report_fd: int) -> subprocess.Popen[bytes]:
        earlier = [] if child is self._router else self._workers[: self._workers.index(child)]
        handover = Parent(
            pid=os.getpid(),
            main_fd=child.sockets.main.fileno(),
            admin_fd=child.sockets.admin.fileno(),
            report_fd=report_fd,
            num_workers=len(self._workers),
            is_restart=self._ready,
            memory_bytes=self._rank_memory_bytes * child.num_local_ranks,
            first_local_rank=sum(worker.num_local_ranks for worker in earlier),
            local_world_size=sum(worker.num_local_ranks for worker in self._workers),
            resources=self._resources,
        )
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kvbaton_cli", *child.arguments],
            env=child.environment | {parent.VARIABLE: msgspec.json.encode(handover).decode()},
            stdin=subprocess.DEVNULL,
            pass_fds=(handover.main_fd, handover.admin_fd, report_fd),
            process_group=0,  # Ctrl-C reaches only this process, which orders the stop
        )
