"""Which bytes of which of a source's ranks make up one rank's part of a recurrent state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.core.actions import Read
from kvbaton.protocol.messages import Endpoint
from kvbaton.state_layout import StateLayout, page_bytes


class Copy(NamedTuple):
    """Both offsets count bytes from the start of their pools."""

    remote_offset: int
    local_offset: int
    size: int


class _PagedState(NamedTuple):
    """One rank's part of a state."""

    first_byte: int  # these two count within the state of all ranks
    end_byte: int
    block_bytes: int

    def locate(self, byte: int) -> tuple[int, int]:
        """Returns the number of the byte's page, and its offset in that."""
        return divmod(byte - self.first_byte, page_bytes(self.block_bytes))

    def page_start(self, page: int) -> int:
        return self.first_byte + page * page_bytes(self.block_bytes)


@dataclass(frozen=True)
class StateReads:
    """Plans one rank's reads of states. The source may have any number of ranks."""

    layout: StateLayout
    rank: int
    num_ranks: int
    kv_head_bytes: int  # of one KV head in one block, which is the same on all ranks of both
    num_kv_heads: int  # that this rank holds

    def is_whole(self, read: Read) -> bool:
        """Whether the source has leased enough blocks for a state. If not, nothing can be read."""
        num_pages = len(read.remote_state)
        parts = self._parts_of(read.source)
        return all(part.page_start(num_pages) >= part.end_byte for _, part in parts)

    def copies(self, read: Read) -> list[tuple[Endpoint, list[Copy]]]:
        """Returns the source's pools that this rank must read, each with what to copy from it."""
        own = self._part(self.rank, self.num_ranks, self.num_kv_heads)
        first = own.page_start(read.first_state_page)
        end = min(own.end_byte, own.page_start(read.first_state_page + len(read.state_blocks)))
        found = []
        for pool, remote in self._parts_of(read.source):
            shared = range(max(first, remote.first_byte), min(end, remote.end_byte))
            if shared:
                found.append((pool, list(_divide(shared, remote, own, read))))
        return found

    def _parts_of(self, source: Endpoint) -> Iterator[tuple[Endpoint, _PagedState]]:
        pools = (source, *source.followers)
        for rank, pool in enumerate(pools):
            yield pool, self._part(rank, len(pools), len(range(*pool.heads)))

    def _part(self, rank: int, num_ranks: int, num_kv_heads: int) -> _PagedState:
        heads = self.layout.heads_of(rank, num_ranks)
        return _PagedState(
            first_byte=heads.start * self.layout.head_bytes,
            end_byte=heads.stop * self.layout.head_bytes,
            block_bytes=num_kv_heads * self.kv_head_bytes,
        )


def _divide(wanted: range, remote: _PagedState, own: _PagedState, read: Read) -> Iterator[Copy]:
    """Cuts the bytes wherever a page ends on either side."""
    byte = wanted.start
    while byte < wanted.stop:
        remote_page, remote_offset = remote.locate(byte)
        own_page, own_offset = own.locate(byte)
        end = min(wanted.stop, remote.page_start(remote_page + 1), own.page_start(own_page + 1))
        remote_block = read.remote_state[remote_page]
        own_block = read.state_blocks[own_page - read.first_state_page]
        yield Copy(
            remote_offset=remote_block * remote.block_bytes + remote_offset,
            local_offset=own_block * own.block_bytes + own_offset,
            size=end - byte,
        )
        byte = end
