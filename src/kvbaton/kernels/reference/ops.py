"""Each operation's mathematics, as one function in plain torch."""

from collections.abc import Iterator
from functools import singledispatch
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import ops
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kv_layout import head_dim_of
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for


class Indices:
    """A batch as tensors. `tokens`, `positions`, `blocks` and `offsets` have a value per row."""

    def __init__(self, batch: Batch) -> None:
        self.num_rows = len(batch.tokens)
        self.spans = batch.spans
        self.tokens = torch.tensor(batch.tokens)
        self.logits_indices = torch.tensor(batch.logits_indices, dtype=torch.long)
        positions, blocks = [], []
        for span in batch.spans:
            span_positions = torch.arange(span.start, span.start + span.length)
            positions.append(span_positions)
            blocks.append(_block_table(span)[span_positions // BLOCK_TOKENS])
        self.positions = torch.cat(positions)
        self.blocks = torch.cat(blocks)
        self.offsets = self.positions % BLOCK_TOKENS  # within the block


@singledispatch
def compute(op: ops.Op[Tensor], batch: Indices) -> None:
    raise NotImplementedError


@compute.register(ops.Embedding)
def _embedding(op: ops.Embedding[Tensor], batch: Indices) -> None:
    table = op.table.storage
    if op.first_token is None:
        op.out[: batch.num_rows] = table[batch.tokens]
        return
    rows = batch.tokens - op.first_token
    in_table = (rows >= 0) & (rows < len(table))
    found = table[rows.clamp(0, len(table) - 1)]
    op.out[: batch.num_rows] = torch.where(in_table[:, None], found, 0.0)


@compute.register(ops.RotaryTable)
def _rotary_table(op: ops.RotaryTable[Tensor], batch: Indices) -> None:
    angles = batch.positions[:, None] * op.frequencies
    op.out[: batch.num_rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale


@compute.register(ops.Linear)
def _linear(op: ops.Linear[Tensor], batch: Indices) -> None:
    x = op.x[batch.logits_indices] if op.logits_only else op.x[: batch.num_rows]
    result = functional.linear(_normalize(x, op.norm), op.weight.storage, op.bias)
    if op.weight.gated:
        result = _swiglu(result)
    if op.accumulate:
        result += op.out[: len(x)]
    op.out[: len(x)] = result


@compute.register(ops.Attention)
def _attention(op: ops.Attention[Tensor], batch: Indices) -> None:
    num_kv_heads, head_dim = op.kv_cache.shape[1], head_dim_of(op.kv_cache.shape)
    # Each is [head, row, head size].
    heads = op.qkv[: batch.num_rows].view(batch.num_rows, -1, head_dim).transpose(0, 1)
    queries, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads])
    cos_sin = op.cos_sin[: batch.num_rows]
    queries = _rotate(_normalize(queries, op.query_norm), cos_sin)
    keys = _rotate(_normalize(keys, op.key_norm), cos_sin)

    # Each is [KV head, block, token, head size].
    key_cache = op.kv_cache[:, :, 0].unflatten(2, (head_dim, BLOCK_TOKENS)).permute(1, 0, 3, 2)
    value_cache = op.kv_cache[:, :, 1].unflatten(2, (BLOCK_TOKENS, head_dim)).transpose(0, 1)
    kv_scales = torch.ones(2, num_kv_heads) if op.kv_scales is None else op.kv_scales
    key_scales, value_scales = kv_scales[:, :, None, None]
    key_cache[:, batch.blocks, batch.offsets] = _saturate(keys / key_scales, key_cache.dtype)
    value_cache[:, batch.blocks, batch.offsets] = _saturate(values / value_scales, key_cache.dtype)

    queries_per_kv_head = len(queries) // num_kv_heads
    queries = queries * key_scales.repeat_interleave(queries_per_kv_head, 0)
    out_scales = value_scales.repeat_interleave(queries_per_kv_head, 0)
    row = 0
    for span in batch.spans:
        rows = slice(row, row + span.length)
        attended = _attend(queries[:, rows], key_cache, value_cache, span, op.window)
        op.out[rows] = (attended * out_scales).transpose(0, 1).flatten(1)
        row += span.length


@compute.register(ops.ExpertsGateUp)
def _experts_gate_up(op: ops.ExpertsGateUp[Tensor], batch: Indices) -> None:
    x = _normalize(op.x[: batch.num_rows], op.norm)
    for routed in _route(op, batch):
        op.out[routed.slots] = _swiglu(functional.linear(x[routed.rows], routed.matrix))


@compute.register(ops.ExpertsDown)
def _experts_down(op: ops.ExpertsDown[Tensor], batch: Indices) -> None:
    for routed in _route(op, batch):
        op.out[routed.rows] += routed.weights * functional.linear(op.x[routed.slots], routed.matrix)


@compute.register(ops.HostCall)
def _host_call(op: ops.HostCall[Tensor], batch: Indices) -> None:
    num_rows = len(batch.logits_indices) if op.logits_only else batch.num_rows
    if num_rows:
        op.action(num_rows)


def _normalize(x: Tensor, norm: ops.RmsNorm[Tensor] | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)


def _swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=1)
    return functional.silu(gate) * up


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=1)
    num_pairs = cos.shape[1]
    a, b, unrotated = heads.tensor_split([num_pairs, 2 * num_pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=2)


def _saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


def _block_table(span: Span) -> Tensor:
    return torch.tensor(span.blocks[: blocks_for(span.start + span.length)])


def _attend(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, span: Span, window: int | None
) -> Tensor:
    """Computes causal attention for one span, and returns [head, row, head size]."""
    first_key = max(0, span.start + 1 - window) if window else 0
    visible = slice(first_key, span.start + span.length)
    blocks = _block_table(span)
    keys = key_cache[:, blocks].flatten(1, 2)[:, visible].float()
    values = value_cache[:, blocks].flatten(1, 2)[:, visible].float()
    own_key = span.start - first_key  # of the span's first query
    mask = torch.ones(span.length, keys.shape[1], dtype=torch.bool).tril(own_key)
    if window:
        mask = mask.triu(own_key + 1 - window)
    return functional.scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, enable_gqa=True
    )[0]


class _Routed(NamedTuple):
    """The tokens that chose one expert."""

    matrix: Tensor
    rows: Tensor  # of the batch
    slots: Tensor  # their rows between the two operations
    weights: Tensor  # a column


def _route(
    op: ops.ExpertsGateUp[Tensor] | ops.ExpertsDown[Tensor], batch: Indices
) -> Iterator[_Routed]:
    matrices = op.weight.storage.chunk(op.weight.num_experts)
    logits, order = op.router_logits[: batch.num_rows].sort(dim=1, descending=True, stable=True)
    chosen = order[:, : op.top_k]
    weights = (logits[:, : op.top_k] if op.renormalize else logits).softmax(1)
    for expert in chosen.unique().tolist():
        rows, places = torch.where(chosen == expert)
        yield _Routed(matrices[expert], rows, rows * op.top_k + places, weights[rows, places, None])
