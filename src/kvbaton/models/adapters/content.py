"""An adapter's content: the bytes that a router sends to its workers, and that its digest covers.

It is one update after another, each as MessagePack after its length. So a worker needs to know
nothing of the files that the adapter came from.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct

from kvbaton.models.adapters.targets import Targets
from kvbaton.protocol.record import Adapter

_LENGTH_BYTES = 8
_DIGEST_CHARACTERS = 32

Dtype = Literal["bfloat16", "float16", "float32"]


class Update(Struct):
    """Adds `scale * up @ down @ x` to a module's result. peft calls the two factors B and A."""

    module: str  # by `key_of`
    rank: int
    scale: float
    dtype: Dtype
    down: bytearray  # [rank, input]
    up: bytearray  # [output, rank]


def write_content(updates: Iterable[Update], targets: Targets, file: BinaryIO) -> Adapter:
    digest = hashlib.sha256()
    ranks = {}
    for update in updates:
        ranks[update.module] = update.rank
        encoded = msgspec.msgpack.encode(update)
        for piece in (len(encoded).to_bytes(_LENGTH_BYTES), encoded):
            digest.update(piece)
            file.write(piece)
    file.flush()
    return Adapter(digest.hexdigest()[:_DIGEST_CHARACTERS], targets.num_values(ranks))


def read_content(content: bytearray, adapter: Adapter) -> Iterator[Update]:
    """Raises a ValueError if the content is not that adapter's."""
    if not hashlib.sha256(content).hexdigest().startswith(adapter.digest):
        raise ValueError("its content does not match its digest")
    rest = memoryview(content)
    while rest:
        end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES])
        yield msgspec.msgpack.decode(rest[_LENGTH_BYTES:end], type=Update)
        rest = rest[end:]
