"""A worker's life: load, serve, drain, stop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from kvbaton import __version__
from kvbaton.core.budget import Policy
from kvbaton.core.engine import Engine, EngineConfig
from kvbaton.errors import SetupError, WorkerError
from kvbaton.executor.loading import Model
from kvbaton.net.http import serving
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.messages import Hello
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton.replica.orders import Orders
from kvbaton.worker.admin import Admin
from kvbaton.worker.control import accepting_routers
from kvbaton.worker.driver import Driver
from kvbaton.worker.ranks.group import Group, load_group
from kvbaton.worker.ranks.leader import Followers
from kvbaton.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_CAUSE_S = 0.2


async def run_worker(
    settings: WorkerSettings, role: Role, policy: Callable[[int, float], Policy]
) -> None:
    """`policy` is given the token budget of a step, and the target for the gap between tokens.

    Returns once drained. Threads may remain, so end the process with `os._exit`.
    """
    orders = Orders(settings.cluster_tokens, settings.pod_uid)
    admin = Admin(orders, settings)

    def on_unready(reason: str) -> None:
        if not settings.wait_for_rdma:
            raise SetupError(reason)
        if admin.why_unready != reason:
            admin.why_unready = reason
            log.error("not ready, and will keep trying: %s", reason)

    followers = Followers(settings.launcher, settings.ranks - 1)
    followers.on_signal = orders.begin_drain
    async with serving(admin.app, settings.admin), followers.running():
        loading = asyncio.ensure_future(load_group(settings, role, followers, on_unready))
        stopping: asyncio.Future[Any] = asyncio.ensure_future(orders.drain.wait())
        await asyncio.wait([loading, stopping, followers.lost], return_when="FIRST_COMPLETED")
        if orders.drain.is_set():
            return
        group = await _result_of(loading, followers)
        rules = policy(group.model.memory_plan.max_batch_tokens, settings.token_gap_s)
        engine = Engine(_engine_config(group.model, settings), rules)
        admin.attach(driver := Driver(engine, group, require_rdma=settings.require_rdma))
        orders.on_leaving = driver.set_leaving
        stopping.add_done_callback(lambda _: driver.drain())
        gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
        hello = _hello(settings, role, engine.config, group)
        async with accepting_routers(
            settings.control, settings.cluster_tokens, hello, driver.serve_router
        ):
            log.info("%s is ready: %s", hello.id, _describe(group.model, settings.ranks))
            await _watch(driver, settings, orders)
            log.info("%s has drained", hello.id)


async def _result_of(work: "asyncio.Future[Result]", followers: Followers) -> Result:
    """When a rank fails, the others' collectives do too. Its own report is the better cause."""
    if followers.all and work.done() and work.exception():
        await asyncio.wait([followers.lost], timeout=_CAUSE_S)
    own_fault = work.done() and isinstance(work.exception(), SetupError)
    if followers.lost.done() and not own_fault:
        followers.lost.result()
    return work.result()


async def _watch(driver: Driver, settings: WorkerSettings, orders: Orders) -> None:
    running, followers = asyncio.ensure_future(driver.run()), driver.group.followers
    draining_s, period_s = 0.0, 0.5
    endings = [running, followers.lost]
    while not (await asyncio.wait(endings, timeout=period_s, return_when="FIRST_COMPLETED"))[0]:
        if driver.engine.state is State.DRAINING:  # which a router can bring about too
            orders.begin_drain()
            draining_s += period_s
        if orders.stop.is_set() or draining_s > settings.drain_timeout_s:
            cause = "ordered to stop" if orders.stop.is_set() else "--drain-timeout passed"
            raise WorkerError(f"{cause} with {len(driver.engine.sequences)} sequences left")
        # Probes and routers see a stall first; ending covers deployments that have no probes.
        if driver.steps.stalled_s() > 2 * settings.stall_timeout_s:
            raise WorkerError(f"a step made no progress for {2 * settings.stall_timeout_s:g} s")
    await _result_of(running, followers)


def _engine_config(model: Model, settings: WorkerSettings) -> EngineConfig:
    return EngineConfig(
        fingerprint=model.fingerprint,
        blocks=model.memory_plan.blocks,
        block_bytes=model.memory_plan.block_bytes,
        max_len=model.memory_plan.max_len,
        vocab_size=model.config.architecture.vocab_size,
        costs=model.memory_plan.costs,
        max_running=model.memory_plan.max_running,
        overlap=settings.overlap,
        speculative_tokens=settings.speculative_tokens,
        lease_timeout_s=settings.lease_timeout_s,
        transfer_timeout_s=settings.transfer_timeout_s,
    )


def _hello(settings: WorkerSettings, role: Role, config: EngineConfig, group: Group) -> Hello:
    identity = group.model.identity
    return Hello(
        id=group.endpoint.name,
        role=role,
        version=__version__,
        rank_pids=[os.getpid(), *(each.pid for each in group.followers.all)],
        admin_port=settings.admin.getsockname()[1],
        fingerprint=config.fingerprint,
        endpoint=group.endpoint,
        max_len=config.max_len,
        max_sequences=config.max_sequences,
        stall_timeout_s=settings.stall_timeout_s,
        features=config.features,
        max_running=config.max_running,
        model=replace(identity, names=(*identity.names, *settings.served_model_names)),
    )


def _describe(model: Model, ranks: int) -> str:
    sizes, each = model.memory_plan, f"{ranks} ranks, each with " if ranks > 1 else ""
    return (
        f"{each}{model.backend.description}, {sizes.weights} weights, "
        f"{sizes.blocks * BLOCK_TOKENS:,} tokens of {sizes.kv_dtype} KV, "
        f"fingerprint {model.fingerprint.short}"
    )
