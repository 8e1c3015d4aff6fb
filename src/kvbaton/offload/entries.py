"""One rank's part of an entry of the prefix cache, as bytes in host memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvbaton.core.tier_actions import TierEntry

Bytes = NDArray[np.uint8]


class Key(NamedTuple):
    """Names an entry among those of one fingerprint."""

    group: int
    block_hash: bytes
    is_state: bool

    @classmethod
    def of(cls, entry: TierEntry) -> "Key":
        return cls(entry.group, entry.block_hash, entry.is_state)


class Content(NamedTuple):
    """Nothing may write to `data`, since the tiers and their threads share it."""

    data: Bytes
    checksum: int
    origins: frozenset[str]  # the workers whose KV went into it, with the one that saved it

    def is_intact(self) -> bool:
        return checksum_of(self.data) == self.checksum


@dataclass(frozen=True, kw_only=True)
class Part:
    """The heads that one rank has of every block, or of every state. They lie one after another."""

    heads: range
    num_heads: int  # of the whole model
    head_bytes: int

    @property
    def num_bytes(self) -> int:
        return len(self.heads) * self.head_bytes


class Parts(NamedTuple):
    kv: Part
    state: Part | None = None  # if the model has recurrent layers

    def of(self, *, is_state: bool) -> Part:
        part = self.state if is_state else self.kv
        assert part
        return part


class Pool(Protocol):
    """A rank's KV pool. One thread may read it while another writes. Both wait for the copy."""

    def read(self, entries: Sequence[TierEntry]) -> list[Bytes]:
        """Returns a new array for each entry."""

    def write(self, entries: Sequence[TierEntry], arrays: Sequence[Bytes]) -> None: ...


def checksum_of(data: Bytes) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(data.data)  # unlike the one-shot function, it releases the GIL in every version
    return hasher.intdigest()
