"""What every rank has, whether it leads or follows: a part of the model, and a NIXL agent."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from kvbaton.executor.loading import Model
from kvbaton.executor.runner import Broadcast
from kvbaton.kernels.interface import AsyncBackend
from kvbaton.transport.agent import Agent
from kvbaton.transport.reader import Reader
from kvbaton.worker.ranks.loading import load_for
from kvbaton.worker.ranks.messages import RankTask
from kvbaton.worker.rdma import wait_for_rdma


class Rank(NamedTuple):
    model: Model
    agent: Agent

    def start_reader(
        self, on_end: Callable[[int, bool], object], on_crash: Callable[[BaseException], None]
    ) -> Reader:
        kernels = self.model.backend
        activate = kernels.activate if isinstance(kernels, AsyncBackend) else lambda: None
        return Reader(self.agent, on_end, on_crash, activate)


def load_rank(
    task: RankTask,
    on_unready: Callable[[str], None],
    on_progress: Callable[[float], None] = lambda _: None,
    store: socket.socket | None = None,
    broadcast: Broadcast = lambda _: None,
) -> "asyncio.Future[Rank]":
    """Unlike an executor's, its thread does not hold up a stop that comes during a long load."""
    future: Future[Rank] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            model = load_for(task, store, on_progress, broadcast)
            future.set_result(Rank(model, _start_agent(task, model, on_unready)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(future)


def _start_agent(task: RankTask, model: Model, on_unready: Callable[[str], None]) -> Agent:
    cache, sizes, rank = model.cache, model.memory_plan, task.shard.rank
    name = f"{task.name}.{rank}" if rank else task.name
    pool = (cache.data_ptr(), sizes.blocks, cache.nbytes // sizes.blocks)

    def start() -> Agent:
        return Agent(name, *pool, heads=model.kv_heads, gpu=cache.device.index, reach=task.reach)

    if task.rdma_timeout_s is None:
        return start()
    return wait_for_rdma(start, task.rdma_timeout_s, on_unready)
