"""Measures a worker's demand for prefill and for decode, for dashboards and the autoscaler."""

from bisect import bisect_left
from collections.abc import Collection

from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.plan import Chunk
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence
from kvbaton.core.step_time import StepTimeModel
from kvbaton.protocol.lifecycle import Usage
from kvbaton.protocol.record import BLOCK_TOKENS

_MAX_PROMPTS_HASHED = 128  # hashing a whole burst at once would pause the decodes


class UsageMeter:
    """Divides each step's time between its prefills and its decodes, in proportion to their work.

    The scheduler does not depend on it. `step_time.py` defines the unit of work.
    """

    def __init__(
        self,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        step_time: StepTimeModel,
        counters: Counters,
    ) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._step_time = step_time
        self._counters = counters
        self._num_finished_prefills = 0
        self._total_decode_work = 0.0
        self._shortest_step_s = 0.0
        # These give a least-squares fit of time to work, in which large steps count the most.
        self._sum_time_by_work = 0.0
        self._sum_work_squared = 0.0

    def observe_step(self, chunks: list[Chunk], took_s: float) -> None:
        prefill_work = decode_work = 0.0
        for chunk in chunks:
            if not chunk.is_decode:
                prefill_work += self._step_time.chunk_work(chunk.start, chunk.length)
                if chunk.samples:
                    self._num_finished_prefills += 1
            else:
                decode_work += self._step_time.chunk_work(chunk.start, 1)
        work = prefill_work + decode_work
        if not work:
            return
        self._shortest_step_s = min(self._shortest_step_s or took_s, took_s)
        self._total_decode_work += decode_work
        self._counters.prompt_seconds += took_s * prefill_work / work
        self._counters.stream_seconds += took_s * decode_work / work
        if prefill_work:
            self._sum_time_by_work += took_s * work
            self._sum_work_squared += work * work

    def usage(self, sequences: Collection[Sequence]) -> Usage:
        """`sequences` are all that the worker has, in the order of their arrival."""
        behind = [seq for seq in sequences if len(seq.record.tokens) - seq.num_computed_tokens > 1]
        not_decoding = [seq for seq in behind if not seq.is_catching_up]
        prefills = [seq for seq in not_decoding if not seq.is_incoming]
        return Usage(
            prompts=self._num_finished_prefills,
            prompt_s=self._counters.prompt_seconds,
            stream_work=self._total_decode_work,
            work_s=self._sum_time_by_work / (self._sum_work_squared or 1),
            queued_work=self._queued_work([seq for seq in prefills if not seq.record.is_audit]),
            streams=len(sequences) - len(not_decoding),
            step_s=self._step_time.decode_step_s,
            kv_share=self._pool.num_used / self._pool.size,
            least_step_s=self._shortest_step_s,
        )

    def _queued_work(self, prefills: list[Sequence]) -> float:
        """Leaves out what the prefix cache has, or will have from a prompt further ahead."""
        work = 0.0
        hashes_ahead: set[bytes] = set()
        for place, seq in enumerate(prefills):
            start = seq.num_computed_tokens
            if place < _MAX_PROMPTS_HASHED:
                hashes = seq.reusable_hashes()
                if not seq.block_table:
                    start = BLOCK_TOKENS * self._num_reusable_blocks(seq, hashes_ahead)
                hashes_ahead.update(hashes)
            work += self._step_time.chunk_work(start, len(seq.record.tokens) - start)
        return work

    def _num_reusable_blocks(self, seq: Sequence, hashes_ahead: set[bytes]) -> int:
        hashes = seq.reusable_hashes()
        # The shared hashes come first, so a binary search finds where they end.
        num_shared = bisect_left(hashes, True, key=lambda each: each not in hashes_ahead)
        if state := seq.block_table.state:  # it can go on only from a checkpoint
            num_shared = state.group.last_checkpoint(num_shared * BLOCK_TOKENS) // BLOCK_TOKENS
        return max(num_shared, self._prefix_cache.match(hashes, seq.block_table.groups))
