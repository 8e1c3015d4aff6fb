"""Moves blocks between the pool, the prefix cache and sequences' block tables."""

from kvbaton.core.block_table import BlockTable, GroupTable
from kvbaton.core.blocks import BlockPool
from kvbaton.core.plan import Chunk
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence
from kvbaton.core.state_checkpoints import StateCheckpoints
from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for


class KvCacheManager:
    """Carries out the Scheduler's decisions on blocks, for every kind of cache group.

    A full group gets blocks for all of a sequence's tokens at once. A window group gets a bounded
    number, from the first that is still read. As steps end, it frees blocks behind and takes as
    many ahead, so a prefill holds no more blocks than it was admitted with. A hit that another
    sequence also holds stays in use, though, so its replacement has to come from the pool. A state
    group gets the blocks of one state, and on a hit also holds the checkpoint that it starts from.

    Only `allocate` and `grow` can lack blocks. They then change nothing, and never preempt.
    """

    def __init__(self, pool: BlockPool, prefix_cache: PrefixCache) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._checkpoints = StateCheckpoints(pool, prefix_cache)

    def allocate(self, seq: Sequence, num_blocks: int) -> int | None:
        """Fills an empty block table up to that index. Returns how many tokens were cached.

        An incoming sequence's windows and state will be read, so it takes the full groups' hits
        without them. Its windows get blank blocks, which `place_at_cut` moves.
        """
        block_table = seq.block_table
        hashes = seq.reusable_hashes()
        num_shared = 0
        if block_table.full_tables:
            num_shared = self._prefix_cache.match_full_groups(hashes, block_table.groups)
        num_hits = num_shared
        if not (block_table.all_are_full or seq.is_incoming):
            num_hits = self._prefix_cache.match(hashes, block_table.groups)

        filled = BlockTable(block_table.groups)
        for table in filled.full_tables if seq.is_incoming else filled.tables:
            table.first = table.group.first_live_block(num_hits)
            table.blocks = self._prefix_cache.find(table.number, hashes[table.first : num_hits])
        if state := filled.state:
            state.choose_positions(seq.record.prompt_len, num_shared * BLOCK_TOKENS)
            if num_hits and not seq.is_incoming:
                state.initial = self._prefix_cache.find_checkpoint(hashes[num_hits - 1])
                state.initial_at = num_hits * BLOCK_TOKENS
        cached = list(filled)
        if not self._extend(seq, filled, num_blocks, cached):
            return None
        self._prefix_cache.count_hit(cached)
        seq.origins = self._prefix_cache.origins_of(cached)
        seq.block_table = filled
        seq.reuse_points = (num_hits, num_shared)
        return num_hits * BLOCK_TOKENS

    def grow(self, seq: Sequence, num_tokens: int) -> bool:
        """Extends the table for that many tokens, or each window as far as it may look ahead."""
        if num_tokens <= seq.block_table.capacity:
            return True
        return self._extend(seq, seq.block_table, blocks_for(num_tokens), cached=[])

    def free(self, seq: Sequence) -> None:
        if state := seq.block_table.state:
            self._checkpoints.on_freeing(seq, state)
        self._pool.release(list(seq.block_table))
        seq.block_table = BlockTable(seq.block_table.groups)

    def begin_chunk(self, seq: Sequence, chunk: Chunk) -> None:
        """Completes a chunk that a step is about to compute, with the blocks that it needs."""
        seq.block_table.interleave_up_to(chunk.start + chunk.length)
        if state := seq.block_table.state:
            chunk.state = self._checkpoints.begin_chunk(seq, state, chunk)

    def end_chunk(self, seq: Sequence, end: int) -> None:
        """A step has computed up to that position. Call it before `cache_blocks`."""
        if state := seq.block_table.state:
            self._checkpoints.end_chunk(seq, state, end)

    def cache_blocks(self, seq: Sequence, start_token: int, end_token: int) -> None:
        """Caches the blocks that the KV of these tokens has filled, of those that it holds."""
        if seq.record.is_audit:
            return
        block_table = seq.block_table
        for index in range(start_token // BLOCK_TOKENS, end_token // BLOCK_TOKENS):
            block_hash = seq.block_hash(index)
            for table in block_table.tables:
                if index >= table.first:
                    block = table.blocks[index - table.first]
                    # Prompt logprobs compute cached blocks again, and should leave them cached.
                    if not (block_table.all_are_full or seq.record.unscored):
                        self._drop_unused_copy(table, block_hash)
                    self._prefix_cache.add(
                        table.number,
                        [block],
                        seq.block_hashes,
                        index,
                        seq.origins,
                        is_worth_saving=_is_worth_saving(seq, table, index),
                    )
            self._prefix_cache.announce(seq.block_hashes, index + 1)

    def slide_windows(self, seq: Sequence, num_tokens: int) -> None:
        """Frees the blocks that no token from that position on reads.

        No step in flight may start before that position, and no final lease may be open.
        """
        for table in seq.block_table.window_tables:
            first_live = table.group.first_live_block(num_tokens // BLOCK_TOKENS)
            if first_live > table.first:
                for index, block in enumerate(table.between(0, first_live), table.first):
                    self._pool.release([block], evict_first=not _may_be_hit(seq, table, index))
                del table.blocks[: first_live - table.first]
                table.first = first_live

    def place_at_cut(self, seq: Sequence, num_tokens: int) -> None:
        """Moves an incoming sequence's blank windows to where its source has cut it."""
        block_table = seq.block_table
        cut = num_tokens // BLOCK_TOKENS
        hashes = seq.reusable_hashes()
        for table in block_table.window_tables:
            table.first = table.group.first_live_block(cut)
            cached = self._prefix_cache.find(table.number, hashes[table.first : cut])
            del cached[len(table.blocks) :]
            self._pool.release(table.blocks[: len(cached)])
            self._pool.allocate(0, cached)  # cannot fail, since as many have just been freed
            table.blocks[: len(cached)] = cached
            seq.origins |= self._prefix_cache.origins_of(cached)
        # It will go on from the cut, and must not write to any hits beyond that.
        num_hits = seq.num_computed_tokens // BLOCK_TOKENS
        for table in block_table.full_tables:
            self._pool.release(table.blocks[cut:num_hits])
            del table.blocks[cut:num_hits]
        block_table.update_capacity()

    def _extend(
        self, seq: Sequence, block_table: BlockTable, num_blocks: int, cached: list[int]
    ) -> bool:
        """Also takes references to the `cached` blocks, which the table has just been given."""
        num_missing = []
        for table in block_table.tables:
            num_wanted = table.group.num_held_blocks(
                num_blocks - table.first, looks_ahead=not seq.is_incoming
            )
            num_missing.append(max(0, num_wanted - len(table.blocks)))
        state = block_table.state
        num_for_state = state.group.state_blocks - len(state.blocks) if state else 0
        blocks = self._pool.allocate(sum(num_missing) + num_for_state, cached)
        if blocks is None:
            return False
        start = len(cached)
        for table, count in zip(block_table.tables, num_missing, strict=True):
            table.blocks += blocks[start : start + count]
            start += count
        if state:
            state.blocks += blocks[start:]
        block_table.update_capacity()
        return True

    def _drop_unused_copy(self, table: GroupTable, block_hash: bytes) -> None:
        """A prefix with no window or state is computed again. The old copy would expire first."""
        for block in self._prefix_cache.find(table.number, [block_hash]):
            self._pool.discard(block)


def _is_worth_saving(seq: Sequence, table: GroupTable, index: int) -> bool:
    """Of a window, the tiers get the likely hits, and the output, where a failover may go on."""
    is_output = index >= seq.record.prompt_len // BLOCK_TOKENS
    return table.group.keeps_all_blocks or is_output or _may_be_hit(seq, table, index)


def _may_be_hit(seq: Sequence, table: GroupTable, index: int) -> bool:
    """Whether a block that the window has left is in the window of a likely hit.

    A later request is likely to part from this one where an earlier one did, as after a system
    prompt, or near the end of the prompt. Keeping the other blocks for as long would let one long
    prompt flush the cache. With no full group, they are all that there is to keep.
    """
    if not seq.block_table.full_tables:
        return True
    first_live = table.group.first_live_block
    prompt_end = seq.record.prompt_len // BLOCK_TOKENS
    if first_live(prompt_end - PREFIX_KEY_BLOCKS) <= index < prompt_end:
        return True
    return any(first_live(point - PREFIX_KEY_BLOCKS) <= index < point for point in seq.reuse_points)
