"""The operations that a forward pass is made of. Each is plain data: operands and settings.

An operation is generic in its operands. In a model's graph they are symbols, which name a weight or
an activation. The executor replaces each symbol with a tensor, and a back end then lowers the
operation to its own kernels. Nothing here imports torch, so that a router can read a graph too.

Every operation keeps these rules.

- A buffer has one row for each token of the batch, and may have unused rows after those.
- A row's result does not depend on the other rows, on the tiles or on the number of threads.
- The operation writes to `out`. With several ranks, `out` holds only this rank's columns, while
  inputs hold all columns. So an elementwise operation has no input, and changes `out` in place.
- An operation that writes logits has a field `logits_only`. If that is true, `out` has a row for
  each of the batch's `logits_indices`, and not for each token.
- Vectors and buffers are float32, except where `Backend.operand_dtype` applies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvbaton.kernels.formats import WeightFormat

T = TypeVar("T")  # a tensor, or in a graph the symbol that stands for one


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix(Generic[T]):
    """The weights of a matrix multiplication, with one row for each output.

    A gated matrix has `num_outputs` gate rows, and then as many up rows. With several experts, each
    has a whole such matrix, and their rows follow one another.
    """

    storage: T  # packed in a way that only the back end which made it knows
    num_outputs: int
    num_inputs: int
    gated: bool = False
    num_experts: int = 1
    # A graph leaves these two to the checkpoint and the worker's options. If the matrix has a
    # format, it is quantised, and `dtype` is only the type of the model's other matrices.
    dtype: str = "auto"
    format: WeightFormat | None = None

    @property
    def rows_per_expert(self) -> int:
        return 2 * self.num_outputs if self.gated else self.num_outputs


@dataclass(frozen=True, eq=False)
class RmsNorm(Generic[T]):
    """An RMS norm. It is no operation by itself, but is fused into the one that reads it."""

    weight: T
    epsilon: float


LORA_BLOCK = 16  # an adapter's ranks and outputs are padded with zeros to a multiple of this
MAX_LORA_RANK = 256
LORA_SPLITS = 4  # on a GPU, the inputs of a plain matrix's update are summed in this many runs


@dataclass(frozen=True, eq=False, kw_only=True)
class Lora(Generic[T]):
    """Where to find the resident adapters' low-rank updates of one matrix.

    A row that has an adapter gets `up @ (scale * down @ x)` added to its product with the matrix,
    before any bias or gate. Any other row keeps the bits that it would have without adapters.

    Each expert of the matrix has the same parts, such as q, k and v, and each part has an update of
    its own. `table[slot, first_entry + expert * len(part_sizes) + part]` has four int32 for it:

    - where `down` starts in `values`, as [block of ranks, input, rank in the block];
    - where `up` starts, as [block of outputs, rank, output in the block];
    - the number of blocks of ranks, which is 0 if the adapter leaves this part as it is;
    - the bits of the float32 `scale`.

    The two starts are counted in runs of LORA_BLOCK values. With `in_pairs`, two consecutive inputs
    of `down`, or ranks of `up`, lie side by side, and what they multiply is rounded to bfloat16.
    """

    values: T  # of all resident adapters, in the type of the model's matrices
    table: T
    first_entry: int
    part_sizes: tuple[int, ...]  # in rows of the matrix
    in_pairs: bool = False  # only if the back end asks for it


@dataclass(frozen=True, kw_only=True)
class Glu:
    """How a gated matrix's gates and ups make its result. The defaults give `silu(gate) * up`.

    With a limit, a gate is first clamped from above, and an up on both sides. The result is then
    `gate * sigmoid(alpha * gate + cubic * gate**3) * (up + up_offset)`.
    """

    alpha: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float | None = None


SWIGLU = Glu()
# GELU's tanh approximation, since 1 + tanh(x) is 2 * sigmoid(2 * x).
GEGLU = Glu(alpha=2 * math.sqrt(2 / math.pi), cubic=2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Generic[T]):
    """One part of a forward pass, which keeps the rules at the top of this file."""

    out: T


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection(Op[T]):
    """An operation that multiplies by a matrix, which an adapter can update."""

    weight: Matrix[T]
    lora: Lora[T] | None = None  # a graph leaves this to the executor


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding(Op[T]):
    """Looks up each token's row of `table`."""

    table: Matrix[T]
    # If this is given, the table begins at that token, and tokens outside the table give zeros.
    first_token: int | None = None
    scale: float = 1.0  # multiplies the rows


