"""Which workers have which prefixes in their caches, by their own reports."""

from collections import OrderedDict
from itertools import islice, takewhile

from kvbaton.protocol.prefixes import (
    PREFIX_KEY_BLOCKS,
    PREFIX_KEY_TOKENS,
    extend_hashes,
    prefix_key,
)
from kvbaton_router.supervision.state import Sequence, Worker

_ENOUGH_WORKERS = 8  # for placement to choose among
_MAX_OFFLOADED_KEYS = 1 << 19
_WORKERS_PER_OFFLOADED_KEY = 2  # the two ends of a handoff


class PrefixMatch:
    """How much of one sequence each worker has cached."""

    def __init__(self, num_tokens: int, keys: list[int]) -> None:
        self.best_workers: list[Worker] = []  # some of those that have the most of it
        self.longest_holders: list[Worker] = []  # some of those that have the last key
        self.offloaded: dict[str, int] = {}  # tokens that a worker's tiers may have, by its id
        self._num_tokens = num_tokens
        self._keys = keys  # of its prefixes, up to the longest that the pools have
        self._num_hit_keys: dict[Worker, int] = {}

    @property
    def num_cached_tokens(self) -> int:
        """Counts the tokens that the workers' pools have between them."""
        return len(self._keys) * PREFIX_KEY_TOKENS

    def num_hit_tokens(self, worker: Worker) -> int:
        if worker not in self._num_hit_keys:
            self._num_hit_keys[worker] = self._count_hit_keys(worker)
        return self._num_hit_keys[worker] * PREFIX_KEY_TOKENS

    def num_uncached_tokens(self, worker: Worker) -> int:
        return self._num_tokens - self.num_hit_tokens(worker)

    def num_offloaded_tokens(self, worker: Worker) -> int:
        return self.offloaded.get(worker.hello.id, 0)

    def _count_hit_keys(self, worker: Worker) -> int:
        if not worker.has_prefix_gaps:
            return len(list(takewhile(worker.prefix_keys.__contains__, self._keys)))
        num_keys = len(self._keys)
        while num_keys and self._keys[num_keys - 1] not in worker.prefix_keys:
            num_keys -= 1
        return num_keys


class PrefixIndex:
    """Is only a hint for placement: it lags behind the workers, and an error costs only time.

    Workers report their pools alone. What a worker with tiers evicts is taken to be in those.
    """

    def __init__(self) -> None:
        self.workers_by_key: dict[int, dict[Worker, None]] = {}  # sets that keep their order
        # Some worker has a window or a state, so it can have a prefix without the shorter ones.
        self.has_gaps = False
        # The ids of the workers that last evicted each key into a tier, the oldest key first.
        self._offloaded: OrderedDict[int, tuple[str, ...]] = OrderedDict()
        self._num_tier_blocks = 0

    def add_worker(self, worker: Worker) -> None:
        self._num_tier_blocks += worker.hello.tier_blocks or 0

    def remove_worker(self, worker: Worker) -> None:
        self._num_tier_blocks -= worker.hello.tier_blocks or 0
        self._remove_keys(worker, set(worker.prefix_keys))

    def update(self, worker: Worker, added: list[int], removed: list[int]) -> None:
        evicted = worker.prefix_keys.intersection(removed)
        self._remove_keys(worker, evicted)
        if worker.hello.tier_blocks:
            self._note_offloaded(worker.hello.id, evicted)
        worker.prefix_keys.update(added)
        for key in added:
            self.workers_by_key.setdefault(key, {})[worker] = None

    def match(self, seq: Sequence) -> PrefixMatch:
        known_keys = self._cached_keys(seq)
        keys = self._keys_in_pools(known_keys)
        match = PrefixMatch(len(seq.record.tokens), keys)
        best_workers: dict[Worker, None] = {}
        for key in reversed(keys):
            if len(best_workers) >= _ENOUGH_WORKERS:
                break
            workers = self.workers_by_key.get(key, ())
            best_workers |= dict.fromkeys(islice(workers, _ENOUGH_WORKERS))
            match.longest_holders = match.longest_holders or list(best_workers)
        match.best_workers = list(best_workers)
        for num_keys, key in enumerate(known_keys[len(keys) :], len(keys) + 1):
            for worker_id in self._offloaded.get(key, ()):
                match.offloaded[worker_id] = num_keys * PREFIX_KEY_TOKENS
        return match

    def _remove_keys(self, worker: Worker, keys: set[int]) -> None:
        for key in keys:
            worker.prefix_keys.remove(key)
            del self.workers_by_key[key][worker]
            if not self.workers_by_key[key]:
                del self.workers_by_key[key]

    def _note_offloaded(self, worker_id: str, keys: set[int]) -> None:
        for key in keys:
            others = [each for each in self._offloaded.pop(key, ()) if each != worker_id]
            self._offloaded[key] = (worker_id, *others)[:_WORKERS_PER_OFFLOADED_KEY]
        max_keys = min(_MAX_OFFLOADED_KEYS, self._num_tier_blocks // PREFIX_KEY_BLOCKS)
        while len(self._offloaded) > max_keys:
            self._offloaded.popitem(last=False)

    def _cached_keys(self, seq: Sequence) -> list[int]:
        """Hashes a prompt once for all of its choices, and without gaps only up to a miss."""
        record = seq.record
        hashes = seq.siblings[0].block_hashes
        num_reusable_tokens = record.prompt_len - record.unscored - 1
        keys = []
        for index in range(num_reusable_tokens // PREFIX_KEY_TOKENS):
            num_blocks = (index + 1) * PREFIX_KEY_BLOCKS
            extend_hashes(hashes, record, num_blocks)
            key = prefix_key(hashes[num_blocks - 1])
            is_known = key in self.workers_by_key or key in self._offloaded
            if not is_known and not self.has_gaps:
                break
            keys.append(key)
        return keys

    def _keys_in_pools(self, keys: list[int]) -> list[int]:
        if not self.has_gaps:
            return list(takewhile(self.workers_by_key.__contains__, keys))
        num_keys = len(keys)
        while num_keys and keys[num_keys - 1] not in self.workers_by_key:
            num_keys -= 1
        return keys[:num_keys]
