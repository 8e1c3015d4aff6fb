"""Which workers have which prefixes in their caches, by their own reports."""

from bisect import bisect_left
from itertools import islice

from kvbaton.protocol.prefixes import (
    PREFIX_KEY_BLOCKS,
    PREFIX_KEY_TOKENS,
    extend_hashes,
    prefix_key,
)
from kvbaton_router.supervision.state import Sequence, Worker

_ENOUGH_WORKERS = 8  # for placement to choose among


class PrefixMatch:
    """How much of one sequence each worker has cached."""

    def __init__(self, num_tokens: int, keys: list[int], best_workers: list[Worker]) -> None:
        self.best_workers = best_workers  # some of those that have the most of it
        self._num_tokens = num_tokens
        self._keys = keys  # of its prefixes, up to the longest that any worker has

    @property
    def num_cached_tokens(self) -> int:
        """Counts the tokens that the best of the workers has."""
        return len(self._keys) * PREFIX_KEY_TOKENS

    def num_uncached_tokens(self, worker: Worker) -> int:
        if worker.has_prefix_gaps:
            num_keys = len(self._keys)
            while num_keys and self._keys[num_keys - 1] not in worker.prefix_keys:
                num_keys -= 1
        else:
            # The keys that it has come first, so a binary search finds where they end.
            num_keys = bisect_left(self._keys, True, key=lambda key: key not in worker.prefix_keys)
        return self._num_tokens - num_keys * PREFIX_KEY_TOKENS


class PrefixIndex:
    """Is only a hint for placement: it lags behind the workers, and an error costs only time."""

    def __init__(self) -> None:
        self.workers_by_key: dict[int, dict[Worker, None]] = {}  # sets that keep their order
        # Some worker has a window or a state, so it can have a prefix without the shorter ones.
        self.has_gaps = False

    def update(self, worker: Worker, added: list[int], removed: list[int]) -> None:
        for key in worker.prefix_keys.intersection(removed):
            worker.prefix_keys.remove(key)
            del self.workers_by_key[key][worker]
            if not self.workers_by_key[key]:
                del self.workers_by_key[key]
        worker.prefix_keys.update(added)
        for key in added:
            self.workers_by_key.setdefault(key, {})[worker] = None

    def match(self, seq: Sequence) -> PrefixMatch:
        keys = self._cached_keys(seq)
        best_workers: dict[Worker, None] = {}
        for key in reversed(keys):
            if len(best_workers) >= _ENOUGH_WORKERS:
                break
            workers = self.workers_by_key.get(key, ())
            best_workers |= dict.fromkeys(islice(workers, _ENOUGH_WORKERS))
        return PrefixMatch(len(seq.record.tokens), keys, list(best_workers))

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
            if key not in self.workers_by_key and not self.has_gaps:
                break
            keys.append(key)
        while keys and keys[-1] not in self.workers_by_key:
            keys.pop()
        return keys