@dataclass(frozen=True, eq=False, kw_only=True)
class RotaryTable(Op[T]):
    """Writes the cosines and then the sines of `position * frequencies`, each times `scale`."""

    frequencies: T
    scale: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Projection[T]):
    """Computes `norm(x) @ weight.T + bias`.

    For a gated matrix it computes `glu` of that product. With `squared_relu`, whose matrix is not
    gated, it computes `relu(product) ** 2`. Neither of the two has a bias.
    """

    x: T
    norm: RmsNorm[T] | None = None
    bias: T | None = None
    glu: Glu = SWIGLU
    squared_relu: bool = False
    accumulate: bool = False  # add the result to `out`, as a residual connection does
    logits_only: bool = False  # take only those rows of `x` that the batch's `logits_indices` name


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadLinear(Projection[T]):
    """Multiplies each head of `x` by a matrix of its own: `weight` has an expert for each head.

    The heads share the columns of `x` equally, and a head's inputs are its first columns. `x` may
    be float32 or an operand. The matrix is not gated, and has no format.
    """

    x: T


@dataclass(frozen=True, eq=False, kw_only=True)
class AddNorm(Op[T]):
    """Adds `norm(x)` to `out`, which has all columns on every rank."""

    x: T
    norm: RmsNorm[T]


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitGates(Op[T]):
    """Takes apart a projection to queries, keys and values in which a gate follows each query head.

    `out` gets all but the gates, as `Attention` reads them. It writes `gates` too. All three
    buffers have only this rank's heads.
    """

    x: T
    gates: T
    head_dim: int


