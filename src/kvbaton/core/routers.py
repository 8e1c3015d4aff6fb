"""The routers that are connected to a worker, and what each has been told of the worker's state."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvbaton.core.actions import Outbox
from kvbaton.core.budget import ScheduledChunks
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import Feature


@dataclass(slots=True)
class _Router:
    features: frozenset[str]
    is_congested: bool = False  # it has yet to read much of what it was sent
    last_status: m.Status | None = None
    last_chunks: list[m.ChunkReport] = field(default_factory=list)


class Routers:
    """Sends each router what has changed since its last report, and a new router everything.

    It is the only writer of `Sequence.router_is_congested`.
    """

    def __init__(self, prefix_cache: PrefixCache, outbox: Outbox) -> None:
        self._connected: dict[int, _Router] = {}  # by id
        self._prefix_cache = prefix_cache
        self._outbox = outbox

    def __contains__(self, router_id: object) -> bool:
        return router_id in self._connected

    def with_feature(self, feature: Feature) -> list[int]:
        """Returns the ids of those that have it, the longest connected first."""
        return [number for number, each in self._connected.items() if feature in each.features]

    def add(self, router_id: int, features: frozenset[str]) -> None:
        self._connected[router_id] = _Router(features)

    def remove(self, router_id: int) -> None:
        del self._connected[router_id]

    def set_congested(self, router_id: int, congested: bool, sequences: Iterable[Sequence]) -> None:
        """`sequences` are all that the worker has."""
        router = self._connected[router_id]
        if router.is_congested != congested:
            router.is_congested = congested
            for seq in sequences:
                self.apply_congestion(seq)

    def apply_congestion(self, seq: Sequence) -> None:
        seq.router_is_congested = self._connected[seq.router_id].is_congested

    def report_state(self, status: m.Status) -> None:
        """Reports the worker's status, and then the changes to its prefix cache."""
        cache_events = self._prefix_cache.take_cache_events()
        prefix_keys = self._prefix_cache.prefix_keys
        for router_id, router in self._connected.items():
            is_new = router.last_status is None
            if router.last_status != status:
                router.last_status = status
                self._outbox.send(router_id, status)
            if is_new and prefix_keys:
                self._outbox.send(router_id, m.Cached(added=list(prefix_keys)))
            elif cache_events and not is_new:
                added = [key for key, is_cached in cache_events.items() if is_cached]
                removed = list(cache_events.keys() - added)
                self._outbox.send(router_id, m.Cached(added, removed))

    def report_preemption(self, seq: Sequence) -> None:
        if Feature.PREEMPTION_REPORTS in self._connected[seq.router_id].features:
            self._outbox.reply(seq, m.Preempted(seq.epoch))

    def report_steps(self, steps: Iterable[ScheduledChunks], compiling: Iterable[Sequence]) -> None:
        """Reports the work in flight, so that routers know what a crash interrupted.

        A router can tell the position of a decode by itself, so a worker that only decodes sends
        nothing. An isolated sequence whose grammar compiles is reported with no positions: other
        sequences' steps go on meanwhile, so a crash then repeats no crash in a step of its own.
        """
        by_router: dict[int, list[m.ChunkReport]] = {}
        for seq in compiling:
            if seq.isolated:
                by_router.setdefault(seq.router_id, []).append((seq.epoch, 0, 0))
        for step in steps:
            for seq, chunk in step:
                if not seq.has_output or chunk.num_known_tokens > 1:
                    report = (seq.epoch, chunk.start, chunk.start + chunk.length)
                    by_router.setdefault(seq.router_id, []).append(report)
        for router_id, router in self._connected.items():
            chunks = by_router.get(router_id, [])
            if chunks != router.last_chunks and Feature.STEP_REPORTS in router.features:
                router.last_chunks = chunks
                self._outbox.send(router_id, m.Computing(chunks))
