"""The operations of DeepSeek Sparse Attention (DSA). They keep the rules at the top of ops.py.

An indexer gives every earlier token a cheap score, and chooses the best `top_k`. Latent attention
then reads only those tokens' keys. Several layers may attend to the choice of one indexer.
"""

from dataclasses import dataclass

from kvbaton.kernels.ops import CacheOp, LatentAttention, T

MAX_GPU_SCORES = 64 << 20  # a GPU scores as many rows at a time as this many float32 hold


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexer(CacheOp[T]):
    """Caches each token's index key, and writes the positions that the token is to attend to.

    The index key is `layer_norm(key)` with its first values rotated. `kv_cache` has one head and
    only keys, as a latent cache has, and an FP8 cache stores them with the keys' scale. The first
    values of each head of `queries` are rotated in the same way.

    A token scores its own key and every earlier one, as they lie in the cache, with the sum over
    heads of `head_weight * relu(query @ key)`. Positive factors that all of a token's scores share
    are left out, since they would not change the choice. The order of the sums is fixed, so a score
    has the same bits in any batch. Every rank computes all heads.

    `out` is int32 with `top_k` columns. A row gets the positions of its `top_k` highest scores, in
    rising order of position. Every tie goes to the lower position, and -0.0 ties with 0.0. A NaN
    passes through the ReLU, and a NaN score counts as infinity, so a broken key is not hidden.

    A token with at most `top_k` keys attends to them all. Its key is cached, but nothing is scored,
    and its row of `out` is left undefined.
    """

    queries: T  # for each head, as many values as a key; they may be overwritten
    key: T
    head_weights: T  # a column for each head; they may be negative
    # The layer norm subtracts the mean, divides by `sqrt(variance + epsilon)`, and applies these.
    norm_weight: T
    norm_bias: T
    epsilon: float
    cos_sin: T  # from a RotaryTable, as wide as what is rotated
    interleaved: bool  # as in LatentAttention


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseLatentAttention(LatentAttention[T]):
    """Latent attention to only those keys that an Indexer chose, in order of position.

    Every token's key is cached, but no result depends on a key that was not chosen, even if that is
    NaN. A token with no more keys than `chosen` has columns attends to them all, and does not read
    its row of `chosen`.
    """

    chosen: T  # an Indexer's `out`, of this layer or of an earlier one
