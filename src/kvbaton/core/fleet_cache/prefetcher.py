"""Decides when a waiting sequence fetches its prefix, and from where."""

from collections import Counter, deque
from dataclasses import dataclass, field

from kvbaton.core.actions import Outbox
from kvbaton.core.blocks import BlockPool
from kvbaton.core.config import EngineConfig
from kvbaton.core.counters import Counters
from kvbaton.core.fleet_cache.fetch import Fetch, blocks_for_hit, query_for
from kvbaton.core.fleet_cache.peer_fetches import PeerFetches
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import StepTimeModel
from kvbaton.core.tier_actions import Loaded
from kvbaton.core.trust import Trust
from kvbaton.protocol.cache_groups import CacheGroups, all_are_full, groups_of_sequence
from kvbaton.protocol.fetch_messages import OfferEnded, PrefixOffer
from kvbaton.protocol.prefix_query import PrefixQuery, Tier
from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS
from kvbaton.protocol.record import BLOCK_TOKENS

_MAX_PEER_FETCHES = 6  # for one prefix, whose parts may be on several peers or exceed one fetch
_MAX_OFFERS = 16


@dataclass(eq=False, slots=True)
class _Wanted:
    """A prefix that is still to be looked for: first on peers, and then in the tiers."""

    hashes: list[bytes]
    groups: CacheGroups
    router_id: int
    num_peer_fetches_left: int
    tries_tiers: bool = False
    seq: Sequence | None = None  # that waits for it
    donor: str = ""  # the draining worker that has offered it instead
    fetch: Fetch | None = None  # in flight
    is_from_tiers: bool = False  # that fetch
    followers: list["_Wanted"] = field(default_factory=list)  # that wait for that fetch
    num_blocks: int = 0  # that it has been given so far
    fetched: Counter[Tier] = field(default_factory=Counter)  # in tokens
    num_hits: int = 0  # in blocks, after its latest fetch
    has_looked_again: bool = False

    @property
    def max_blocks(self) -> int:
        return blocks_for_hit(PrefixQuery(self.hashes, self.groups), len(self.hashes))

    def look_again(self) -> None:
        """What it had fetched was evicted before its turn. It gets one more try."""
        if not self.has_looked_again:
            self.has_looked_again = True
            self.num_peer_fetches_left = _MAX_PEER_FETCHES if Tier.PEER in self.fetched else 0
            self.tries_tiers = bool(self.fetched.keys() - {Tier.PEER})
            self.fetched.clear()


