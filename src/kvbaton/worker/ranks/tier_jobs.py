"""One rank's share of a save or a load, whether it leads or follows."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from kvbaton.core.tier_actions import Loaded
from kvbaton.offload.tiers import RankTiers
from kvbaton.worker.ranks import messages


class Tasks:
    """Keeps tasks alive until they end, and passes what they raise to `on_crash`."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_end)

    def _on_end(self, task: "asyncio.Task[None]") -> None:
        self._running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


def start_job(tiers: RankTiers, job: messages.TierJob) -> Awaitable[Loaded]:
    """Call it in the order of the engine's actions. Only a load's result says anything."""
    match job:
        case messages.LoadEntries():
            return tiers.loader.load(job.entries, job.compute_s)
        case messages.CopyEntries():
            return _loading_nothing(tiers.saver.copy(job.entries))
        case messages.CommitEntries():
            return _loading_nothing(tiers.saver.commit(job.is_valid))


async def _loading_nothing(work: Awaitable[None]) -> Loaded:
    await work
    return Loaded()
