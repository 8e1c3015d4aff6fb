"""The routers that are connected to a worker, and what each has been told of the worker's state."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvbaton.core.actions import Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.plan import Chunk
from kvbaton.core.sequence import Sequence
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import Feature

_Chunks = list[tuple[int, int, int]]


@dataclass(slots=True)
class Router:
    features: frozenset[str]
    congested: bool = False  # it has yet to read much of what it was sent
    last_status: m.Status | None = None
    last_chunks: _Chunks = field(default_factory=list)


class Routers:
    """Sends each router what has changed since its last report, and a new router everything."""

    def __init__(self, pool: BlockPool, outbox: Outbox) -> None:
        self.connected: dict[int, Router] = {}
        self._pool = pool
        self._outbox = outbox

    def report_state(self, status: m.Status) -> None:
        cache_events, self._pool.news = self._pool.news, {}
        for router_id, router in self.connected.items():
            is_new = router.last_status is None
            if router.last_status != status:
                router.last_status = status
                self._outbox.send(router_id, status)
            if is_new and self._pool.marks:
                self._outbox.send(router_id, m.Cached(list(self._pool.marks.values())))
            elif cache_events and not is_new:
                added = [mark for mark, present in cache_events.items() if present]
                self._outbox.send(router_id, m.Cached(added, list(cache_events.keys() - added)))

    def report_steps(
        self, steps: Iterable[list[tuple[Sequence, Chunk]]], compiling: Iterable[Sequence]
    ) -> None:
        """Streams are left out, so a worker that only decodes sends nothing.

        A suspect's grammar counts as its first position while it is being compiled.
        """
        by_router: dict[int, _Chunks] = {}
        for seq in compiling:
            if seq.alone:
                by_router.setdefault(seq.router, []).append((seq.epoch, 0, 1))
        for step in steps:
            for seq, chunk in step:
                if not seq.has_output or chunk.num_known_tokens > 1:
                    report = (seq.epoch, chunk.start, chunk.start + chunk.length)
                    by_router.setdefault(seq.router, []).append(report)
        for router_id, router in self.connected.items():
            chunks = by_router.get(router_id, [])
            if chunks != router.last_chunks and Feature.STEP_REPORTS in router.features:
                router.last_chunks = chunks
                self._outbox.send(router_id, m.Computing(chunks))
