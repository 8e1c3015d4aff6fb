"""The mathematics of the recurrent layers, token by token."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import Span, SpanState
from kvbaton.kernels.recurrent_ops import (
    L2_NORM_EPSILON,
    Columns,
    GatedDeltaNet,
    LinearAttention,
    Mamba2,
)
from kvbaton.kernels.reference.ops import Indices, compute


class _Token(NamedTuple):
    """One token's inputs, after the convolution. Each is indexed by state head first."""

    query: Tensor  # [state head, key_dim]
    key: Tensor
    value: Tensor  # [state head, value head, value_dim]
    gate: Tensor
    dt: Tensor  # [state head, value head], before its bias
    beta: Tensor | None


class _State(NamedTuple):
    matrices: Tensor  # [state head, value head, key_dim, value_dim]
    conv_inputs: Tensor  # [state head, earlier token, channel]


# Given a token and the matrices, it returns the token's result and the new matrices.
_Step = Callable[[_Token, Tensor], tuple[Tensor, Tensor]]


@compute.register(GatedDeltaNet)
def _gated_delta_net(op: GatedDeltaNet[Tensor], batch: Indices) -> None:
    _scan(op, batch, partial(_delta_rule_step, op), op.ba)


@compute.register(Mamba2)
def _mamba2(op: Mamba2[Tensor], batch: Indices) -> None:
    _scan(op, batch, partial(_mamba2_step, op), op.x)


def _delta_rule_step(
    op: GatedDeltaNet[Tensor], token: _Token, matrices: Tensor
) -> tuple[Tensor, Tensor]:
    assert token.beta is not None
    query = _l2_norm(token.query) / op.head.key_dim**0.5
    key = _l2_norm(token.key)
    matrices = _decay(op, _time_step(op, token)) * matrices
    delta = token.beta.sigmoid()[..., None] * (token.value - _read(key, matrices))
    matrices = matrices + _outer(key, delta)
    normed = _rms_norm(_read(query, matrices), op.norm.epsilon) * op.norm.weight
    return normed * functional.silu(token.gate), matrices


def _mamba2_step(op: Mamba2[Tensor], token: _Token, matrices: Tensor) -> tuple[Tensor, Tensor]:
    dt = _time_step(op, token).clamp(op.min_dt, op.max_dt)
    matrices = _decay(op, dt) * matrices + _outer(token.key, dt[..., None] * token.value)
    result = _read(token.query, matrices) + op.skip.view_as(dt)[..., None] * token.value
    gated = (result * functional.silu(token.gate)).flatten(1)
    return _rms_norm(gated, op.norm.epsilon) * op.norm.weight.view_as(gated), matrices


def _scan(op: LinearAttention[Tensor], batch: Indices, step: _Step, dt_rows: Tensor) -> None:
    """`dt_rows` is the buffer that has the dts, and the betas if there are any."""
    head = op.head
    num_heads = len(op.a_log) // head.num_value_heads
    columns = op.input_columns(num_heads)
    channels = op.conv_channels(num_heads)
    sizes = [head.key_dim, head.key_dim, head.num_values]

    def take(rows: Tensor, where: Columns, size: int) -> Tensor:
        """Turns [row, column] into [state head, row, column]."""
        return torch.stack([rows[:, where.of(index, size)] for index in range(num_heads)])

    def take_channels(rows: Tensor, places: Sequence[Columns]) -> Tensor:
        runs = [take(rows, where, size) for where, size in zip(places, sizes, strict=True)]
        return torch.cat(runs, dim=-1)

    x = op.x[: batch.num_rows]
    conv_inputs = take_channels(x, [columns.query, columns.key, columns.value])
    conv_weight = take_channels(op.conv_weight.view(head.conv_size, -1), channels)
    conv_bias = 0 if op.conv_bias is None else take_channels(op.conv_bias[None], channels)[:, 0]
    gates = take(x, columns.gate, head.num_values)
    dts = take(dt_rows, columns.dt, head.num_value_heads)
    betas = take(dt_rows, columns.beta, head.num_value_heads) if columns.beta else None
    by_value_head = (num_heads, head.num_value_heads, head.value_dim)

    for (span, rows), places in zip(batch.span_rows(), batch.states, strict=True):
        state = _initial_state(op, num_heads, span, places)
        _save(op, state, span, places, num_tokens=0)
        for row in range(rows.start, rows.stop):
            window = torch.cat([state.conv_inputs, conv_inputs[:, row : row + 1]], dim=1)
            convolved = functional.silu((window * conv_weight).sum(1) + conv_bias)
            query, key, value = convolved.split(sizes, dim=-1)
            token = _Token(
                query=query,
                key=key,
                value=value.reshape(by_value_head),
                gate=gates[:, row].reshape(by_value_head),
                dt=dts[:, row],
                beta=None if betas is None else betas[:, row],
            )
            result, matrices = step(token, state.matrices)
            op.out[row] = result.flatten()
            state = _State(matrices, window[:, 1:])
            _save(op, state, span, places, num_tokens=row + 1 - rows.start)


def _initial_state(
    op: LinearAttention[Tensor], num_heads: int, span: Span, places: SpanState
) -> _State:
    head = op.head
    matrices = torch.zeros(num_heads, head.num_value_heads, head.key_dim, head.value_dim)
    conv_inputs = torch.zeros(num_heads, head.conv_size - 1, head.num_channels)
    if span.start == 0:
        return _State(matrices, conv_inputs)
    sizes = [matrices[0].numel(), conv_inputs[0].numel()]
    values = op.state[_locate(op, places.initial or places.blocks, num_heads, sum(sizes))]
    first, second = values.split(sizes, dim=1)
    return _State(first.reshape(matrices.shape), second.reshape(conv_inputs.shape))


def _save(
    op: LinearAttention[Tensor], state: _State, span: Span, places: SpanState, *, num_tokens: int
) -> None:
    """Writes the state that follows `num_tokens` of the span, wherever that one is wanted."""
    targets = []
    if num_tokens == span.length - places.num_draft_tokens:
        targets.append(places.blocks)
    if places.checkpoint and span.start + num_tokens == places.checkpoint_at:
        targets.append(places.checkpoint)
    for blocks in targets:
        values = torch.cat([part.flatten(1) for part in state], dim=1)
        op.state[_locate(op, blocks, *values.shape)] = values


def _locate(
    op: LinearAttention[Tensor], blocks: Sequence[int], num_heads: int, size: int
) -> tuple[Tensor, Tensor]:
    """Returns the indices into `op.state` of each state head's first `size` values."""
    firsts = torch.arange(num_heads) * op.state_stride + op.state_offset
    numbers = firsts[:, None] + torch.arange(size)
    page = op.state.shape[1]
    return torch.tensor(blocks)[numbers // page], numbers % page


def _time_step(op: LinearAttention[Tensor], token: _Token) -> Tensor:
    return functional.softplus(token.dt + op.dt_bias.view_as(token.dt))


def _decay(op: LinearAttention[Tensor], dt: Tensor) -> Tensor:
    return torch.exp(-op.a_log.view_as(dt).exp() * dt)[..., None, None]


def _read(key: Tensor, matrices: Tensor) -> Tensor:
    return (key[:, None, :, None] * matrices).sum(2)


def _outer(key: Tensor, values: Tensor) -> Tensor:
    return key[:, None, :, None] * values[:, :, None, :]


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)


def _rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
