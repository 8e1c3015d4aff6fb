"""A worker's life: load, serve, drain, stop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from kvbaton import __version__
from kvbaton.core.budget import Policy
from kvbaton.core.config import EngineConfig
from kvbaton.core.engine import Engine
from kvbaton.errors import SetupError, WorkerError
from kvbaton.executor.loading import Model
from kvbaton.net.http import serving
from kvbaton.protocol.cache_groups import all_are_full
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.messages import Hello
from kvbaton.replica.orders import Orders
from kvbaton.replica.place import node_of
from kvbaton.worker.admin import Admin
from kvbaton.worker.control import accepting_routers
from kvbaton.worker.driver import Driver
from kvbaton.worker.ranks.group import Group, load_group
from kvbaton.worker.ranks.leader import Followers
from kvbaton.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Makes the scheduling policy from a step's token budget and the target for inter-token latency.
PolicyFactory = Callable[[int, float], Policy]

_WATCH_PERIOD_S = 0.5
_FOLLOWER_REPORT_S = 0.2  # how long a failed leader waits to hear that a follower failed first


async def run_worker(settings: WorkerSettings, role: Role, policy: PolicyFactory) -> None:
    """Loads the model and serves routers, and returns once the worker has drained.

    The event loop that awaits it becomes the only thread that may touch the engine. If that is the
    main thread, SIGTERM and SIGINT begin a drain.

    Raises SetupError if it cannot start, and WorkerError if it cannot go on. Threads may remain in
    any case, so end the process with `os._exit`.
    """
    await _Worker(settings, role, policy).run()


class _Worker:
    """Puts the parts of a worker together in its leading rank, and runs them on the event loop.

    The admin port answers from the start. The control port accepts routers once every rank has
    loaded.
    """

    def __init__(self, settings: WorkerSettings, role: Role, make_policy: PolicyFactory) -> None:
        self._settings = settings
        self._role = role
        self._make_policy = make_policy
        self._driver: Driver | None = None  # until the model has loaded
        self._orders = Orders(settings.cluster_tokens, settings.pod_uid, self._on_leaving)
        self._admin = Admin(self._orders, settings)
        self._followers = Followers(
            settings.launcher,
            settings.ranks - 1,
            on_draining=self._orders.begin_drain,
            on_unready=self._on_unready,
        )

    async def run(self) -> None:
        settings = self._settings
        followers = self._followers
        async with serving(self._admin.app, settings.admin), followers.running():
            loading = asyncio.ensure_future(
                load_group(settings, self._role, followers, self._on_unready)
            )
            drain_ordered: asyncio.Future[Any] = asyncio.ensure_future(self._orders.drain.wait())
            events = [loading, drain_ordered, followers.lost]
            await asyncio.wait(events, return_when="FIRST_COMPLETED")
            if self._orders.drain.is_set():  # it has no sequences yet
                return
            group = await self._result_of(loading)
            await self._serve(group, drain_ordered)

    async def _serve(self, group: Group, drain_ordered: "asyncio.Future[Any]") -> None:
        settings = self._settings
        policy = self._make_policy(group.model.memory_plan.max_batch_tokens, settings.token_gap_s)
        engine = Engine(_engine_config(group, settings), policy)
        driver = Driver(engine, group, self._admin.on_read_time, require_rdma=settings.require_rdma)
        self._driver = driver
        self._admin.attach(driver)
        drain_ordered.add_done_callback(lambda _: driver.drain())
        gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
        hello = _hello(settings, self._role, engine.config, group)
        async with accepting_routers(
            settings.control, settings.cluster_tokens, hello, driver.serve_router
        ):
            log.info("%s is ready: %s", hello.id, _describe(group.model, settings.ranks))
            await self._run_until_drained(driver)
            log.info("%s has drained", hello.id)

    async def _run_until_drained(self, driver: Driver) -> None:
        running = asyncio.ensure_future(driver.run())
        endings = [running, self._followers.lost]
        draining_s = 0.0
        while True:
            ended, _ = await asyncio.wait(
                endings, timeout=_WATCH_PERIOD_S, return_when="FIRST_COMPLETED"
            )
            if ended:
                break
            if driver.engine.state is State.DRAINING:  # a router can order that too
                self._orders.begin_drain()
                draining_s += _WATCH_PERIOD_S
            self._check_deadlines(driver, draining_s)
        await self._result_of(running)

    def _check_deadlines(self, driver: Driver, draining_s: float) -> None:
        """Raises WorkerError if the worker must end although it has not drained."""
        ordered = self._orders.stop.is_set()
        if ordered or draining_s > self._settings.drain_timeout_s:
            cause = "ordered to stop" if ordered else "--drain-timeout passed"
            raise WorkerError(f"{cause} with {len(driver.engine.sequences)} sequences left")
        # Probes and routers see a stall first. Exiting covers deployments that have no probes.
        fatal_stall_s = 2 * self._settings.stall_timeout_s
        if driver.steps.stalled_s() > fatal_stall_s:
            raise WorkerError(f"a step made no progress for {fatal_stall_s:g} s")

    async def _result_of(self, work: "asyncio.Future[Result]") -> Result:
        """Returns the result of `work`, or raises the error that best explains a failure.

        Call it once `work` is done or a follower is lost. When a follower fails, the leader's
        collectives fail too, so the follower's report is the better cause. The exception is a
        SetupError of the leader, which names its own cause.
        """
        lost = self._followers.lost
        if self._followers.all and work.done() and work.exception():
            await asyncio.wait([lost], timeout=_FOLLOWER_REPORT_S)
        has_own_cause = work.done() and isinstance(work.exception(), SetupError)
        if lost.done() and not has_own_cause:
            lost.result()  # it raises
        return work.result()

    def _on_leaving(self, leaving: bool) -> None:
        if self._driver:  # otherwise the controller repeats the order
            self._driver.set_leaving(leaving)

    def _on_unready(self, reason: str) -> None:
        """A rank's trial read for --require-rdma has failed. The loading thread calls it too."""
        if not self._settings.wait_for_rdma:
            raise SetupError(reason)
        if self._admin.why_unready != reason:
            self._admin.why_unready = reason
            log.error("not ready, and will keep trying: %s", reason)


