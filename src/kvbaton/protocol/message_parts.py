"""What the messages of handoffs and of fetches have in common."""

from collections.abc import Iterator

from msgspec import Struct


class Message(Struct, tag=True, omit_defaults=True):
    """Travels as a map, so that a release can add fields that the one before it ignores."""


class Endpoint(Struct, frozen=True):
    """How to read a worker's KV pool."""

    name: str  # new at each start
    metadata: bytes  # of its NIXL agent
    address: int  # of the pool's first byte
    blocks: int  # how many the pool has
    gpu: int | None = None  # the device that holds the pool, by the worker's own numbering
    heads: tuple[int, int] = (0, 1)  # the KV heads in each of its blocks: the first, and the end
    followers: tuple["Endpoint", ...] = ()  # the pools of the worker's other ranks

    def pools_with(self, heads: range, reader_rank: int = 0) -> Iterator[tuple["Endpoint", range]]:
        """Yields the pools to read those KV heads from, each with its part. No head comes twice.

        Several ranks may hold the same heads, and all hold a latent cache. The reader's rank then
        chooses among the copies, so that a handoff does not go through one rank's network card.
        """
        copies_by_heads: dict[tuple[int, int], list[Endpoint]] = {}
        for pool in (self, *self.followers):
            copies_by_heads.setdefault(pool.heads, []).append(pool)
        for (first, end), copies in copies_by_heads.items():
            here = range(max(heads.start, first), min(heads.stop, end))
            if here:
                yield copies[reader_rank % len(copies)], here
                heads = range(here.stop, heads.stop)
