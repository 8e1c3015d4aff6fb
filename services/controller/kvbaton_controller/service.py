"""The controller's life: campaign, reconcile while it leads, and hand the lease back."""

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvbaton.counters import counter
from kvbaton.net.http import probe_response, serving
from kvbaton.replica.metrics import Gauge, Labelled, Metrics
from kvbaton_controller.cluster import Cluster, ClusterError
from kvbaton_controller.election import Election
from kvbaton_controller.reconciler import Reconciler
from kvbaton_controller.settings import ControllerSettings

log = logging.getLogger(__name__)

_PERIOD_S = 1.0
_STUCK_S = 120.0


@dataclass(slots=True)
class Counters:
    controller_failed_passes: int = counter("Passes that an error from the API server ended.")
    controller_refusals: int = counter("Calls that the API server refused, within a pass.")


class Controller:
    """`campaign` and `run_once` are called again and again, each from a thread of its own.

    A pass over many silent pods or through a slow API server can outlast the lease, so the lease
    is renewed beside it, for as long as the pass makes progress.
    """

    def __init__(self, settings: ControllerSettings) -> None:
        cluster = Cluster(settings.namespace)
        # Pods on the host's network share a host name.
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.election = Election(cluster, settings.lease, identity)
        self._reconciler = Reconciler(cluster, settings)
        self._counters = Counters()
        self._reconciler.on_refusal = self._count_refusal
        self._progressed_at = time.monotonic()
        self._lease_error: ClusterError | None = None
        self._news = ""
        metrics = Metrics(lambda: self._counters, self._gauges, self._labelled)
        routes = [Route("/health", self._health), Route("/metrics", metrics.respond)]
        self.app = Starlette(routes=routes)

    def campaign(self) -> None:
        if self._is_stuck():  # a standby takes over
            return
        try:
            self.election.campaign(time.monotonic())
            self._lease_error = None
        except ClusterError as error:
            self._counters.controller_failed_passes += 1
            self._lease_error = error

    def run_once(self) -> None:
        try:
            if self._leads():
                self._log(logging.INFO, "leading")
                self._reconciler.run_once(self._may_act)
            elif lease_error := self._lease_error:
                self._log(logging.WARNING, str(lease_error))
            else:
                self._log(logging.INFO, "standing by")
        except ClusterError as error:
            self._counters.controller_failed_passes += 1
            self._log(logging.WARNING, str(error))
        self._progressed_at = time.monotonic()

    def _may_act(self) -> bool:
        """A pass asks this before each action, which shows that it makes progress."""
        self._progressed_at = time.monotonic()
        return self._leads()

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._progressed_at >= _STUCK_S

    def _count_refusal(self) -> None:
        self._counters.controller_refusals += 1

    def _leads(self) -> bool:
        return self.election.leads(time.monotonic())

    def _log(self, level: int, news: str) -> None:
        if news != self._news:
            self._news = news
            log.log(level, "%s", news)

    async def _health(self, _: Request) -> Response:
        """An API server that is down is no reason for a restart."""
        alive = not self._is_stuck()
        return probe_response(passed=alive, status=self._news if alive else "stuck")

    def _gauges(self) -> list[Gauge]:
        return [("controller_leader", "1 while this controller leads.", self._leads())]

    def _labelled(self) -> list[Labelled]:
        steps, autoscaler = self._reconciler.steps, self._reconciler.autoscaler
        return [
            Labelled("controller_steps_total", "Steps that pods took.", "step", steps),
            *autoscaler.metrics(leads=self._leads()),
        ]


async def run_controller(settings: ControllerSettings) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    controller = Controller(settings)
    async with serving(controller.app, settings.admin):
        await asyncio.to_thread(controller.campaign)
        await asyncio.gather(_repeat(controller.campaign, stop), _repeat(controller.run_once, stop))
    with contextlib.suppress(ClusterError):  # the lease then runs out by itself
        controller.election.resign()


async def _repeat(action: Callable[[], None], stop: asyncio.Event) -> None:
    while not stop.is_set():
        await asyncio.to_thread(action)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _PERIOD_S)