def _engine_config(group: Group, settings: WorkerSettings) -> EngineConfig:
    model = group.model
    return EngineConfig(
        fingerprint=model.fingerprint,
        blocks=model.memory_plan.blocks,
        block_bytes=model.memory_plan.block_bytes,
        max_len=model.memory_plan.max_len,
        vocab_size=model.config.architecture.vocab_size,
        costs=model.memory_plan.costs,
        cache_groups=model.memory_plan.cache_groups,
        state_bytes=model.memory_plan.state_bytes,
        max_running=model.memory_plan.max_running,
        max_adapters=model.memory_plan.max_adapters,
        adapter_values=model.memory_plan.adapter_values,
        worker_id=group.endpoint.name,
        has_tiers=settings.tiers.has_tiers,
        features=_features(model, settings),
        overlap=settings.overlap,
        speculative_tokens=settings.speculative_tokens,
        lease_timeout_s=settings.lease_timeout_s,
        transfer_timeout_s=settings.transfer_timeout_s,
    )


def _features(model: Model, settings: WorkerSettings) -> tuple[str, ...]:
    """A worker whose bits can vary with the batch would raise false alarms in audits."""
    uses_cublas = model.backend.is_async and settings.options.numerics == "fast"
    if uses_cublas or model.backend.name == "reference":
        return tuple(feature for feature in FEATURES if feature != Feature.AUDITS)
    return FEATURES


def _hello(settings: WorkerSettings, role: Role, config: EngineConfig, group: Group) -> Hello:
    identity = group.model.identity
    borrows_cores = settings.core_board is not None and not group.model.backend.is_async
    has_experts = group.model.config.architecture.experts is not None
    return Hello(
        id=group.endpoint.name,
        role=role,
        version=__version__,
        rank_pids=[os.getpid(), *(follower.pid for follower in group.followers.all)],
        admin_port=settings.admin.getsockname()[1],
        fingerprint=config.fingerprint,
        endpoint=group.endpoint,
        max_len=config.max_len,
        max_sequences=config.max_sequences,
        stall_timeout_s=settings.stall_timeout_s,
        features=config.features,
        max_running=config.max_running,
        model=replace(identity, names=(*identity.names, *settings.served_model_names)),
        stated_groups=UNSET if all_are_full(config.cache_groups) else config.cache_groups,
        wants_whole_batch=True if borrows_cores and has_experts else UNSET,
        adapter_values=config.adapter_values or UNSET,
        max_adapters=config.max_adapters or UNSET,
        tier_blocks=group.leader_tiers.num_blocks if group.leader_tiers else UNSET,
        pod=settings.pod_name,
        node=node_of(settings.pod_name, settings.node_name),
    )


def _describe(model: Model, num_ranks: int) -> str:
    plan = model.memory_plan
    ranks = f"{num_ranks} ranks, each with " if num_ranks > 1 else ""
    states = ""
    if plan.state_blocks:
        states = f" or {plan.blocks // plan.state_blocks:,} recurrent states"
    return (
        f"{ranks}{model.backend.description}, {plan.weights} weights, "
        f"{plan.pool_tokens:,} tokens of {plan.kv_dtype} KV{states}, "
        f"fingerprint {model.fingerprint.short}"
    )
