"""A router's life: serve, then finish the open streams and stop."""

import asyncio
import contextlib
import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from kvbaton.errors import SetupError
from kvbaton.net.http import serving
from kvbaton.net.http_limits import Limits
from kvbaton.protocol.lifecycle import State
from kvbaton.replica.metrics import ByModel
from kvbaton.replica.orders import Orders
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.admin import AdminApi
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.api.gauges import pool_metrics, router_metrics, store_metrics
from kvbaton_router.api.public import PublicApi
from kvbaton_router.api.stored.state import ResponseState
from kvbaton_router.discovery import Discovery
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.garbage import collect_when_cheap
from kvbaton_router.pool import ModelPool
from kvbaton_router.served import ServedModel
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.supervisor import Supervisor
from kvbaton_router.telemetry.activity import Activity
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.telemetry.timeline import ObservedRequest
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.text.checker import GrammarChecker
from kvbaton_router.worker_check import WorkerCheck

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

log = logging.getLogger(__name__)

# With several models, a request that ends before its own is known counts under this label.
_UNKNOWN_MODEL = ""
_CHECK_PERIOD_S = 0.05
_LAST_REPLIES_S = 1.0  # for stopped replies to end, before the links to the workers close


async def run_router(settings: RouterSettings) -> None:
    """Puts a router's parts together, and returns once it has drained.

    Only the event loop that awaits it may touch those parts. If that is the main thread, SIGTERM
    and SIGINT begin a drain.
    """
    orders = Orders(settings.cluster_tokens, settings.pod_uid)
    tenants = Tenants(settings.api_key or [], settings.tenants_file)
    store = _new_store(settings)
    models = _load_models(settings)
    adapters = AdapterLibrary(models, settings.lora_modules, settings.adapters_file)
    await adapters.update()
    api_limits = Limits(keep_alive_s=settings.keep_alive_s)
    admin_limits = Limits(keep_alive_s=min(settings.keep_alive_s, Limits.keep_alive_s))

    async with contextlib.AsyncExitStack() as stack:
        export_trace = await stack.enter_async_context(_trace_exporter(settings))
        registries = {label: CollectorRegistry() for label in _model_labels(models)}
        activity = Activity()
        observers = {
            label: Observer(registry, settings.targets, export_trace, activity)
            for label, registry in registries.items()
        }
        pools = [_new_pool(model, settings, observers[model.name], adapters) for model in models]
        for pool in pools:
            stack.push_async_callback(pool.checker.aclose)
            registries[pool.model.name].register(pool_metrics(pool))

        def add_tenants() -> None:
            for each in observers.values():
                each.add_tenants(tenants.names())

        add_tenants()
        admission = Admission(pools, settings)
        metrics = router_metrics(admission, orders, settings.targets, tenants, adapters)
        metrics.registry.register(ByModel(registries))
        observer = observers.get(_UNKNOWN_MODEL) or pools[0].observer
        admin = AdminApi(pools, admission, settings, orders, metrics, observer)
        catalog = Catalog(pools, adapters)
        public = PublicApi(catalog, tenants, admission, settings, observer, store=store)
        response_state = public.response_state
        metrics.registry.register(store_metrics(response_state))
        settings.on_app(public.app)
        sys.setswitchinterval(0.001)  # a thread with a large request must not hold up streams
        async with (
            serving(admin.app, settings.admin, admin_limits),
            serving(public.app, settings.api, api_limits),
            asyncio.TaskGroup() as tasks,
        ):
            jobs = [
                tenants.follow(add_tenants),
                adapters.follow(),
                collect_when_cheap(lambda: admission.open_requests),
            ]
            if response_state:
                jobs.append(response_state.run())
            for pool, model in zip(pools, settings.models, strict=True):
                discovery = Discovery(model.workers, settings.cluster_tokens, pool.dispatcher)
                jobs += [pool.dispatcher.run(), discovery.run()]
            background = [tasks.create_task(job) for job in jobs]
            await _until(lambda: orders.drain.is_set() or admission.state is State.READY)
            if not orders.drain.is_set():
                settings.on_ready()
            await orders.drain.wait()
            await _drain(admission, pools, response_state, orders, settings.drain_timeout_s)
            for task in background:
                task.cancel()


