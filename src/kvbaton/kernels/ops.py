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


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Generic[T]):
    out: T


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding(Op[T]):
    """Looks up each token's row of `table`."""

    table: Matrix[T]
    # If this is given, the table begins at that token, and tokens outside the table give zeros.
    first_token: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class RotaryTable(Op[T]):
    """Writes the cosines and then the sines of `position * frequencies`, each times `scale`."""

    frequencies: T
    scale: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Op[T]):
    """Computes `norm(x) @ weight.T + bias`.

    For a gated matrix it computes `silu(gate) * up` of that product, and there is no bias.
    """

    x: T
    weight: Matrix[T]
    norm: RmsNorm[T] | None = None
    bias: T | None = None
    accumulate: bool = False  # add the result to `out`, as a residual connection does
    logits_only: bool = False  # take only those rows of `x` that the batch's `logits_indices` name


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Op[T]):
    """Rotates queries and keys, writes keys and values to the cache, and attends to the cache.

    A row of `qkv` has all query heads, then the key heads, then the value heads. It may be
    overwritten. `kv_cache` is one layer of the pool, as `KvLayout.layer_of` gives it.
    """

    qkv: T
    # From a RotaryTable. If it is narrower than a head, only that many of a head's first values
    # are rotated: value i of the first half of those pairs with value i of the second half.
    cos_sin: T
    kv_cache: T
    # Each query head and each key head is normalised before its rotation. Give both or neither.
    query_norm: RmsNorm[T] | None = None
    key_norm: RmsNorm[T] | None = None
    window: int | None = None  # a token sees only this many keys, its own included
    # An FP8 cache has these, as [keys or values, KV head], and no other has. It holds each key and
    # value divided by its scale, limited to 448 either way, and rounded to the nearest E4M3 number.
    kv_scales: T | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsGateUp(Op[T]):
    """Routes each token to `top_k` experts, and computes their `silu(gate) * up` for `norm(x)`.

    Of equal router logits, the expert with the lower number wins. `out` gets `top_k` rows for each
    token, in an order that only the router logits decide.
    """

    x: T
    norm: RmsNorm[T]
    router_logits: T
    weight: Matrix[T]
    top_k: int
    # The experts' weights are a softmax over the chosen ones if this is true, and else over all.
    renormalize: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsDown(Op[T]):
    """Multiplies by the experts' down projections, and adds their weighted sum to `out`.

    `x` is the result of the latest ExpertsGateUp, which must have had the same routing.
    """

    x: T
    router_logits: T
    weight: Matrix[T]
    top_k: int
    renormalize: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class HostCall(Op[T]):
    """Lets a Python function write to `out`. The ranks' all-gathers are such calls.

    `action` gets the number of rows, which may include padding, and is not called if there are
    none. On a GPU it may only queue work, since it is recorded into a CUDA graph.
    """

    action: Callable[[int], None]
    logits_only: bool = False  # count the batch's `logits_indices`, and not its tokens
