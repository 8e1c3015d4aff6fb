"""Finds full KV blocks again by their tokens, and notes what routers should hear of that."""

from collections.abc import Sequence

from kvbaton.protocol.cache_groups import ONE_FULL_GROUP, CacheGroups
from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS, prefix_key
from kvbaton.protocol.record import BLOCK_TOKENS


class PrefixCache:
    """An index from block hashes to the blocks that hold their KV, for each cache group.

    A prefix is a *hit* if a sequence can go on from its end. That takes all of its blocks in each
    full group, but only the last window's blocks in a window group. In a state group it takes a
    checkpoint at that very position, which has the hash of the prefix's last block.

    It holds no reference to a block. The BlockPool decides how long a cached block lives, and calls
    `evict` before it uses one again.
    """

    def __init__(self, groups: CacheGroups = ONE_FULL_GROUP) -> None:
        self.block_hashes: dict[int, tuple[int, bytes]] = {}  # with its group, of each cached block
        # The keys that routers are told about, each with the blocks whose eviction withdraws it.
        self.prefix_keys: dict[int, list[int]] = {}
        self._groups = groups
        self._blocks: list[dict[bytes, int]] = [{} for _ in groups]  # by group and hash
        # By hash. The state group's entry in `_blocks` has only each checkpoint's first block.
        self._checkpoints: dict[bytes, list[int]] = {}
        self._keys_by_block: dict[int, set[int]] = {}
        self._cache_events: dict[int, bool] = {}

    def match(self, hashes: Sequence[bytes], groups: CacheGroups) -> int:
        """Returns the length in blocks of the longest hit, for a sequence with these groups."""
        num_blocks = self.match_full_groups(hashes, groups)
        windows = [(n, group) for n, group in enumerate(groups) if group.window]
        while True:
            if groups[-1].state_blocks:
                num_blocks = self._last_checkpoint(hashes, num_blocks)
            # No hit can end between a block that a window lacks and the present end.
            first_gap = num_blocks
            for number, group in windows:
                first = group.first_live_block(num_blocks)
                first_gap = min(first_gap, first + len(self.find(number, hashes[first:num_blocks])))
            if first_gap == num_blocks:
                return num_blocks
            num_blocks = first_gap

    def match_full_groups(self, hashes: Sequence[bytes], groups: CacheGroups) -> int:
        """Returns what `match` would if no window or checkpoint were missing."""
        num_blocks = len(hashes)
        for number, group in enumerate(groups):
            if group.keeps_all_blocks:
                num_blocks = len(self.find(number, hashes[:num_blocks]))
        return num_blocks

    def find(self, group_number: int, hashes: Sequence[bytes]) -> list[int]:
        """Returns a group's blocks up to the first hash that it lacks. It takes no references."""
        by_hash = self._blocks[group_number]
        blocks = []
        for block_hash in hashes:
            block = by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def cache_block(self, group_number: int, block: int, block_hash: bytes) -> None:
        """Lets `match` and `find` find a block.

        The block must be full, and its KV must have been computed here or committed by a handoff's
        source. Nothing may write to it again. If another block has the same hash, that one stays.
        """
        if block_hash not in self._blocks[group_number]:
            self._blocks[group_number][block_hash] = block
            self.block_hashes[block] = (group_number, block_hash)

    def find_checkpoint(self, block_hash: bytes) -> list[int]:
        """Returns the blocks of the state at the end of that block, if any, with no references."""
        return self._checkpoints.get(block_hash, [])

    def cache_checkpoint(self, blocks: list[int], block_hash: bytes) -> None:
        """Does for a recurrent state what `cache_block` does for KV."""
        if block_hash not in self._checkpoints:
            group_number = len(self._groups) - 1
            self._checkpoints[block_hash] = blocks
            self._blocks[group_number][block_hash] = blocks[0]
            self.block_hashes |= dict.fromkeys(blocks, (group_number, block_hash))

    def announce(self, hashes: Sequence[bytes], num_blocks: int) -> None:
        """Tells routers of the prefix with that many blocks, if it has a key and looks like a hit.

        Blocks are evicted in runs, so it watches only each group's last block and a window's first.
        """
        if num_blocks % PREFIX_KEY_BLOCKS:
            return
        last = num_blocks - 1
        key = prefix_key(hashes[last])
        if key in self.prefix_keys:
            return
        watched = []
        for by_hash, group in zip(self._blocks, self._groups, strict=True):
            first = group.first_live_block(num_blocks) if group.window else last
            for index in {min(first, last), last}:
                if hashes[index] not in by_hash:
                    return
                watched.append(by_hash[hashes[index]])
        self.prefix_keys[key] = watched
        self._cache_events[key] = True
        for block in watched:
            self._keys_by_block.setdefault(block, set()).add(key)

    def evict(self, block: int) -> list[int]:
        """Returns the blocks that are no longer cached: this one, or all of its checkpoint."""
        group_number, block_hash = self.block_hashes[block]
        blocks = [self._blocks[group_number].pop(block_hash)]
        if self._groups[group_number].state_blocks:
            blocks = self._checkpoints.pop(block_hash)
        for evicted in blocks:
            del self.block_hashes[evicted]
        for key in list(self._keys_by_block.get(blocks[0], ())):
            self._withdraw(key)
        return blocks

    def take_cache_events(self) -> dict[int, bool]:
        """Returns the prefix keys that changed since the last call, and whether each is cached."""
        events, self._cache_events = self._cache_events, {}
        return events

    def _last_checkpoint(self, hashes: Sequence[bytes], num_blocks: int) -> int:
        """Returns the most blocks, up to `num_blocks`, after which there is a checkpoint."""
        step = self._groups[-1].checkpoint_interval // BLOCK_TOKENS
        ends = range(num_blocks - num_blocks % step, 0, -step)
        return next((end for end in ends if hashes[end - 1] in self._checkpoints), 0)

    def _withdraw(self, key: int) -> None:
        self._cache_events[key] = False
        for block in self.prefix_keys.pop(key):
            self._keys_by_block[block].remove(key)
            if not self._keys_by_block[block]:
                del self._keys_by_block[block]
