"""Which prefixes are found again, and which blocks are evicted first."""

import pytest

from kvbaton.core.blocks import BlockPool
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.protocol.record import BLOCK_TOKENS as B
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene


def cached_after(first, second, salts=("", "")):
    world, router = scene("mixed")
    for tokens, salt in zip((first, second), salts, strict=True):
        seq = router.submit(tokens, salt, max_tokens=2)
        world.finish()
        assert_exact(seq)
    return seq.cached_tokens


def test_only_the_same_prefix_under_the_same_salt_is_a_hit():
    a, b, tail = prompt(B, 1), prompt(B, 2), prompt(B + 1)
    assert cached_after(a + tail, a + tail) == 2 * B
    assert cached_after(a + b, a + b) == B  # the last token is always computed
    assert cached_after(a + tail, a + b + tail) == B
    assert cached_after(a + tail, b + tail) == 0
    assert cached_after(a + tail, a + tail, ("x", "x")) == 2 * B
    assert cached_after(a + tail, a + tail, ("x", "y")) == 0
    assert cached_after(a + tail, a + tail, ("", "\0")) == 0


@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B])
def test_a_destination_reads_only_what_its_cache_lacks(length):
    world, router = scene("prefill", "decode")
    moved = []
    for _ in range(2):
        seq = router.submit(prompt(length), max_tokens=3)
        world.finish()
        assert_exact(seq)
        moved.append(world.total("kv_transfer_bytes") // 1000 - sum(moved))
    assert moved == [-(-length // B), 1]
    assert_moved(world, 2)


def test_a_prompt_abandoned_midway_leaves_only_its_computed_blocks():
    world, router = scene("mixed", budget=B + 3, overlap=False)
    seq = router.submit(prompt(6 * B), max_tokens=3)
    world.run_until(lambda: world.total("steps") == 1)
    router.cancel(seq)
    world.finish()
    again = router.submit(prompt(6 * B), max_tokens=3)
    world.finish()
    assert again.cached_tokens == B
    assert_exact(again)


def test_siblings_compute_their_prompt_once():
    world, router = scene("mixed", budget=500)
    siblings = [router.submit(prompt(4 * B + 1), max_tokens=1, choice=i) for i in range(4)]
    world.finish()
    assert_exact(*siblings)
    assert world.total("computed_tokens") == 4 * B + 4


def test_eviction_takes_the_end_of_the_least_recent_prefix():
    cache = PrefixCache()
    pool = BlockPool(4, cache)
    for name in (b"a", b"b"):
        blocks = pool.allocate(2)
        for index, block in enumerate(blocks):
            cache.add(0, [block], [name + bytes([index])], 0)
        pool.release(blocks)
    assert pool.allocate(4, cache.find(0, [b"b\0"])) is None
    pool.allocate(1)
    assert [len(cache.find(0, [name + b"\0", name + b"\1"])) for name in (b"a", b"b")] == [1, 2]
