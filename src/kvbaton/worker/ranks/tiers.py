"""The host and disk tiers of all of a worker's ranks, as one."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from kvbaton.core.actions import Actions
from kvbaton.core.tier_actions import Load, Loaded
from kvbaton.offload.stats import Counts
from kvbaton.offload.tiers import RankTiers
from kvbaton.protocol.prefix_query import Tier
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton.worker.ranks import messages
from kvbaton.worker.ranks.leader import Followers
from kvbaton.worker.ranks.tier_jobs import Tasks, start_job


class TierEvents(NamedTuple):
    """The engine's methods of these names."""

    on_copied: Callable[[], None]
    on_saved: Callable[[], None]
    on_loaded: Callable[[int, Loaded], None]


class GroupTiers:
    """Has every rank carry out the engine's saves and loads, and reports each when all have.

    It lives in the leader's process. Only the event loop may call it, and its callbacks come there
    too. `on_crash` gets an error that is no trouble with a tier, such as a GPU's fault.
    """

    def __init__(
        self,
        own: RankTiers,
        followers: Followers,
        events: TierEvents,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._own = own
        self._followers = followers
        self._events = events
        self._tasks = Tasks(on_crash)
        self._job_ids = itertools.count()

    def carry_out(self, actions: Actions) -> None:
        if actions.commit_save:
            commit = messages.CommitEntries(next(self._job_ids), actions.commit_save.is_valid)
            self._tasks.start(_then(self._on_all_ranks(commit), self._events.on_saved))
        if actions.distrusted:
            self._followers.send(messages.DistrustOrigins(actions.distrusted))
            self._own.distrust(actions.distrusted)
        if actions.save:
            copy = messages.CopyEntries(next(self._job_ids), actions.save.entries)
            self._tasks.start(_then(self._on_all_ranks(copy), self._events.on_copied))
        for load in actions.loads:
            self._tasks.start(self._load(load))

    def counts(self) -> Counts:
        """Sums over the ranks. A follower's counts are as of the end of its latest job."""
        of_ranks = [self._own.stats.counts(), *(each.tier_counts for each in self._followers.all)]
        errors = sum((Counter(each.errors) for each in of_ranks), Counter())
        return Counts(sum(each.saved_bytes for each in of_ranks), errors)

    async def _load(self, load: Load) -> None:
        started_at = time.monotonic()
        loaded = Loaded()
        if end := await self._own.loader.find(load.query, load.token_s):
            compute_s = (end - load.query.num_hits) * BLOCK_TOKENS * load.token_s
            job = messages.LoadEntries(next(self._job_ids), load.entries(end), compute_s)
            loaded = _in_common(end, await self._on_all_ranks(job))
        if self._own.host.is_distrusted(loaded.origins, since=started_at):
            loaded = Loaded()
        self._events.on_loaded(load.id, loaded)

    def _on_all_ranks(self, job: messages.TierJob) -> Awaitable[list[Loaded]]:
        return asyncio.gather(*self._followers.start_tier_job(job), start_job(self._own, job))


async def _then(work: Awaitable[Any], on_end: Callable[[], None]) -> None:
    await work
    on_end()


def _in_common(end: int, by_rank: list[Loaded]) -> Loaded:
    """An entry counts if every rank has loaded it, and as the disk's if any rank needed that."""
    by_entry = zip(*(each.tiers for each in by_rank), strict=False)
    tiers = tuple(Tier.DISK if Tier.DISK in sources else Tier.HOST for sources in by_entry)
    if not tiers:
        return Loaded()
    return Loaded(end, tiers, frozenset(origin for each in by_rank for origin in each.origins))
