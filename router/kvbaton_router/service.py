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
from kvbaton_router.supervision.supervisor import Supervisor
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.text.checker import GrammarChecker
from kvbaton_router.worker_check import WorkerCheck

log = logging.getLogger(__name__)


async def run_router(settings: RouterSettings) -> None:
    orders = Orders(settings.cluster_tokens, settings.pod_uid)
    model = ServedModel.load(settings)
    supervisor = Supervisor(settings.placement, settings.worker_timeout_s, settings.targets)
    dispatcher = Dispatcher(supervisor, WorkerCheck(model.tokenizer_digest, model.identity))
    discovery = Discovery(settings.workers, settings.cluster_tokens, dispatcher)
    admission = Admission(supervisor, settings)
    metrics = router_metrics(dispatcher, admission, orders, settings.targets)
    observer = Observer(metrics.registry, settings.targets)
    admin = AdminApi(dispatcher, admission, settings, orders, metrics, observer)
    checker = GrammarChecker(model.folder)
    dispatcher.on_actions = observer.on_actions
    public = PublicApi(model, dispatcher, admission, checker, settings, observer)
    settings.on_app(public.app)
    sys.setswitchinterval(0.001)  # a thread that prepares a large request must not hold up streams
    gc.freeze()  # keeps full collections, which pause every stream, short
    api_limits = Limits(keep_alive_s=settings.keep_alive_s)
    admin_limits = Limits(keep_alive_s=min(settings.keep_alive_s, Limits.keep_alive_s))

    async with (
        contextlib.aclosing(checker),
        _tracing(settings, observer),
        serving(admin.app, settings.admin, admin_limits),
        serving(public.app, settings.api, api_limits),
        asyncio.TaskGroup() as tasks,
    ):
        background = [tasks.create_task(dispatcher.run()), tasks.create_task(discovery.run())]
        await _until(lambda: orders.drain.is_set() or admission.state is State.READY)
        if not orders.drain.is_set():
            settings.on_ready()
        await orders.drain.wait()
        admission.drain()
        log.info("draining %d requests", admission.open_requests)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout_s):
                await _until(lambda: orders.stop.is_set() or not admission.open_requests)
        if admission.open_requests:
            cause = "ordered to stop" if orders.stop.is_set() else "--drain-timeout passed"
            log.warning("%s with %d requests open", cause, admission.open_requests)
            dispatcher.fail_all("router_stopped", "the router stopped before this request ended")
        for task in background:
            task.cancel()


@contextlib.asynccontextmanager
async def _tracing(settings: RouterSettings, observer: Observer) -> AsyncIterator[None]:
    if not settings.otlp_endpoint:
        yield
        return
    from kvbaton_router.telemetry.tracing import Tracing  # slow to import

    tracing = Tracing(settings.otlp_endpoint, settings.served_model_name)
    observer.on_end = tracing.export
    try:
        yield
    finally:
        await asyncio.to_thread(tracing.close)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.05)
