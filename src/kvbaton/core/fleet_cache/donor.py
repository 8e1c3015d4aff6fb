"""What a draining worker does for the fleet's cache, once its sequences have left."""

import math

from kvbaton.core.actions import Outbox
from kvbaton.core.fleet_cache.fetch import blocks_for_hit
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.routers import Routers
from kvbaton.protocol.cache_groups import CacheGroups, all_are_full
from kvbaton.protocol.features import Feature
from kvbaton.protocol.fetch_messages import PrefixOffer
from kvbaton.protocol.prefix_query import PrefixQuery

MAX_STAY_S = 10.0
_ROUTER_ANSWER_S = 1.0
_MAX_PREFIXES = 256
_MAX_HASHES = 1 << 17  # in one offer, so that it fits a frame


class Donor:
    """Offers the most used prefixes to a peer, through one router, and says when the worker may go.

    The offer has about half of the pool, so that the peer keeps the better half of its own cache.
    """

    def __init__(
        self,
        own_id: str,
        prefix_cache: PrefixCache,
        routers: Routers,
        outbox: Outbox,
        groups: CacheGroups,
    ) -> None:
        self._own_id = own_id
        self._prefix_cache = prefix_cache
        self._routers = routers
        self._outbox = outbox
        self._groups = groups
        self._deadline: float | None = None
        self._offer: PrefixOffer | None = None  # until it has ended
        self._router_id: int | None = None  # of the one that has the offer
        self._answer_due_at = math.inf

    def on_offer_passed_on(self) -> None:
        self._answer_due_at = math.inf

    def on_offer_ended(self) -> None:
        self._offer = None

    def may_exit(self, now: float, pool_size: int, *, is_saving: bool) -> bool:
        """Call at each poll of a draining worker with no sequences. The first makes the offer."""
        if self._deadline is None:
            self._deadline = now + MAX_STAY_S
            if prefixes := self._most_used(pool_size // 2):
                self._offer = PrefixOffer(self._own_id, prefixes)
        if self._offer and self._router_id not in self._routers:  # a rollout replaces routers too
            self._send(self._offer)
            self._answer_due_at = now + _ROUTER_ANSWER_S
        if now >= self._answer_due_at:
            self._offer = None
        return not (is_saving or self._offer) or now >= self._deadline

    def _send(self, offer: PrefixOffer) -> None:
        """It goes to the newest router, which is the least likely to leave."""
        if router_ids := self._routers.with_feature(Feature.PREFIX_FETCH):
            self._router_id = router_ids[-1]
            self._outbox.send(self._router_id, offer)
        else:
            self._offer = None

    def _most_used(self, max_blocks: int) -> list[list[bytes]]:
        """Goes by the number of hits, and then by the latest use."""
        cache = self._prefix_cache
        last_entries = [cache.entries[watched[-1]] for watched in cache.prefix_keys.values()]
        last_entries.sort(key=lambda entry: (entry.num_hits, entry.used_serial), reverse=True)
        lengths: dict[bytes, int] = {b"": 0}  # of the chosen prefixes and all shorter ones, by hash
        prefixes: dict[bytes, None] = {}  # by the hash of their last blocks
        behind_gaps: set[bytes] = set()
        num_blocks = 0
        for entry in last_entries:
            if num_blocks >= max_blocks:
                break
            if entry.is_spare:
                continue
            start, hashes = self._back_to_known(entry.block_hash, lengths, behind_gaps)
            # A state or a window that was hit is of use within a longer prefix too.
            if start is None or not (hashes or (entry.num_hits and not all_are_full(self._groups))):
                continue
            if all_are_full(self._groups):
                prefixes.pop(start, None)
            prefixes[entry.block_hash] = None
            first = lengths[start]
            lengths |= {each: first + number for number, each in enumerate(hashes, 1)}
            num_blocks += blocks_for_hit(PrefixQuery([], self._groups, first), first + len(hashes))
        return self._as_hashes(list(prefixes)[:_MAX_PREFIXES], lengths)

    def _as_hashes(self, last_hashes: list[bytes], lengths: dict[bytes, int]) -> list[list[bytes]]:
        prefixes = []
        num_hashes = 0
        for last_hash in last_hashes:
            num_hashes += lengths[last_hash]
            if num_hashes > _MAX_HASHES:
                break
            _, hashes = self._back_to_known(last_hash, {b"": 0}, set())
            prefixes.append(hashes)
        return prefixes

    def _back_to_known(
        self, block_hash: bytes, known: dict[bytes, int], behind_gaps: set[bytes]
    ) -> tuple[bytes | None, list[bytes]]:
        """Returns the last known hash of a prefix and those after it, or None if it has a gap."""
        hashes: list[bytes] = []
        while block_hash not in known:
            entry = self._prefix_cache.find_entry(0, block_hash)
            if entry is None or block_hash in behind_gaps:
                behind_gaps.update(hashes)
                return None, []
            hashes.append(block_hash)
            block_hash = entry.parent_hash
        return block_hash, hashes[::-1]