@dataclass(frozen=True, eq=False, kw_only=True)
class SigmoidGate(Op[T]):
    """Multiplies `out` by `sigmoid(gate)` in place. `out` may be float32 or an operand."""

    gate: T  # with the columns of `out`, or with one column for all of them


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadSquares(Op[T]):
    """Writes two sums of squares for each query head of `qkv`: its own, and its key head's.

    They are all that ranks must exchange for an RMS norm over all heads. See `Attention`.
    """

    qkv: T
    head_dim: int


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheOp(Op[T]):
    """An operation that writes one layer of the KV pool, and reads it."""

    kv_cache: T  # as `KvLayout.layer_of` gives it
    # An FP8 cache has these, as [keys or values, KV head], and no other has. It holds each key and
    # value divided by its scale, limited to 448 either way, and rounded to the nearest E4M3 number.
    kv_scales: T | None = None
    # The layer's blocks are `span.blocks[cache_group::num_cache_groups]`.
    cache_group: int = 0
    num_cache_groups: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(CacheOp[T]):
    """Rotates queries and keys, writes keys and values to the cache, and attends to the cache.

    A row of `qkv` has all query heads, then the key heads, then the value heads. It may be
    overwritten. A block that lies wholly before the window of a span's first token may belong to
    another sequence by now, so no result may depend on what it holds, even if that is NaN.
    """

    qkv: T
    # From a RotaryTable. If it is narrower than a head, only that many of a head's first values
    # are rotated: value i of the first half of those pairs with value i of the second half.
    # With None, nothing is rotated.
    cos_sin: T | None
    # Each query head and each key head is normalised before its rotation. Give both or neither.
    query_norm: RmsNorm[T] | None = None
    key_norm: RmsNorm[T] | None = None
    # From the HeadSquares of all ranks. With it the two norms span all of the model's heads, and
    # their weights have a run for each of this rank's heads. The queries' mean square is the mean
    # of its even columns over the head size, and the keys' is that of its odd columns.
    head_squares: T | None = None
    window: int | None = None  # a token sees only this many keys, its own included
    scale: float | None = None  # of the scores; by default, 1 over the root of the head size
    sinks: T | None = None  # by query head: one more score in each softmax, which has no value


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentAttention(CacheOp[T]):
    """Multi-head latent attention (MLA) in its absorbed form, for prompts and decoding alike.

    A token's one key is `norm(latent)` followed by its rotated values, and the first part is also
    its value. Only the key is cached, with the keys' scale if the cache is FP8. A head's query is
    its part of `absorbed` followed by its rotated values. `out` has a latent for each head.
    """

    absorbed: T  # for each head, as many values as a latent; float32 or an operand
    queries: T  # each head's last values are to be rotated, and the others are not read
    latent: T  # the latent, and then the key's values that are to be rotated
    norm: RmsNorm[T]  # of the latent
    cos_sin: T  # from a RotaryTable, as wide as what is rotated
    # Values 2i and 2i + 1 are a pair if this is true, and else pairs are as in Attention. Either
    # way, the result has the pairs' first values and then their second ones.
    interleaved: bool
    scale: float  # of the scores
    # If these are given, the scores are also multiplied by number `position // positions_per_scale`
    # of them, or by the last for a position beyond them.
    position_scales: T | None = None
    positions_per_scale: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsOp(Op[T]):
    """A part of a mixture of experts. All parts of one mixture must be given the same routing.

    A token's scores are the sigmoids of its router logits, or else their softmax. It chooses the
    `top_k` experts with the highest score plus bias, best first. If there are groups, only the
    `top_groups` with the highest sum of their best two take part. Every tie goes to the lower
    number. An expert's weight is its score, over the sum of the chosen scores if `renormalize` is
    true, times `scaling`.
    """

    router_logits: T  # a column for each of the model's experts
    top_k: int
    renormalize: bool
    sigmoid: bool = False
    correction_bias: T | None = None
    num_groups: int = 1  # of consecutive experts
    top_groups: int = 1
    scaling: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsGateUp(Projection[T], ExpertsOp[T]):
    """Computes `glu(norm(x) @ weight.T + bias)` for each token and each expert that it chose.

    With `squared_relu`, the matrix is not gated, and `relu(...) ** 2` takes the place of `glu`.

    `out` gets `top_k` rows for each token, in an order that only the routing decides. If `weight`
    has only some of the experts, the rows of the others are left undefined.
    """

    x: T
    norm: RmsNorm[T] | None  # without one, `x` may be an operand
    bias: T | None = None  # a value for each row of `weight`
    glu: Glu = SWIGLU
    squared_relu: bool = False
    first_expert: int = 0  # of those in `weight`


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsDown(Projection[T], ExpertsOp[T]):
    """Multiplies by the experts' down projections, and adds their weighted sum to `out`.

    `x` is the result of the latest ExpertsGateUp. `weight` has all experts.
    """

    x: T
    bias: T | None = None  # a value for each row of `weight`
    accumulate: bool = True  # if this is false, the sum replaces `out`, which may be an operand


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsResults(Projection[T], ExpertsOp[T]):
    """The first half of ExpertsDown, for a rank that has only some of the experts, but whole.

    Row `token * top_k + i` of `out` gets the unweighted result of the token's choice i, or all
    zero bits if `weight` lacks that expert.
    """

    x: T
    bias: T | None = None
    first_expert: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsSum(ExpertsOp[T]):
    """The second half of ExpertsDown, with the same bits: adds the weighted results to `out`."""

    results: T  # the ExpertsResults of all ranks, but only the columns that `out` has
    accumulate: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class HostCall(Op[T]):
    """Lets a Python function write to `out`. The ranks' all-gathers are such calls.

    `action` gets the number of rows, which may include padding, and is not called if there are
    none. On a GPU it may only queue work, since it is recorded into a CUDA graph.
    """

    action: Callable[[int], None]
    logits_only: bool = False  # count the batch's `logits_indices`, and not its tokens
