"""What every rank has, whether it leads or follows: a shard of the model, and a NIXL agent."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from kvbaton.core.actions import LoadAdapter
from kvbaton.executor.loading import Model
from kvbaton.executor.pool_copies import PoolCopier
from kvbaton.executor.runner import Broadcast
from kvbaton.models.shard import WHOLE, Shard
from kvbaton.offload.entries import Part, Parts
from kvbaton.offload.tiers import RankTiers, check_folder, check_sizes
from kvbaton.transport.agent import Agent
from kvbaton.transport.reader import Reader
from kvbaton.transport.state_reads import StateReads
from kvbaton.worker.ranks.loading import load_for
from kvbaton.worker.ranks.messages import RankTask
from kvbaton.worker.rdma import wait_for_rdma


class Rank(NamedTuple):
    """One rank's loaded shard of the model, and the NIXL agent over that shard's KV pool.

    The thread "load" makes both and then leaves them. After that only the threads of a `StepLoop`
    run the model, and only the thread of the `Reader` calls the agent. The tiers, if there are any,
    are for the event loop.
    """

    model: Model
    agent: Agent
    shard: Shard = WHOLE
    tiers: RankTiers | None = None

    def start_reader(
        self, on_end: Callable[[int, bool], object], on_crash: Callable[[BaseException], None]
    ) -> Reader:
        """Hands the agent to a new `Reader`, whose thread calls both callbacks. Call it once."""
        state_reads = None
        if layout := self.model.config.graph.state_layout:
            num_kv_heads = len(self.agent.heads)
            state_reads = StateReads(
                layout=layout,
                rank=self.shard.rank,
                num_ranks=self.shard.ranks,
                kv_head_bytes=self.agent.block_bytes // num_kv_heads,
                num_kv_heads=num_kv_heads,
            )
        activate = self.model.backend.activate
        return Reader(self.agent, on_end, on_crash, activate, self.shard.rank, state_reads)

    def install_adapter(
        self, load: LoadAdapter, content: bytearray, on_end: Callable[[str | None], None]
    ) -> None:
        """Does so on a new thread. `on_end` gets the fault or None, on the event loop."""
        loop = asyncio.get_running_loop()

        def install() -> None:
            fault = None
            try:
                assert self.model.adapters
                self.model.adapters.install(load, content)
            except Exception as error:  # it has touched only its own slot
                fault = str(error) or repr(error)
            loop.call_soon_threadsafe(on_end, fault)

        threading.Thread(target=install, name="adapter", daemon=True).start()

    def start_checking_weights(self, on_crash: Callable[[BaseException], None]) -> None:
        """If the weights are shared, a thread checks them now and then, and reports a bad page."""
        if self.model.shared_weights:
            self.model.shared_weights.start_checking(on_crash)


def load_rank(
    task: RankTask,
    on_unready: Callable[[str], None],
    on_progress: Callable[[float], None] = lambda _: None,
    store_listener: socket.socket | None = None,
    broadcast: Broadcast = lambda _: None,
) -> "asyncio.Future[Rank]":
    """Loads the rank on a thread of its own, which also calls `on_unready` and `on_progress`.

    It is a daemon thread, since a thread pool's would hold up an exit during a long load. Only the
    leader of several ranks needs `store_listener` and `broadcast`.
    """
    future: Future[Rank] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            if task.tiers.folder:
                check_folder(task.tiers.folder, is_restart=task.is_restart)
            model = load_for(task, store_listener, on_progress, broadcast)
            agent = _start_agent(task, model, on_unready)
            tiers = _start_tiers(task, model) if task.tiers.has_tiers else None
            future.set_result(Rank(model, agent, task.shard, tiers))
        except Exception as error:
            future.set_exception(error)
            return
        if task.is_restart:
            model.populate_cache()

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(future)


def worker_of(agent_name: str) -> str:
    """The id of the worker that an agent belongs to. A follower's agent is named ID.RANK."""
    return agent_name.partition(".")[0]


def _start_tiers(task: RankTask, model: Model) -> RankTiers:
    shard = task.shard
    architecture = model.config.architecture
    kv = Part(
        heads=model.kv_heads,
        num_heads=architecture.num_key_value_heads,
        head_bytes=model.cache[0, 0].nbytes,
    )
    state = None
    if layout := model.config.graph.state_layout:
        state_heads = layout.heads_of(shard.rank, shard.ranks)
        state = Part(heads=state_heads, num_heads=layout.num_heads, head_bytes=layout.head_bytes)
    parts = Parts(kv, state)
    check_sizes(task.tiers, parts, shard.ranks)
    # Ranks with copies of one head write it once for each host, since the disk may be local.
    is_copy = (
        task.shares_host_with_previous_rank
        and Shard(shard.rank - 1, shard.ranks).kv_heads(architecture) == kv.heads
    )
    return RankTiers(
        task.tiers,
        PoolCopier(model.cache, parts, model.backend.activate),
        parts,
        model.fingerprint,
        num_ranks=shard.ranks,
        writes_kv=not is_copy,
    )


def _start_agent(task: RankTask, model: Model, on_unready: Callable[[str], None]) -> Agent:
    rank = task.shard.rank
    cache = model.cache
    num_blocks = model.memory_plan.blocks

    def start() -> Agent:
        return Agent(
            name=f"{task.worker_id}.{rank}" if rank else task.worker_id,
            address=cache.data_ptr(),
            num_blocks=num_blocks,
            block_bytes=cache.nbytes // num_blocks,
            heads=model.kv_heads,
            gpu=cache.device.index,
            reach=task.reach,
        )

    if task.rdma_timeout_s is None:
        return start()
    return wait_for_rdma(start, task.rdma_timeout_s, on_unready)
