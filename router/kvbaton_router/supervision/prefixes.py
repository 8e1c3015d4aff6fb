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

_MOST_HOLDERS = 8


class PrefixIndex:
    def __init__(self) -> None:
        self.holders: dict[int, dict[Worker, None]] = {}  # by mark

    def update(self, worker: Worker, added: list[int], removed: list[int]) -> None:
        for mark in worker.marks.intersection(removed):
            worker.marks.remove(mark)
            del self.holders[mark][worker]
            if not self.holders[mark]:
                del self.holders[mark]
        worker.marks.update(added)
        for mark in added:
            self.holders.setdefault(mark, {})[worker] = None

    def match(self, seq: Sequence) -> "Match":
        """Hashes only as much of the prompt as some worker has."""
        record, hashes, marks = seq.record, seq.siblings[0].hashes, []
        for count in range(1, (record.prompt_len - record.unscored - 1) // PREFIX_KEY_TOKENS + 1):
            extend_hashes(hashes, record.tokens, record.cache_salt, count * PREFIX_KEY_BLOCKS)
            if (mark := prefix_key(hashes[count * PREFIX_KEY_BLOCKS - 1])) not in self.holders:
                break
            marks.append(mark)
        best: dict[Worker, None] = {}
        for mark in reversed(marks):
            if len(best) >= _MOST_HOLDERS:
                break
            best |= dict.fromkeys(islice(self.holders[mark], _MOST_HOLDERS))
        return Match(len(record.tokens), marks, list(best))


class Match:
    def __init__(self, tokens: int, marks: list[int], best: list[Worker]) -> None:
        self.best = best  # some of the workers that have the most of it
        self._tokens = tokens
        self._marks = marks

    def uncached(self, worker: Worker) -> int:
        held = bisect_left(self._marks, True, key=lambda mark: mark not in worker.marks)
        return self._tokens - held * PREFIX_KEY_TOKENS
