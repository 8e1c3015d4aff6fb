"""Finds a place in a row's ranking of tokens without sorting the vocabulary.

Tokens rank by logit, then id, which one integer key holds. Their masses are integers, so no order
of addition can change a sum. A histogram finds the bucket that holds the place, and bisection the
token in it.
"""

import triton
import triton.language as tl

BUCKETS = tl.constexpr(1024)
NO_KEY = tl.constexpr(-(1 << 60))
_ID_BITS = tl.constexpr(24)
_LAST_ID = tl.constexpr((1 << 24) - 1)
_BUCKETS_PER_NAT = tl.constexpr(36.0)
_FULL_MASS = tl.constexpr(2.0**40)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def ordered_bits(x: tl.tensor) -> tl.tensor:
    """Returns an int32 that has the order of the float32 `x`, in which -0 ties with 0."""
    return _flip(tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True))


@triton.jit
def key_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (ordered_bits(logit).to(tl.int64) << _ID_BITS) | (token ^ _LAST_ID)


@triton.jit
def token_of(key: tl.tensor) -> tl.tensor:
    return ((key & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def logit_of(key: tl.tensor) -> tl.tensor:
    return _flip((key >> _ID_BITS).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def weigh(logit: tl.tensor, curve: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A token's mass and bucket. `curve` is the best logit, 1 / temperature and min-p."""
    best, inv_temperature, min_p = curve
    gap = (best - logit) * inv_temperature
    weight = tl.exp(-gap)
    bucket = gap * _BUCKETS_PER_NAT
    mass = tl.where(weight >= min_p, weight * _FULL_MASS, 0.0).to(tl.int64)
    return mass, tl.where(bucket < BUCKETS - 1, bucket, BUCKETS - 1).to(tl.int32)


@triton.jit
def _split(
    members: tl.tensor, size: tl.tensor, pivot: tl.tensor, curve: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The count and mass of the keys from `pivot` up, and the nearest key on each side of it."""
    counts = tl.zeros((BLOCK,), tl.int64)
    masses = tl.zeros((BLOCK,), tl.int64)
    above = tl.full((BLOCK,), -NO_KEY, tl.int64)
    below = tl.full((BLOCK,), NO_KEY, tl.int64)
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        keys = tl.load(members + at, at < size, NO_KEY)
        ahead = keys >= pivot
        mass, _ = weigh(logit_of(keys), curve)
        counts += ahead.to(tl.int64)
        masses += tl.where(ahead, mass, 0)
        above = tl.where(ahead, tl.minimum(above, keys), above)
        below = tl.where(ahead, below, tl.maximum(below, keys))
    return tl.sum(counts), tl.sum(masses), tl.min(above), tl.max(below)


@triton.jit
def find(
    logits: tl.tensor, histogram: tl.tensor, members: tl.tensor, curve: tl.tensor,
    count: tl.tensor, wanted: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first token with `count` tokens or `wanted` mass up to it, and the mass up to it."""
    ids = tl.arange(0, BUCKETS)
    masses = tl.load(histogram + ids)
    counts = tl.load(histogram + BUCKETS + ids)
    passed = (tl.cumsum(masses, 0) < wanted) & (tl.cumsum(counts, 0) < count)
    bucket = tl.sum(passed.to(tl.int32))
    before = tl.sum(tl.where(passed, masses, 0))
    count -= tl.sum(tl.where(passed, counts, 0))

    size = 0
    tl.debug_barrier()  # an earlier search may still be reading `members`
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = tl.load(logits + tokens, tokens < VOCAB, float("-inf"))
        mass, buckets = weigh(values, curve)
        mine = ((buckets == bucket) & (mass > 0)).to(tl.int32)
        found = tl.sum(mine)
        if found > 0:
            tl.store(members + size + tl.cumsum(mine, 0) - 1, key_of(values, tokens), mine > 0)
        size += found
    tl.debug_barrier()

    _, upto, low, _ = _split(members, size, NO_KEY + 1, curve, BUCKETS)
    _, _, _, high = _split(members, size, -NO_KEY, curve, BUCKETS)
    while low < high:
        ahead, reached, above, below = _split(members, size, (low + high + 1) >> 1, curve, BUCKETS)
        if (ahead >= count) | (before + reached >= wanted):
            low = above
            upto = reached
        else:
            high = below
    return token_of(low), before + upto
