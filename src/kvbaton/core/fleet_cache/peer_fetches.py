"""The fetcher's half of a fetch from a peer. `protocol/fetch_messages.py` shows the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from kvbaton.core.actions import Outbox, Read
from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.fleet_cache.fetch import Fetch
from kvbaton.core.fleet_cache.read_time import ReadTime
from kvbaton.core.tier_actions import Loaded
from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol.origins import NO_ORIGINS, Origins, with_source
from kvbaton.protocol.prefix_query import Tier
from kvbaton.protocol.record import BLOCK_TOKENS

_GRACE_S = 2.0  # that a fetch may take beyond the time to compute its tokens


class FetchPhase(Enum):
    """They follow in this order, and a fetch can end in any."""

    AWAITING_LEASE = auto()
    READING = auto()
    AWAITING_COMMIT = auto()


@dataclass(eq=False, slots=True)
class _PeerFetch:
    fetch: Fetch
    router_id: int
    deadline: float
    phase: FetchPhase = FetchPhase.AWAITING_LEASE
    end: int = 0  # of the lease
    origins: Origins = NO_ORIGINS


class PeerFetches:
    """Follows each fetch to its end, and then calls `on_end` with what may be cached.

    It keeps the rules of a handoff. Nothing that was read counts before the commit, and the blocks
    of a read that is abandoned stay in quarantine until it ends.
    """

    def __init__(
        self,
        pool: BlockPool,
        outbox: Outbox,
        counters: Counters,
        timeout_s: float,
        on_end: Callable[[int, Loaded], None],
    ) -> None:
        self.open: dict[int, _PeerFetch] = {}  # by id
        self.reads: dict[int, Read] = {}  # in flight, abandoned or not. Each has its fetch's id
        self.read_time = ReadTime()
        self._pool = pool
        self._outbox = outbox
        self._counters = counters
        self._timeout_s = timeout_s
        self._on_end = on_end

    @property
    def num_blocks(self) -> int:
        """Counts the blocks that its open fetches may read into."""
        return sum(len(each.fetch.load.blocks) for each in self.open.values())

    def start(self, fetch: Fetch, router_id: int, donor: str, now: float) -> None:
        load = fetch.load
        num_tokens = (len(load.query.hashes) - load.query.num_hits) * BLOCK_TOKENS
        deadline = now + min(self._timeout_s, _GRACE_S + num_tokens * load.token_s)
        self.open[load.id] = _PeerFetch(fetch, router_id, deadline)
        self._outbox.send(router_id, f.PrefixWanted(load.id, load.query, donor))

    def on_message(self, router_id: int, message: f.ReadPrefix | f.FetchEnded) -> None:
        peer_fetch = self.open.get(message.fetch_id)
        if peer_fetch is None or peer_fetch.router_id != router_id:
            return
        if isinstance(message, f.ReadPrefix):
            if peer_fetch.phase is FetchPhase.AWAITING_LEASE:
                self._start_read(peer_fetch, message)
        elif message.commit and peer_fetch.phase is FetchPhase.AWAITING_COMMIT:
            num_entries = len(peer_fetch.fetch.load.query.places(peer_fetch.end))
            self._end(
                peer_fetch, Loaded(peer_fetch.end, (Tier.PEER,) * num_entries, peer_fetch.origins)
            )
        else:
            if peer_fetch.phase is not FetchPhase.AWAITING_LEASE:
                self._counters.prefix_fetch_failures += 1
            self._end(peer_fetch, Loaded())

    def on_read(self, read_id: int, ok: bool) -> None:
        read = self.reads.pop(read_id)
        self.read_time.on_end(read_id, ok=ok)
        peer_fetch = self.open.get(read_id)
        if peer_fetch is None:
            self._pool.end_quarantine(read.written_blocks)
        elif ok:
            peer_fetch.phase = FetchPhase.AWAITING_COMMIT
            self._outbox.send(peer_fetch.router_id, f.PrefixRead(read_id, ok=True))
        else:
            self._give_up(peer_fetch)

    def on_router_lost(self, router_id: int) -> None:
        for peer_fetch in list(self.open.values()):
            if peer_fetch.router_id == router_id:
                self._end(peer_fetch, Loaded())

    def advance(self, now: float) -> None:
        self.read_time.advance(now)
        for peer_fetch in list(self.open.values()):
            if now >= peer_fetch.deadline:
                self._give_up(peer_fetch)

    def _start_read(self, peer_fetch: _PeerFetch, message: f.ReadPrefix) -> None:
        load, lease, source = peer_fetch.fetch.load, message.lease, message.source
        is_in_range = load.query.num_hits < lease.end <= len(load.query.hashes)
        if not is_in_range or self._hangs(source.name):
            self._give_up(peer_fetch)
            return
        entries = load.entries(lease.end)
        local_blocks = [entry.blocks[0] for entry in entries if not entry.is_state]
        state_blocks = [block for entry in entries if entry.is_state for block in entry.blocks]
        read = Read(
            id=load.id,
            source=source,
            remote_blocks=lease.blocks[: len(local_blocks)],
            local_blocks=local_blocks,
            remote_state=lease.blocks[len(local_blocks) :],
            state_blocks=state_blocks,
        )
        agrees_on_state = bool(read.remote_state) == bool(state_blocks)
        if len(read.remote_blocks) < len(local_blocks) or not agrees_on_state:
            self._give_up(peer_fetch)
            return
        peer_fetch.phase = FetchPhase.READING
        peer_fetch.end = lease.end
        peer_fetch.origins = with_source(lease.origins, source.name)
        self.reads[read.id] = read
        self.read_time.on_start(read, (lease.end - load.query.num_hits) * BLOCK_TOKENS)
        self._outbox.actions.reads.append(read)

    def _hangs(self, source_id: str) -> bool:
        abandoned = (read for read in self.reads.values() if read.id not in self.open)
        return any(read.source.name == source_id for read in abandoned)

    def _give_up(self, peer_fetch: _PeerFetch) -> None:
        self._counters.prefix_fetch_failures += 1
        self._outbox.send(peer_fetch.router_id, f.PrefixRead(peer_fetch.fetch.load.id, ok=False))
        self._end(peer_fetch, Loaded())

    def _end(self, peer_fetch: _PeerFetch, loaded: Loaded) -> None:
        fetch_id = peer_fetch.fetch.load.id
        del self.open[fetch_id]
        if read := self.reads.get(fetch_id):
            self._pool.quarantine(read.written_blocks)
        self._on_end(fetch_id, loaded)
