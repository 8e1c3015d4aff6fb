"""The sampler's kernels, in the order in which they run. Each has a row of logits, or a chunk.

Those of `penalties.py` run between `add_bias` and `scan`.
"""

import triton
import triton.language as tl

from kvbaton.kernels.cuda import ranking
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.ranking import BUCKETS, NO_KEY

# The places in a row of `settings`, which is float64.
INV_TEMPERATURE = tl.constexpr(0)
TOP_K = tl.constexpr(1)
TOP_P = tl.constexpr(2)
MIN_P = tl.constexpr(3)
UNIFORM = tl.constexpr(4)
LOGPROBS = tl.constexpr(5)
REPETITION = tl.constexpr(6)
FREQUENCY = tl.constexpr(7)
PRESENCE = tl.constexpr(8)
BIAS_AT = tl.constexpr(9)  # this and the next are offsets into `biases`
BIAS_END = tl.constexpr(10)
SETTINGS = tl.constexpr(11)  # the length of a row
# A row of `results` has this many pairs of a token and its logprob: the sample, then the best.
TOP = tl.constexpr(32)


@triton.jit
def add_bias(
    settings: tl.tensor, biases: tl.tensor, adjusted: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    own = settings + row * SETTINGS
    end = tl.load(own + BIAS_END).to(tl.int32)
    for first in range(tl.load(own + BIAS_AT).to(tl.int32), end, 2 * BLOCK):
        at = first + 2 * tl.arange(0, BLOCK)  # a token, then its bias; no token comes twice
        target = adjusted + row * VOCAB + tl.load(biases + at, at < end, 0)
        bias = tl.load(biases + at + 1, at < end, 0).to(tl.float32, bitcast=True)
        tl.store(target, tl.load(target, at < end, 0.0) + bias, at < end)


@triton.jit
def scan(
    settings: tl.tensor, logits: tl.tensor, adjusted: tl.tensor, sums: tl.tensor, keys: tl.tensor,
    histograms: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk's softmax terms, and its keys: the best adjusted one, then the best as given."""
    pdl_wait(PDL)
    row = tl.program_id(1).to(tl.int64)
    chunk = tl.program_id(0)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    place = row * CHUNKS + chunk
    inside = tokens < VOCAB
    values = tl.load(logits + row * VOCAB + tokens, inside, float("-inf"))
    best = tl.max(values)
    terms = tl.exp(values - best) + tl.where(inside, values * 0.0, 0.0)  # NaN unless finite
    tl.store(sums + 2 * place, best)
    tl.store(sums + 2 * place + 1, tl.sum(terms))

    changed = tl.load(adjusted + row * VOCAB + tokens, inside, float("-inf"))
    tl.store(keys + place * TOP, tl.max(tl.where(inside, ranking.key_of(changed, tokens), NO_KEY)))
    left = tl.where(inside, ranking.key_of(values, tokens), NO_KEY)
    for rank in range(tl.load(settings + row * SETTINGS + LOGPROBS).to(tl.int32)):
        key = tl.max(left)
        tl.store(keys + place * TOP + 1 + rank, key)
        left = tl.where(left == key, NO_KEY, left)
    if chunk == 0:
        tl.store(histograms + row * 2 * BUCKETS + tl.arange(0, 2 * BUCKETS), 0)


@triton.jit
def _best_key(keys: tl.tensor, USED: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, CHUNKS)
    return tl.max(tl.load(keys + chunks * TOP, chunks < USED, NO_KEY))


@triton.jit
def _curve(own: tl.tensor, best_key: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    inv_temperature = tl.load(own + INV_TEMPERATURE).to(tl.float32)
    min_p = tl.load(own + MIN_P).to(tl.float32)
    return ranking.logit_of(best_key), inv_temperature, min_p


@triton.jit
def count(
    settings: tl.tensor, adjusted: tl.tensor, keys: tl.tensor, histograms: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a chunk to its row's histogram: masses, and for top-k also counts."""
    pdl_wait(PDL)
    row = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    own = settings + row * SETTINGS
    histogram = histograms + row * 2 * BUCKETS
    if tl.load(own + INV_TEMPERATURE) > 0:
        best_key = _best_key(keys + row * CHUNKS * TOP, (VOCAB + CHUNK - 1) // CHUNK, CHUNKS)
        values = tl.load(adjusted + row * VOCAB + tokens, tokens < VOCAB, float("-inf"))
        mass, bucket = ranking.weigh(values, _curve(own, best_key))
        tl.atomic_add(histogram + bucket, mass, mass > 0, sem="relaxed")
        if tl.load(own + TOP_K) > 0:
            ones = tl.full((CHUNK,), 1, tl.int64)
            tl.atomic_add(histogram + BUCKETS + bucket, ones, mass > 0, sem="relaxed")


@triton.jit
def _draw(
    own: tl.tensor, logits: tl.tensor, histogram: tl.tensor, members: tl.tensor,
    best_key: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    curve = _curve(own, best_key)
    token = ranking.token_of(best_key)
    kept = tl.sum(tl.load(histogram + tl.arange(0, BUCKETS)))
    for stage in range(3):  # top-k, top-p, the draw itself
        limit = tl.where(stage == 0, tl.load(own + TOP_K).to(tl.int64), VOCAB + 1)
        share = tl.where(stage == 0, 1.0, tl.load(own + tl.where(stage == 1, TOP_P, UNIFORM)))
        if (limit > 0) & ((limit <= VOCAB) | (share < 1)):
            wanted = tl.minimum(kept, (share * kept.to(tl.float64)).to(tl.int64) + 1)
            token, kept = ranking.find(
                logits, histogram, members, curve, limit, wanted, VOCAB, BLOCK
            )
    return token


@triton.jit
def choose(
    settings: tl.tensor, logits: tl.tensor, adjusted: tl.tensor, sums: tl.tensor, keys: tl.tensor,
    histograms: tl.tensor, members: tl.tensor, sampled: tl.tensor, results: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, CHUNKS)
    own = settings + row * SETTINGS
    keys += row * CHUNKS * TOP
    results += row * 2 * TOP
    used = chunks * CHUNK < VOCAB
    bests = tl.load(sums + 2 * (row * CHUNKS + chunks), used, float("-inf"))
    terms = tl.load(sums + 2 * (row * CHUNKS + chunks) + 1, used, 0.0)
    best = tl.max(bests)
    log_total = tl.log(tl.sum(terms * tl.exp(bests - best)))
    finite = log_total == log_total

    best_key = _best_key(keys, (VOCAB + CHUNK - 1) // CHUNK, CHUNKS)
    token = ranking.token_of(best_key)
    # A bias can rule out every token; then there is nothing to rank.
    if finite & (tl.load(own + INV_TEMPERATURE) > 0) & (ranking.logit_of(best_key) > float("-inf")):
        histogram = histograms + row * 2 * BUCKETS
        token = _draw(
            own,
            adjusted + row * VOCAB,
            histogram,
            members + row * VOCAB,
            best_key,
            VOCAB,
            2 * CHUNK,
        )
    tl.store(sampled + row, token)
    tl.store(results, tl.where(finite, token, -1))
    logprob = tl.minimum(tl.load(logits + row * VOCAB + token) - best - log_total, 0.0)
    tl.store(results + 1, logprob.to(tl.int32, bitcast=True))

    wanted = tl.load(own + LOGPROBS).to(tl.int32)
    ranks = tl.arange(0, TOP)[None, :]
    left = tl.load(
        keys + chunks[:, None] * TOP + 1 + ranks, used[:, None] & (ranks < wanted), NO_KEY
    )
    for rank in range(wanted):
        key = tl.max(left)
        logprob = tl.minimum(ranking.logit_of(key) - best - log_total, 0.0)
        tl.store(results + 2 * rank + 2, ranking.token_of(key))
        tl.store(results + 2 * rank + 3, logprob.to(tl.int32, bitcast=True))
        left = tl.where(left == key, NO_KEY, left)
