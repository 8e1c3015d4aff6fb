"""A recurrent state arrives whole, whatever the ranks of the two workers."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvbaton.core.actions import Read
from kvbaton.protocol.messages import Endpoint
from kvbaton.state_layout import RUN_BYTES, STATE_RUN, StateLayout, page_bytes
from kvbaton.transport.state_reads import StateReads

LAYOUT = StateLayout(num_heads=7, layer_sizes=(STATE_RUN, 3 * STATE_RUN))
STATE = np.random.default_rng(0).integers(1, 256, LAYOUT.num_bytes, dtype=np.uint8)


class Worker:
    """`kv_heads` counts those of each rank. Its state lies in shuffled blocks."""

    def __init__(self, kv_heads, kv_head_bytes):
        self.kv_heads, self.kv_head_bytes = kv_heads, kv_head_bytes
        sizes = [count * kv_head_bytes for count in kv_heads]
        pages = max(LAYOUT.num_blocks(rank, len(sizes), size) for rank, size in enumerate(sizes))
        self.blocks = random.Random(pages).sample(range(2 * pages), pages)
        self.pools = [np.zeros((2 * pages, size), np.uint8) for size in sizes]
        first, *others = (
            Endpoint(str(rank), b"", 0, 2 * pages, heads=(0, count))
            for rank, count in enumerate(kv_heads)
        )
        self.endpoint = replace(first, followers=tuple(others))

    def with_state(self):
        for rank, pool in enumerate(self.pools):
            heads = LAYOUT.heads_of(rank, len(self.pools))
            own = STATE.reshape(LAYOUT.num_heads, -1)[heads.start : heads.stop].reshape(-1)
            pages = np.zeros((len(self.blocks), page_bytes(pool.shape[1])), np.uint8)
            pages.reshape(-1)[: len(own)] = own
            pool[self.blocks, : pages.shape[1]] = pages
        return self

    def reads_of(self, rank):
        return StateReads(LAYOUT, rank, len(self.pools), self.kv_head_bytes, self.kv_heads[rank])


ranks = st.lists(st.integers(1, 3), min_size=1, max_size=7)


@given(ranks, ranks, st.integers(RUN_BYTES, 5 * RUN_BYTES), st.integers(1, 30))
def test_every_byte_arrives_and_each_read_writes_only_its_own_blocks(
    source_heads, own_heads, kv_head_bytes, pages_per_read
):
    source, own = Worker(source_heads, kv_head_bytes).with_state(), Worker(own_heads, kv_head_bytes)
    for first in range(0, len(own.blocks), pages_per_read):
        blocks = own.blocks[first : first + pages_per_read]
        read = Read(0, source.endpoint, [], [], source.blocks, blocks, first)
        for rank, pool in enumerate(own.pools):
            assert own.reads_of(rank).is_whole(read)
            for endpoint, copies in own.reads_of(rank).copies(read):
                remote = source.pools[int(endpoint.name)].reshape(-1)
                for remote_at, own_at, size in copies:
                    assert own_at // pool.shape[1] == (own_at + size - 1) // pool.shape[1]
                    assert own_at // pool.shape[1] in blocks
                    pool.reshape(-1)[own_at : own_at + size] = remote[remote_at : remote_at + size]
    expected = Worker(own_heads, kv_head_bytes).with_state()
    assert all(map(np.array_equal, own.pools, expected.pools))


def test_a_lease_that_lacks_a_page_is_not_read():
    source, own = Worker([2, 1], 1000), Worker([3], 1000)
    read = Read(0, source.endpoint, [], [], source.blocks[:-1], own.blocks)
    assert not own.reads_of(0).is_whole(read)