def _new_store(settings: RouterSettings) -> "Store | None":
    if settings.store is None:
        return None
    from kvbaton_router.store.store import Store  # slow to import

    return Store(settings.store)


def _load_models(settings: RouterSettings) -> list[ServedModel]:
    models = [ServedModel.load(each) for each in settings.models]
    names = Counter(name for model in models for name in set(model.names))
    for name, count in names.items():
        if count > 1:
            raise SetupError(f"two models are named {name!r}; give each its --served-model-name")
    return models


def _model_labels(models: list[ServedModel]) -> list[str]:
    """Returns the values of the metrics' label `model`."""
    names = [model.name for model in models]
    return [*names, _UNKNOWN_MODEL] if len(names) > 1 else names


def _new_pool(
    model: ServedModel, settings: RouterSettings, observer: Observer, adapters: AdapterLibrary
) -> ModelPool:
    supervisor = Supervisor(
        settings.placement,
        settings.worker_timeout_s,
        settings.targets,
        prefix_fetch=settings.prefix_fetch,
        audit_rate=settings.audit_rate,
    )
    clock = FleetClock()
    worker_check = WorkerCheck(model.tokenizer_digest, model.identity)
    read_adapter = adapters.copies[model.name].answer
    return ModelPool(
        model=model,
        supervisor=supervisor,
        clock=clock,
        dispatcher=Dispatcher(supervisor, worker_check, clock, observer.on_actions, read_adapter),
        checker=GrammarChecker(model.folder),
        observer=observer,
    )


async def _drain(
    admission: Admission,
    pools: list[ModelPool],
    response_state: ResponseState | None,
    orders: Orders,
    timeout_s: float,
) -> None:
    """Takes no more requests and waits for the open ones. Those that outlast the wait fail.

    Background responses are neither waited for nor failed: they go to the other routers.
    """

    def is_busy() -> bool:
        return admission.open_requests > 0 or bool(response_state and response_state.is_busy)

    admission.drain()
    log.info("draining %d requests", admission.open_requests)
    await _until(lambda: orders.stop.is_set() or not is_busy(), at_most_s=timeout_s)
    if response_state:
        await response_state.stop()
        await _until(lambda: not response_state.is_busy, at_most_s=_LAST_REPLIES_S)
    if admission.open_requests:
        cause = "ordered to stop" if orders.stop.is_set() else "--drain-timeout passed"
        log.warning("%s with %d requests open", cause, admission.open_requests)
        for pool in pools:
            pool.dispatcher.fail_all(
                "router_stopped", "the router stopped before this request ended"
            )
        await _until(lambda: not admission.open_requests, at_most_s=_LAST_REPLIES_S)
    await asyncio.sleep(_CHECK_PERIOD_S)  # so that the workers hear what has been billed


@contextlib.asynccontextmanager
async def _trace_exporter(
    settings: RouterSettings,
) -> AsyncIterator[Callable[[ObservedRequest], None] | None]:
    """Yields None if tracing is off."""
    if not settings.otlp_endpoint:
        yield None
        return
    from kvbaton_router.telemetry.tracing import Tracing  # slow to import

    tracing = Tracing(settings.otlp_endpoint, settings.models[0].served_model_name)
    try:
        yield tracing.export
    finally:
        await asyncio.to_thread(tracing.close)


async def _until(condition: Callable[[], bool], at_most_s: float | None = None) -> None:
    """Returns when the condition holds, or when the time has passed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            while not condition():
                await asyncio.sleep(_CHECK_PERIOD_S)
