"""Moves checkpoints of recurrent state between steps and the prefix cache."""

from kvbaton.core.blocks import BlockPool
from kvbaton.core.plan import Chunk, ChunkState
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence
from kvbaton.core.state_table import StateTable
from kvbaton.protocol.record import BLOCK_TOKENS


class StateCheckpoints:
    """The part of the KvCacheManager's work that only a model with recurrent layers needs.

    A checkpoint is only a saving of time. It takes blocks that are available when its step is
    planned, and is left out if there are too few. It preempts nothing.
    """

    def __init__(self, pool: BlockPool, prefix_cache: PrefixCache) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache

    def begin_chunk(self, seq: Sequence, state: StateTable, chunk: Chunk) -> ChunkState:
        """Says where the chunk's step reads and writes the state. Call it once for each chunk."""
        places = ChunkState(state.blocks)
        if chunk.start == state.initial_at:
            places.initial = state.initial
        position = next(iter(seq.checkpoint_positions(after=chunk.start)), None)
        if position and position <= chunk.start + chunk.num_known_tokens:
            is_cached = position <= len(seq.record.tokens) and self._find(seq, position)
            if not is_cached and (blocks := self._pool.allocate(state.group.state_blocks)):
                places.checkpoint = state.saving[position] = blocks
                places.checkpoint_at = position
        return places

    def end_chunk(self, seq: Sequence, state: StateTable, end: int) -> None:
        """A step has computed up to that position. Caches the checkpoint that it wrote, if any."""
        self._pool.release(state.initial)
        state.initial = []
        for position in [position for position in state.saving if position <= end]:
            blocks = state.saving.pop(position)
            self._cache(seq, blocks, position)
            self._pool.release(blocks)
            if state.saved and state.saved[-1] > seq.record.prompt_len:
                # A later turn begins with all of this output, or with none of it.
                self._pool.requeue(self._find(seq, state.saved.pop()), evict_first=True)
            state.saved.append(position)

    def on_freeing(self, seq: Sequence, state: StateTable) -> None:
        """Lets the sequence's checkpoints age from now on, as its KV does, and not from earlier."""
        for position in reversed(state.saved or [state.initial_at]):
            if position:
                self._pool.requeue(self._find(seq, position))

    def _cache(self, seq: Sequence, blocks: list[int], position: int) -> None:
        index = position // BLOCK_TOKENS - 1
        seq.hash_blocks(index + 1)
        group_number = len(seq.block_table.groups) - 1
        self._prefix_cache.add(group_number, blocks, seq.block_hashes, index, seq.origins)

    def _find(self, seq: Sequence, position: int) -> list[int]:
        return self._prefix_cache.find_checkpoint(seq.block_hash(position // BLOCK_TOKENS - 1))
