"""Each operation's mathematics, as one function in plain torch."""

from collections.abc import Iterator
from functools import singledispatch

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels import ops
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.reference.lora import project
from kvbaton.kernels.reference.routing import route
from kvbaton.kv_layout import head_dim_of
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for


class Indices:
    """A batch as tensors. All but `logits_indices` have a value per row."""

    def __init__(self, batch: Batch) -> None:
        self.num_rows = len(batch.tokens)
        self.spans = batch.spans
        self.states = batch.states
        self.tokens = torch.tensor(batch.tokens)
        self.logits_indices = torch.tensor(batch.logits_indices, dtype=torch.long)
        self.positions = torch.cat([_positions(span) for span in batch.spans])
        self.offsets = self.positions % BLOCK_TOKENS  # within the block
        self.adapter_slots = torch.tensor(batch.adapter_slots_by_row())

    def blocks(self, op: ops.CacheOp[Tensor]) -> Tensor:
        """Returns the block to which the operation writes each row."""
        tables = [_block_table(op, span)[_positions(span) // BLOCK_TOKENS] for span in self.spans]
        return torch.cat(tables)

    def span_rows(self) -> Iterator[tuple[Span, slice]]:
        row = 0
        for span in self.spans:
            yield span, slice(row, row + span.length)
            row += span.length


@singledispatch
def compute(op: ops.Op[Tensor], batch: Indices) -> None:
    raise NotImplementedError


@compute.register(ops.Embedding)
def _embedding(op: ops.Embedding[Tensor], batch: Indices) -> None:
    table = op.table.storage
    if op.first_token is None:
        op.out[: batch.num_rows] = table[batch.tokens] * op.scale
        return
    rows = batch.tokens - op.first_token
    in_table = (rows >= 0) & (rows < len(table))
    found = table[rows.clamp(0, len(table) - 1)]
    op.out[: batch.num_rows] = torch.where(in_table[:, None], found * op.scale, 0.0)


@compute.register(ops.RotaryTable)
def _rotary_table(op: ops.RotaryTable[Tensor], batch: Indices) -> None:
    angles = batch.positions[:, None] * op.frequencies
    op.out[: batch.num_rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale


@compute.register(ops.Linear)
def _linear(op: ops.Linear[Tensor], batch: Indices) -> None:
    x = op.x[batch.logits_indices] if op.logits_only else op.x[: batch.num_rows]
    result = project(op, _normalize(x, op.norm), batch.adapter_slots)
    if op.bias is not None:
        result += op.bias
    result = _activate(op, result)
    if op.accumulate:
        result += op.out[: len(x)]
    op.out[: len(x)] = result


@compute.register(ops.HeadLinear)
def _head_linear(op: ops.HeadLinear[Tensor], batch: Indices) -> None:
    num_heads = op.weight.num_experts
    x = op.x[: batch.num_rows].unflatten(1, (num_heads, -1))[:, :, : op.weight.num_inputs]
    heads = [project(op, x[:, head], batch.adapter_slots, head) for head in range(num_heads)]
    op.out[: batch.num_rows] = torch.cat(heads, dim=1)


@compute.register(ops.AddNorm)
def _add_norm(op: ops.AddNorm[Tensor], batch: Indices) -> None:
    op.out[: batch.num_rows] += _normalize(op.x[: batch.num_rows], op.norm)


@compute.register(ops.SplitGates)
def _split_gates(op: ops.SplitGates[Tensor], batch: Indices) -> None:
    pairs, keys_and_values = op.x[: batch.num_rows].tensor_split([2 * op.gates.shape[1]], dim=1)
    queries, gates = pairs.unflatten(1, (-1, 2, op.head_dim)).unbind(2)
    op.out[: batch.num_rows] = torch.cat([queries.flatten(1), keys_and_values], dim=1)
    op.gates[: batch.num_rows] = gates.flatten(1)


@compute.register(ops.SigmoidGate)
def _sigmoid_gate(op: ops.SigmoidGate[Tensor], batch: Indices) -> None:
    op.out[: batch.num_rows] *= op.gate[: batch.num_rows].sigmoid()


@compute.register(ops.HeadSquares)
def _head_squares(op: ops.HeadSquares[Tensor], batch: Indices) -> None:
    num_heads = op.out.shape[1] // 2
    squares = op.qkv[: batch.num_rows].unflatten(1, (-1, op.head_dim)).square().sum(2)
    of_keys, _ = squares[:, num_heads:].chunk(2, dim=1)
    op.out[: batch.num_rows, 0::2] = squares[:, :num_heads]
    op.out[: batch.num_rows, 1::2] = of_keys.repeat_interleave(num_heads // of_keys.shape[1], 1)


@compute.register(ops.Attention)
def _attention(op: ops.Attention[Tensor], batch: Indices) -> None:
    num_kv_heads, head_dim = op.kv_cache.shape[1], head_dim_of(op.kv_cache.shape)
    # Each is [head, row, head size].
    heads = op.qkv[: batch.num_rows].view(batch.num_rows, -1, head_dim).transpose(0, 1)
    queries, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads])
    if op.head_squares is None:
        queries, keys = _normalize(queries, op.query_norm), _normalize(keys, op.key_norm)
    else:
        squares = op.head_squares[: batch.num_rows]
        queries = _normalize_over_heads(queries, squares[:, 0::2], op.query_norm)
        keys = _normalize_over_heads(keys, squares[:, 1::2], op.key_norm)
    if op.cos_sin is not None:
        cos_sin = op.cos_sin[: batch.num_rows]
        queries, keys = _rotate(queries, cos_sin), _rotate(keys, cos_sin)

    # Each is [KV head, block, token, head size].
    key_cache = op.kv_cache[:, :, 0].unflatten(2, (head_dim, BLOCK_TOKENS)).permute(1, 0, 3, 2)
    value_cache = op.kv_cache[:, :, 1].unflatten(2, (BLOCK_TOKENS, head_dim)).transpose(0, 1)
    kv_scales = torch.ones(2, num_kv_heads) if op.kv_scales is None else op.kv_scales
    key_scales, value_scales = kv_scales[:, :, None, None]
    blocks = batch.blocks(op)
    key_cache[:, blocks, batch.offsets] = saturate(keys / key_scales, key_cache.dtype)
    value_cache[:, blocks, batch.offsets] = saturate(values / value_scales, key_cache.dtype)

    queries_per_kv_head = len(queries) // num_kv_heads
    scale = head_dim**-0.5 if op.scale is None else op.scale
    queries = queries * scale * key_scales.repeat_interleave(queries_per_kv_head, 0)
    out_scales = value_scales.repeat_interleave(queries_per_kv_head, 0)
    for span, rows in batch.span_rows():
        first_key = max(0, span.start + 1 - op.window) if op.window else 0
        seen_keys = read_cache(op, key_cache, span, first_key)
        seen_values = read_cache(op, value_cache, span, first_key)
        attended = _attend(queries[:, rows], seen_keys, seen_values, op.window, op.sinks)
        op.out[rows] = (attended * out_scales).transpose(0, 1).flatten(1)


@compute.register(ops.LatentAttention)
def _latent_attention(op: ops.LatentAttention[Tensor], batch: Indices) -> None:
    latent_dim = len(op.norm.weight)
    queries, cache, key_scale = cache_latents(op, batch)
    for span, rows in batch.span_rows():
        seen = read_cache(op, cache, span) * key_scale
        attended = _attend(queries[:, rows], seen, seen[..., :latent_dim])
        op.out[rows] = attended.transpose(0, 1).flatten(1)


def cache_latents(op: ops.LatentAttention[Tensor], batch: Indices) -> tuple[Tensor, Tensor, float]:
    """Writes the keys. Returns the scaled queries, the cache by token, and the keys' scale."""
    num_rows, latent_dim = batch.num_rows, len(op.norm.weight)
    cos_sin = op.cos_sin[:num_rows]
    rotary_dim = cos_sin.shape[1]

    def rotate(heads: Tensor) -> Tensor:
        return rotate_pairs(heads, cos_sin, op.interleaved)

    # Each is [head, row, size], and there is one head of keys.
    absorbed = op.absorbed[:num_rows].unflatten(1, (-1, latent_dim)).transpose(0, 1)
    heads = op.queries[:num_rows].unflatten(1, (len(absorbed), -1)).transpose(0, 1)
    latent, rotary = op.latent[None, :num_rows].split([latent_dim, rotary_dim], dim=2)
    queries = torch.cat([absorbed, rotate(heads[..., -rotary_dim:])], dim=2)
    keys = torch.cat([_normalize(latent, op.norm), rotate(rotary)], dim=2)

    cache = op.kv_cache[:, :, 0].unflatten(2, (BLOCK_TOKENS, -1)).transpose(0, 1)
    key_scale = 1.0 if op.kv_scales is None else float(op.kv_scales[0, 0])
    cache[:, batch.blocks(op), batch.offsets] = saturate(keys / key_scale, cache.dtype)

    queries = queries * op.scale
    if op.position_scales is not None:
        places = (batch.positions // op.positions_per_scale).clamp(max=len(op.position_scales) - 1)
        queries = queries * op.position_scales[places, None]
    return queries, cache, key_scale


@compute.register(ops.ExpertsGateUp)
def _experts_gate_up(op: ops.ExpertsGateUp[Tensor], batch: Indices) -> None:
    x = _normalize(op.x[: batch.num_rows], op.norm)
    chosen, _ = route(op, batch.num_rows)
    by_slot = x.repeat_interleave(op.top_k, 0)
    products = _by_experts(op, by_slot, chosen - op.first_expert, batch)
    op.out[: chosen.numel()] = _activate(op, products)


@compute.register(ops.ExpertsDown)
def _experts_down(op: ops.ExpertsDown[Tensor], batch: Indices) -> None:
    chosen, weights = route(op, batch.num_rows)
    _add_weighted(op, _by_experts(op, op.x, chosen, batch), weights)


@compute.register(ops.ExpertsResults)
def _experts_results(op: ops.ExpertsResults[Tensor], batch: Indices) -> None:
    chosen, _ = route(op, batch.num_rows)
    op.out[: chosen.numel()] = _by_experts(op, op.x, chosen - op.first_expert, batch)


@compute.register(ops.ExpertsSum)
def _experts_sum(op: ops.ExpertsSum[Tensor], batch: Indices) -> None:
    _, weights = route(op, batch.num_rows)
    _add_weighted(op, op.results[: weights.numel()], weights)


@compute.register(ops.HostCall)
def _host_call(op: ops.HostCall[Tensor], batch: Indices) -> None:
    num_rows = len(batch.logits_indices) if op.logits_only else batch.num_rows
    if num_rows:
        op.action(num_rows)


def _normalize(x: Tensor, norm: ops.RmsNorm[Tensor] | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)


def _normalize_over_heads(
    heads: Tensor, squares: Tensor, norm: ops.RmsNorm[Tensor] | None
) -> Tensor:
    assert norm
    mean_square = squares.mean(1, keepdim=True) / heads.shape[2]
    return heads * (mean_square + norm.epsilon).rsqrt() * norm.weight.view(len(heads), 1, -1)


def _activate(op: ops.Linear[Tensor] | ops.ExpertsGateUp[Tensor], products: Tensor) -> Tensor:
    if op.squared_relu:
        return products.relu().square()
    return _glu(products, op.glu) if op.weight.gated else products


def _glu(rows: Tensor, glu: ops.Glu) -> Tensor:
    gate, up = rows.chunk(2, dim=1)
    if glu == ops.SWIGLU:
        return functional.silu(gate) * up
    if glu.limit is not None:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
    return gate * torch.sigmoid(glu.alpha * gate + glu.cubic * gate**3) * (up + glu.up_offset)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=1)
    num_pairs = cos.shape[1]
    a, b, unrotated = heads.tensor_split([num_pairs, 2 * num_pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=2)


def rotate_pairs(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates the heads' first values, whose pairs are as LatentAttention describes them."""
    if interleaved:
        end = cos_sin.shape[1]
        heads = torch.cat([heads[..., 0:end:2], heads[..., 1:end:2], heads[..., end:]], dim=2)
    return _rotate(heads, cos_sin)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


def _positions(span: Span) -> Tensor:
    return torch.arange(span.start, span.start + span.length)


def _block_table(op: ops.CacheOp[Tensor], span: Span) -> Tensor:
    end = blocks_for(span.start + span.length) * op.num_cache_groups
    return torch.tensor(span.blocks[op.cache_group : end : op.num_cache_groups])


def read_cache(op: ops.CacheOp[Tensor], cache: Tensor, span: Span, first_key: int = 0) -> Tensor:
    """Returns [KV head, position, size], from `first_key` to the span's end."""
    tokens = cache[:, _block_table(op, span)].flatten(1, 2)
    return tokens[:, first_key : span.start + span.length].float()


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes causal attention for the last positions, and returns [head, row, size]."""
    num_heads, num_rows, _ = queries.shape
    own_key = keys.shape[1] - num_rows  # of the first query
    seen = torch.ones(num_rows, keys.shape[1], dtype=torch.bool).tril(own_key)
    if window:
        seen = seen.triu(own_key + 1 - window)
    mask = torch.where(seen, 0.0, -torch.inf)
    if sinks is not None:  # a key and a value of zeros, whose score comes from the mask
        keys, values = functional.pad(keys, [0, 0, 0, 1]), functional.pad(values, [0, 0, 0, 1])
        sink_scores = sinks[:, None, None].expand(-1, num_rows, 1)
        mask = torch.cat([mask.expand(num_heads, -1, -1), sink_scores], dim=2)[None]
    return functional.scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, scale=1.0, enable_gqa=True
    )[0]


def _by_experts(
    op: ops.ExpertsGateUp[Tensor] | ops.ExpertsDown[Tensor] | ops.ExpertsResults[Tensor],
    x: Tensor,
    chosen: Tensor,
    batch: Indices,
) -> Tensor:
    """Multiplies each slot of `x` by its expert, or gives zeros if the matrix lacks that expert.

    A token's choice i has the slot `token * top_k + i`.
    """
    num_experts = op.weight.num_experts
    results = torch.zeros(chosen.numel(), op.weight.rows_per_expert)
    for expert in chosen.unique().tolist():
        if 0 <= expert < num_experts:
            (slots,) = torch.where(chosen.flatten() == expert)
            results[slots] = project(op, x[slots], batch.adapter_slots[slots // op.top_k], expert)
            if op.bias is not None:
                results[slots] += op.bias.view(num_experts, -1)[expert]
    return results


def _add_weighted(
    op: ops.ExpertsDown[Tensor] | ops.ExpertsSum[Tensor], results: Tensor, weights: Tensor
) -> None:
    sums = (results.unflatten(0, weights.shape) * weights[:, :, None]).sum(1)
    if op.accumulate:
        sums += op.out[: len(sums)]
    op.out[: len(sums)] = sums
