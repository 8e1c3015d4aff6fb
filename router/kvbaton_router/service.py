"""A router's life: serve, then finish the open streams and stop."""

import asyncio
import contextlib
import gc
import logging
import sys
from collections.abc import AsyncIterator, Callable

from kvbaton.net.http import serving
from kvbaton.net.http_limits import Limits
from kvbaton.protocol.lifecycle import State
from kvbaton.replica.orders import Orders
from kvbaton_router.api.admin import AdminApi
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.gauges import router_metrics
from kvbaton_router.api.public import PublicApi
from kvbaton_router.discovery import Discovery
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.served import ServedModel
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.supervisor import Supervisor
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.telemetry.timeline import ObservedRequest
from kvbaton_router.text.checker import GrammarChecker
from kvbaton_router.worker_check import WorkerCheck

log = logging.getLogger(__name__)

_CHECK_PERIOD_S = 0.05


async def run_router(settings: RouterSettings) -> None:
    """Puts a router's parts together, and returns once it has drained.

    Only the event loop that awaits it may touch those parts. If that is the main thread, SIGTERM
    and SIGINT begin a drain.
    """
    orders = Orders(settings.cluster_tokens, settings.pod_uid)
    model = ServedModel.load(settings)
    supervisor = Supervisor(settings.placement, settings.worker_timeout_s, settings.targets)
    clock = FleetClock()
    admission = Admission(supervisor, clock, settings)
    metrics = router_metrics(supervisor, clock, admission, orders, settings.targets)
    worker_check = WorkerCheck(model.tokenizer_digest, model.identity)
    api_limits = Limits(keep_alive_s=settings.keep_alive_s)
    admin_limits = Limits(keep_alive_s=min(settings.keep_alive_s, Limits.keep_alive_s))

    async with (
        contextlib.aclosing(GrammarChecker(model.folder)) as checker,
        _trace_exporter(settings) as export_trace,
    ):
        observer = Observer(metrics.registry, settings.targets, export_trace)
        dispatcher = Dispatcher(supervisor, worker_check, clock, observer.on_actions)
        discovery = Discovery(settings.workers, settings.cluster_tokens, dispatcher)
        admin = AdminApi(dispatcher, admission, settings, orders, metrics, observer)
        public = PublicApi(model, dispatcher, admission, checker, settings, observer)
        settings.on_app(public.app)
        sys.setswitchinterval(0.001)  # a thread with a large request must not hold up streams
        gc.freeze()  # keeps full collections, which pause every stream, short
        async with (
            serving(admin.app, settings.admin, admin_limits),
            serving(public.app, settings.api, api_limits),
            asyncio.TaskGroup() as tasks,
        ):
            background = [tasks.create_task(dispatcher.run()), tasks.create_task(discovery.run())]
            await _until(lambda: orders.drain.is_set() or admission.state is State.READY)
            if not orders.drain.is_set():
                settings.on_ready()
            await orders.drain.wait()
            await _drain(admission, dispatcher, orders, settings.drain_timeout_s)
            for task in background:
                task.cancel()


async def _drain(
    admission: Admission, dispatcher: Dispatcher, orders: Orders, timeout_s: float
) -> None:
    """Takes no more requests and waits for the open ones. Those that outlast the wait fail."""
    admission.drain()
    log.info("draining %d requests", admission.open_requests)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await _until(lambda: orders.stop.is_set() or not admission.open_requests)
    if admission.open_requests:
        cause = "ordered to stop" if orders.stop.is_set() else "--drain-timeout passed"
        log.warning("%s with %d requests open", cause, admission.open_requests)
        dispatcher.fail_all("router_stopped", "the router stopped before this request ended")


@contextlib.asynccontextmanager
async def _trace_exporter(
    settings: RouterSettings,
) -> AsyncIterator[Callable[[ObservedRequest], None] | None]:
    """Yields None if tracing is off."""
    if not settings.otlp_endpoint:
        yield None
        return
    from kvbaton_router.telemetry.tracing import Tracing  # slow to import

    tracing = Tracing(settings.otlp_endpoint, settings.served_model_name)
    try:
        yield tracing.export
    finally:
        await asyncio.to_thread(tracing.close)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_CHECK_PERIOD_S)
