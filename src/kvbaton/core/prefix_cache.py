"""Finds full KV blocks again by their tokens, and notes what routers should hear of that."""

from collections.abc import Sequence

from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS, prefix_key


class PrefixCache:
    """An index from block hashes to the blocks that hold their KV.

    It holds no reference to a block. The BlockPool decides how long a cached block lives, and calls
    `evict` before it uses one again.
    """

    def __init__(self) -> None:
        self.block_hashes: dict[int, bytes] = {}  # of every cached block
        self.prefix_keys: dict[int, int] = {}  # by block, for those that routers are told about
        self._blocks: dict[bytes, int] = {}  # by hash
        self._cache_events: dict[int, bool] = {}

    def match(self, hashes: Sequence[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix. It takes no reference to them."""
        blocks = []
        for block_hash in hashes:
            block = self._blocks.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def cache_block(self, block: int, block_hash: bytes, index: int) -> None:
        """Lets `match` find a block, which is at `index` in its sequence's block table.

        The block must be full, and its KV must have been computed here or committed by a handoff's
        source. Nothing may write to it again. If another block has the same hash, that one stays.
        """
        if block_hash in self._blocks:
            return
        self._blocks[block_hash] = block
        self.block_hashes[block] = block_hash
        if (index + 1) % PREFIX_KEY_BLOCKS == 0:
            key = prefix_key(block_hash)
            self.prefix_keys[block] = key
            self._cache_events[key] = True

    def evict(self, block: int) -> None:
        block_hash = self.block_hashes.pop(block)
        del self._blocks[block_hash]
        if block in self.prefix_keys:
            key = self.prefix_keys.pop(block)
            self._cache_events[key] = False

    def take_cache_events(self) -> dict[int, bool]:
        """Returns the prefix keys that changed since the last call, and whether each is cached."""
        events, self._cache_events = self._cache_events, {}
        return events