class Prefetcher:
    """Brings prefixes into the prefix cache from peers and tiers, before their sequences start.

    A fetch begins when its sequence arrives, if the pool has ample room, and otherwise at the
    sequence's turn. It takes only available blocks, and ends by a deadline. Meanwhile the sequence
    is passed over, and holds up no other. This is the only writer of `Sequence.awaits_prefix`.
    """

    def __init__(
        self,
        config: EngineConfig,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        step_time: StepTimeModel,
        trust: Trust,
        outbox: Outbox,
        counters: Counters,
    ) -> None:
        self.fetched_tokens = dict.fromkeys(Tier, 0)
        self.peers = PeerFetches(pool, outbox, counters, config.transfer_timeout_s, self.on_loaded)
        self.wanted: dict[Sequence, _Wanted] = {}  # until the sequence is admitted or ends
        self.in_flight: dict[int, _Wanted] = {}  # by the id of its fetch
        self.offers: deque[deque[_Wanted]] = deque()  # their prefixes are fetched one at a time
        self._early: dict[_Wanted, None] = {}  # those that may start before their turn, in order
        self._num_blocks_ahead = 0  # that sequences in `wanted` have been given
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._step_time = step_time
        self._trust = trust
        self._outbox = outbox
        self._groups = config.cache_groups
        self._has_tiers = config.has_tiers
        self._now = 0.0

    # Sequences

    def add(self, seq: Sequence, *, from_peers: bool, may_start_early: bool = True) -> None:
        """Call for a sequence that waits with no blocks, or is about to."""
        if not (from_peers or self._has_tiers):
            return
        wanted = _Wanted(
            seq.reusable_hashes(),
            seq.block_table.groups,
            seq.router_id,
            num_peer_fetches_left=_MAX_PEER_FETCHES if from_peers else 0,
            tries_tiers=self._has_tiers,
            seq=seq,
        )
        self.wanted[seq] = wanted
        if may_start_early:
            self._early[wanted] = None

    def on_turn(self, seq: Sequence) -> bool:
        """Begins a fetch that is still due. False means that the sequence must wait for room.

        That is so while others are fetching, if its blocks would evict theirs.
        """
        wanted = self.wanted.get(seq)
        if wanted is None:
            return True
        if self._prefix_cache.match(wanted.hashes, wanted.groups) < wanted.num_hits:
            wanted.look_again()
        if self.in_flight and self._next_query(wanted) and not self._has_room_for(wanted):
            return False
        self._early.pop(wanted, None)
        self._start(wanted)
        return True

    def _has_room_for(self, wanted: _Wanted) -> bool:
        """Counts a prefix that several sequences wait for only once."""
        fetching = list(self.in_flight.values())
        waiting = [wanted, *fetching, *(each for other in fetching for each in other.followers)]
        num_needed = sum({each.hashes[-1]: each.max_blocks for each in waiting}.values())
        num_held = sum(len(each.fetch.load.blocks) for each in fetching if each.fetch)
        return num_needed <= self._pool.num_available + num_held

    def remove(self, seq: Sequence) -> tuple[tuple[str, int], ...]:
        """Returns the tokens that each tier gave it. A fetch in flight goes on to its end."""
        wanted = self.wanted.pop(seq, None)
        if wanted is None:
            return ()
        self._early.pop(wanted, None)
        self._num_blocks_ahead -= wanted.num_blocks
        wanted.seq = None
        wanted.num_peer_fetches_left = 0
        wanted.tries_tiers = False
        return tuple((tier.value, count) for tier, count in wanted.fetched.items())

    # Offers of draining workers

    def on_offer(self, router_id: int, offer: PrefixOffer) -> None:
        if not offer.prefixes or len(self.offers) >= _MAX_OFFERS:
            self._outbox.send(router_id, OfferEnded(offer.donor))
            return
        prefixes: deque[_Wanted] = deque()
        for hashes in offer.prefixes:
            length = len(hashes) * BLOCK_TOKENS
            groups = groups_of_sequence(self._groups, length, frees_blocks=False)
            prefixes.append(
                _Wanted(hashes, groups, router_id, _MAX_PEER_FETCHES, donor=offer.donor)
            )
        self.offers.append(prefixes)

    def _take_offers(self) -> None:
        while self.offers:
            prefixes = self.offers[0]
            wanted = prefixes[0]
            if wanted.fetch or self._start(wanted):
                return
            prefixes.popleft()
            if not prefixes:
                self.offers.popleft()
                self._outbox.send(wanted.router_id, OfferEnded(wanted.donor))

    # Events

    def on_router_lost(self, router_id: int) -> None:
        """Its sequences must have been removed."""
        self.offers = deque(each for each in self.offers if each[0].router_id != router_id)
        self.peers.on_router_lost(router_id)

    def discard_fetches(self) -> None:
        """Nothing that is on its way will be cached."""
        for wanted in self.in_flight.values():
            assert wanted.fetch
            wanted.fetch.is_discarded = True

    def on_loaded(self, fetch_id: int, loaded: Loaded) -> None:
        wanted = self.in_flight.pop(fetch_id)
        fetch, wanted.fetch = wanted.fetch, None
        assert fetch
        if loaded.tiers and self._trust.accepts(loaded.origins) and not fetch.is_discarded:
            self._cache(wanted, fetch, loaded)
        else:
            wanted.num_peer_fetches_left = 0
            self._set_num_blocks(wanted, wanted.num_blocks - len(fetch.load.blocks))
            if wanted.is_from_tiers and all_are_full(wanted.groups):
                for follower in wanted.followers:  # each lacks the same first block
                    follower.tries_tiers = False
        fetch.release(self._pool)
        # The room that has just been released is theirs, so they need not wait for it again.
        waiters, wanted.followers = [wanted, *wanted.followers], []
        for waiter in waiters:
            if waiter.seq:
                waiter.seq.awaits_prefix = False
                self._start(waiter)

    def _cache(self, wanted: _Wanted, fetch: Fetch, loaded: Loaded) -> None:
        query = fetch.load.query
        entries = fetch.load.entries(loaded.end)[: len(loaded.tiers)]
        num_hits_before = self._prefix_cache.match(query.hashes, query.groups)
        is_saved = Tier.PEER not in loaded.tiers
        fetch.cache(self._prefix_cache, loaded.end, entries, loaded.origins, is_saved=is_saved)
        num_hits = self._prefix_cache.match(query.hashes, query.groups)
        wanted.num_hits = num_hits
        num_tokens = (num_hits - num_hits_before) * BLOCK_TOKENS
        num_entries = len(entries)
        for tier, count in Counter(loaded.tiers).items():
            share = num_tokens * count // num_entries
            num_tokens -= share
            num_entries -= count
            wanted.fetched[tier] += share
            self.fetched_tokens[tier] += share

    # Starting fetches

    def advance(self, now: float) -> None:
        """Call at the start of each poll."""
        self._now = now
        self.peers.advance(now)

    def start_early(self) -> None:
        """Fetches for sequences whose turn has not come, into at most half of the room."""
        while self._early:
            wanted = next(iter(self._early))
            if self._num_blocks_ahead + wanted.max_blocks > self._pool.num_available // 2:
                break
            del self._early[wanted]
            self._start(wanted)
        self._take_offers()

    def _start(self, wanted: _Wanted) -> bool:
        """Begins its next fetch, if it has one and there is room. Returns whether it now waits."""
        query = self._next_query(wanted)
        if query is None:
            return False
        if leader := self._fetch_to_wait_for(wanted, query):
            if wanted.seq:  # an offer is tried again at each poll
                leader.followers.append(wanted)
        elif not self._begin_fetch(wanted, query):
            return False
        if wanted.seq:
            wanted.seq.awaits_prefix = True
        return True

    def _next_query(self, wanted: _Wanted) -> PrefixQuery | None:
        cache, hashes, groups = self._prefix_cache, wanted.hashes, wanted.groups
        if wanted.num_peer_fetches_left:
            query = query_for(cache, hashes, groups, self._max_peer_blocks())
            if (
                query
                and len(query.hashes) // PREFIX_KEY_BLOCKS > query.num_hits // PREFIX_KEY_BLOCKS
            ):
                return query
            wanted.num_peer_fetches_left = 0  # no router knows of so small a gain
        return query_for(cache, hashes, groups, self._pool.size) if wanted.tries_tiers else None

    def _max_peer_blocks(self) -> int:
        """Reads that hang keep their blocks, so together they have at most half of the others."""
        return (self._pool.size - len(self._pool.quarantined)) // 2

    def _fetch_to_wait_for(self, wanted: _Wanted, query: PrefixQuery) -> _Wanted | None:
        if wanted.num_peer_fetches_left and self.peers.open:
            num_blocks = self.peers.num_blocks + blocks_for_hit(query, len(query.hashes))
            if num_blocks > self._max_peer_blocks():
                return self.in_flight[next(iter(self.peers.open))]
        return self._fetching_start_of(query)

    def _fetching_start_of(self, query: PrefixQuery) -> _Wanted | None:
        """Returns one whose fetch in flight may bring the first block that this query lacks."""
        index = query.num_hits
        for other in self.in_flight.values():
            assert other.fetch
            asked = other.fetch.load.query
            if asked.hashes[index : index + 1] == [query.hashes[index]] and asked.num_hits <= index:
                return other
        return None

    def _begin_fetch(self, wanted: _Wanted, query: PrefixQuery) -> bool:
        fetch = Fetch.allocate(
            self._pool,
            self._prefix_cache,
            query,
            fetch_id=self._outbox.new_id(),
            token_s=self._step_time.token_s(query.num_hits * BLOCK_TOKENS),
        )
        if fetch is None:
            return False
        wanted.fetch = fetch
        self.in_flight[fetch.load.id] = wanted
        self._set_num_blocks(wanted, wanted.num_blocks + len(fetch.load.blocks))
        wanted.is_from_tiers = not wanted.num_peer_fetches_left
        if wanted.num_peer_fetches_left:
            wanted.num_peer_fetches_left -= 1
            self.peers.start(fetch, wanted.router_id, wanted.donor, self._now)
        else:
            wanted.tries_tiers = False
            self._outbox.actions.loads.append(fetch.load)
        return True

    def _set_num_blocks(self, wanted: _Wanted, num_blocks: int) -> None:
        if wanted.seq:
            self._num_blocks_ahead += num_blocks - wanted.num_blocks
            wanted.num_blocks = num_blocks
