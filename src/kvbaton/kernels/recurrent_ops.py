"""The operations of recurrent layers. They keep the rules at the top of `ops.py`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.kernels.ops import Op, RmsNorm, T
from kvbaton.kernels.padding import round_up
from kvbaton.state_layout import STATE_RUN

L2_NORM_EPSILON = 1e-6  # of a gated delta net's queries and keys
VALUE_TILE = 16  # a state has room for a multiple of this many values in each value head


@dataclass(frozen=True, eq=False, kw_only=True)
class RecurrentOp(Op[T]):
    """An operation that carries a state from each token of a sequence to the next.

    It is the token-by-token float32 recurrence, for prompts and decoding alike, so its bits do not
    depend on where a span begins or ends. Each span has a `SpanState` in the batch, which says
    where its state is read and written.

    Value `i` of this rank's state head `h` is number `n = h * state_stride + state_offset + i` of
    the sequence's state. That is `state[blocks[n // page], n % page]`, where `page` is the width of
    `state`. The stride, the offset and the page are multiples of STATE_RUN. The order of a head's
    values belongs to the back end.
    """

    state: T  # the whole KV pool as float32 [block, page]; its rows need not be contiguous
    # A graph leaves these two to the executor.
    state_offset: int = 0
    state_stride: int = 0


@dataclass(frozen=True, kw_only=True)
class StateHead:
    """The sizes of one state head: a query, a key, and the value heads that share those two.

    In Mamba-2's words it is a group. The query is C, the key is B, and the values are x.
    """

    key_dim: int  # of the query too; Mamba-2's state size
    value_dim: int  # of one value head
    num_value_heads: int
    conv_size: int  # the convolution sees this many tokens, the token's own included

    @property
    def num_values(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def num_channels(self) -> int:
        """Counts those of the convolution."""
        return 2 * self.key_dim + self.num_values

    @property
    def padded_key_dim(self) -> int:
        """Is a power of two, so that a row of this length divides STATE_RUN, or the reverse."""
        return max(STATE_RUN // VALUE_TILE, 1 << (self.key_dim - 1).bit_length())

    @property
    def matrix_size(self) -> int:
        """Is the room for one value head's matrix: a multiple of STATE_RUN."""
        return self.padded_key_dim * round_up(self.value_dim, VALUE_TILE)

    @property
    def conv_row_size(self) -> int:
        """Is the room for one earlier token's inputs to the convolution."""
        return round_up(self.num_channels, STATE_RUN)

    @property
    def state_size(self) -> int:
        return self.num_value_heads * self.matrix_size + (self.conv_size - 1) * self.conv_row_size


class Columns(NamedTuple):
    """Says that state head `h` has its run of some columns at `start + h * stride`."""

    start: int
    stride: int

    def of(self, head: int, size: int) -> slice:
        first = self.start + head * self.stride
        return slice(first, first + size)


class InputColumns(NamedTuple):
    """Where each input of a LinearAttention is. The first four are in `x`."""

    query: Columns
    key: Columns
    value: Columns
    gate: Columns
    dt: Columns  # one for each value head; a GatedDeltaNet has them in `ba`
    beta: Columns | None = None  # likewise, and only for a GatedDeltaNet


class ConvChannels(NamedTuple):
    """Where each input's channels are in a row of `conv_weight`, and in `conv_bias`."""

    query: Columns
    key: Columns
    value: Columns


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearAttention(RecurrentOp[T]):
    """What GatedDeltaNet and Mamba2 share. Each state head is computed by itself.

    First, each channel of the query, the key and the values goes through a causal convolution:
    `silu(conv_bias + sum(conv_weight[i] * x[t - conv_size + 1 + i]))`. Before position 0, x is 0.
    Then each value head updates its matrix `S`, of [key_dim, value_dim], and reads it, with

        dt = softplus(dt + dt_bias)
        decay = exp(-exp(a_log) * dt)

    The state holds the matrices, and the last `conv_size - 1` tokens' inputs to the convolution.
    It has `head.state_size` values for each state head. `out` has the value heads in order, and may
    be float32 or an operand. The inputs may be overwritten.

    Every tensor has only this rank's state heads. The methods are given their number.
    """

    x: T  # the input projection's result
    head: StateHead
    conv_weight: T  # a vector that stands for [conv_size, channel]
    conv_bias: T | None = None
    a_log: T  # by value head
    dt_bias: T  # by value head
    norm: RmsNorm[T]

    def input_columns(self, num_heads: int) -> InputColumns:
        raise NotImplementedError

    def conv_channels(self, num_heads: int) -> ConvChannels:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedDeltaNet(LinearAttention[T]):
    """The gated delta rule. After the convolution, a value head computes

        q = l2_norm(query) / sqrt(key_dim)
        k = l2_norm(key)
        S = decay * S
        S = S + outer(k, sigmoid(beta) * (value - k @ S))
        out = norm(q @ S) * silu(gate)

    `l2_norm(x)` is `x / sqrt(sum(x * x) + L2_NORM_EPSILON)`. `norm` spans one value head, and all
    heads share its weights.

    `x` has all queries, then all keys, all values and all gates. `ba` has all betas, and then all
    dts. If `interleaved` is true, each state head has those runs side by side instead. The
    convolution's channels are never interleaved.
    """

    ba: T
    interleaved: bool = False

    def input_columns(self, num_heads: int) -> InputColumns:
        head = self.head
        in_x = [head.key_dim, head.key_dim, head.num_values, head.num_values]
        in_ba = [head.num_value_heads, head.num_value_heads]
        if self.interleaved:
            query, key, value, gate = _by_head(in_x)
            beta, dt = _by_head(in_ba)
        else:
            query, key, value, gate = _by_input(in_x, num_heads)
            beta, dt = _by_input(in_ba, num_heads)
        return InputColumns(query, key, value, gate, dt, beta)

    def conv_channels(self, num_heads: int) -> ConvChannels:
        head = self.head
        query, key, value = _by_input([head.key_dim, head.key_dim, head.num_values], num_heads)
        return ConvChannels(query, key, value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mamba2(LinearAttention[T]):
    """Mamba-2's selective scan. After the convolution, a value head computes

        dt = clamp(dt, min_dt, max_dt)  # before it enters the decay
        S = decay * S + outer(key, dt * value)
        y = (query @ S + skip * value) * silu(gate)

    `out` is `norm(y)`, which spans one state head. Each column has a weight of its own.

    `x` has all gates (z), then all values (x), keys (B), queries (C) and dts.
    """

    skip: T  # D, by value head
    min_dt: float = 0.0
    max_dt: float = math.inf

    def input_columns(self, num_heads: int) -> InputColumns:
        head = self.head
        sizes = [head.num_values, head.num_values, head.key_dim, head.key_dim, head.num_value_heads]
        gate, value, key, query, dt = _by_input(sizes, num_heads)
        return InputColumns(query, key, value, gate, dt)

    def conv_channels(self, num_heads: int) -> ConvChannels:
        head = self.head
        value, key, query = _by_input([head.num_values, head.key_dim, head.key_dim], num_heads)
        return ConvChannels(query, key, value)


def _by_input(sizes: list[int], num_heads: int) -> list[Columns]:
    """Lays out the first input of all heads, then the second input of all heads, and so on."""
    return [Columns(num_heads * sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _by_head(sizes: list[int]) -> list[Columns]:
    """Lays out all inputs of the first head, then all inputs of the second head, and so on."""
    return [Columns(sum(sizes[:index]), sum(sizes)) for index in range(len(sizes))]
