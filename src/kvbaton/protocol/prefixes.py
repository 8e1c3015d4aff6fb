"""How a prefix is named: by a block hash within a worker, and by a shorter key to its routers."""

import hashlib
from array import array
from collections.abc import Sequence

from kvbaton.protocol.record import BLOCK_TOKENS

# Only a prefix whose length is a multiple of this has a key, so routers know no shorter match.
PREFIX_KEY_BLOCKS = 4
PREFIX_KEY_TOKENS = PREFIX_KEY_BLOCKS * BLOCK_TOKENS


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], salt: str, num_blocks: int) -> None:
    """Appends to `hashes` until it has one for each of the first `num_blocks` blocks.

    A block's hash covers the salt and every token up to that block's end.
    """
    for index in range(len(hashes), num_blocks):
        parent = b"block" + hashes[-1] if hashes else b"salt" + salt.encode()
        block = array("i", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
        hashes.append(hashlib.sha256(parent + block.tobytes()).digest())


def prefix_key(block_hash: bytes) -> int:
    """Shortens the hash of a prefix's last block. A collision only worsens a router's choice."""
    return int.from_bytes(block_hash[:7])
