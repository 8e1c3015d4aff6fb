"""How a prefix is named: by a block hash within a worker, and by a shorter key to its routers."""

import hashlib
from array import array

from kvbaton.protocol.record import BLOCK_TOKENS, Record

# Only a prefix whose length is a multiple of this has a key, so routers know no shorter match.
PREFIX_KEY_BLOCKS = 4
PREFIX_KEY_TOKENS = PREFIX_KEY_BLOCKS * BLOCK_TOKENS


def extend_hashes(hashes: list[bytes], record: Record, num_blocks: int) -> None:
    """Appends to `hashes` until it has one for each of the record's first `num_blocks` blocks.

    A block's hash covers the adapter, the salt and every token up to that block's end.
    """
    for index in range(len(hashes), num_blocks):
        parent = b"block" + hashes[-1] if hashes else _root(record)
        block = array("i", record.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
        hashes.append(hashlib.sha256(parent + block.tobytes()).digest())


def _root(record: Record) -> bytes:
    """No salt can stand for an adapter, since each part begins with a word of its own."""
    adapter = f"adapter{record.adapter.digest}" if record.adapter else ""
    return f"{adapter}salt{record.cache_salt}".encode()


def prefix_key(block_hash: bytes) -> int:
    """Shortens the hash of a prefix's last block. A collision only worsens a router's choice."""
    return int.from_bytes(block_hash[:7])


def prefix_keys(hashes: list[bytes]) -> list[int]:
    """Returns the keys of all prefixes of these blocks that have one, the shortest first."""
    return [prefix_key(each) for each in hashes[PREFIX_KEY_BLOCKS - 1 :: PREFIX_KEY_BLOCKS]]
