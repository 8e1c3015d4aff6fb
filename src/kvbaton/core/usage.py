"""Shares out each step's time among prompts and streams, for dashboards and the autoscaler."""

from bisect import bisect_left
from collections.abc import Collection

from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.plan import Chunk
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import StepTimeModel
from kvbaton.protocol.lifecycle import Usage
from kvbaton.protocol.record import BLOCK_TOKENS

_MOST_HASHED = 128  # prompts; hashing a whole burst at once would pause the streams


class UsageMeter:
    def __init__(self, pool: BlockPool, pace: StepTimeModel, counters: Counters) -> None:
        self._pool = pool
        self._pace = pace
        self._counters = counters
        self._prompts = 0
        self._stream_work = self._least_step_s = 0.0
        self._fit = (0.0, 0.0)  # least squares, in which large steps count the most

    def add(self, chunks: list[Chunk], took_s: float) -> None:
        prompts = streams = 0.0
        for chunk in chunks:
            if chunk.num_known_tokens > 1:
                prompts += self._pace.work(chunk.start, chunk.length)
                self._prompts += chunk.samples
            else:
                streams += self._pace.work(chunk.start, 1)
        if work := prompts + streams:
            self._least_step_s = min(self._least_step_s or took_s, took_s)
            self._stream_work += streams
            self._counters.prompt_seconds += took_s * prompts / work
            self._counters.stream_seconds += took_s * streams / work
        if prompts:
            self._fit = (self._fit[0] + took_s * work, self._fit[1] + work * work)

    def usage(self, sequences: Collection[Sequence]) -> Usage:
        owed = [(seq, len(seq.record.tokens) - seq.computed) for seq in sequences]
        prompts = [seq for seq, tokens in owed if tokens > 1 and not seq.incoming]
        return Usage(
            prompts=self._prompts,
            prompt_s=self._counters.prompt_seconds,
            stream_work=self._stream_work,
            work_s=self._fit[0] / (self._fit[1] or 1),
            queued_work=self._queued_work(prompts),
            streams=sum(tokens <= 1 for _, tokens in owed),
            step_s=self._pace.decode_step_s,
            kv_share=self._pool.used / self._pool.size,
            least_step_s=self._least_step_s,
        )

    def _queued_work(self, prompts: list[Sequence]) -> float:
        """Less what the cache has, or will have from a prompt ahead."""
        work, ahead = 0.0, set[bytes]()
        for place, seq in enumerate(prompts):
            start = seq.computed
            if place < _MOST_HASHED:
                hashes = seq.reusable_hashes()
                shared = bisect_left(hashes, True, key=lambda each: each not in ahead)
                if not seq.blocks:
                    start = BLOCK_TOKENS * max(shared, len(self._pool.match(hashes)))
                ahead.update(hashes)
            work += self._pace.work(start, len(seq.record.tokens) - start)
        return work
