"""The decoder of every family, as a list of kernel operations over buffers that steps reuse."""

from typing import Any

import torch
from torch import Tensor

from kvbaton.executor.sharding import Spread, Spreader
from kvbaton.executor.weights import EMBEDDINGS, HEAD, Rows, WeightLoader
from kvbaton.kernels.interface import Backend, Batch, Norm
from kvbaton.models.config import Experts, ModelConfig
from kvbaton.models.families import MlpNames


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        kernels: Backend[Any, Any],
        weights: WeightLoader[Any],
        spreader: Spreader,
        cache: Tensor,
        max_rows: int,
        max_picks: int,
    ) -> None:
        shape, rope = config.architecture, config.rope
        width, vocab = shape.hidden_size, shape.vocab_size
        layers = _Layers(config, kernels, weights, spreader, max_rows)
        logits = spreader.spread(max_picks, lambda s: s.outputs(vocab), torch.float32, picked=True)
        self._logits = logits.whole
        self._kernels = kernels

        tokens = _rows_for(logits)
        if shape.tie_word_embeddings:
            weights.tie(HEAD, EMBEDDINGS)
        embeddings = weights.matrix({EMBEDDINGS: tokens}, width)
        frequencies = torch.tensor(rope.frequencies(shape.head_dim), dtype=torch.float32)
        self.ops = [
            *spreader.embed(embeddings, tokens.own.start, layers.hidden),
            kernels.rotary(frequencies, layers.rotary, rope.scale),
        ]
        for layer in range(shape.num_hidden_layers):
            experts = shape.experts_in(layer)
            self.ops += layers.attention(layer, cache)
            self.ops += layers.mixture(layer, experts) if experts else layers.mlp(layer)

        head = embeddings if shape.tie_word_embeddings else weights.matrix({HEAD: tokens}, width)
        norm = layers.norm("model.norm", width)
        self.ops += [
            kernels.linear(layers.hidden.whole, head, logits.own, norm=norm, picked=True),
            *logits.gather,
        ]

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's KV. Returns logits for its picks, valid until the next call.

        It ends with a gather, so once it has ended on one rank, every rank has written its KV.
        """
        self._kernels.run(self.ops, batch)
        return self._logits[: len(batch.picks)]


def _rows_for(out: Spread) -> Rows:
    return Rows(out.whole.shape[1], out.columns)


class _Layers:
    """Loads a rank's part of a layer, and returns the operations that add the layer to `hidden`."""

    def __init__(
        self,
        config: ModelConfig,
        kernels: Backend[Any, Any],
        weights: WeightLoader[Any],
        spreader: Spreader,
        rows: int,
    ) -> None:
        self._shape = shape = config.architecture
        self._kernels, self._weights = kernels, weights
        self._expert_names = config.family.experts or MlpNames()
        operand, shard = kernels.operand_dtype(weights.dtype), spreader.shard

        def spread(total: int, dtype: torch.dtype, per_token: int = 1) -> Spread:
            return spreader.spread(rows, lambda s: s.outputs(total), dtype, per_token=per_token)

        def columns(heads: range) -> range:
            return range(heads.start * shape.head_dim, heads.stop * shape.head_dim)

        self.hidden = spread(shape.hidden_size, torch.float32)
        self.rotary = kernels.zeros([rows, shape.head_dim], torch.float32)
        self._attended = spreader.spread(rows, lambda s: columns(s.query_heads(shape)), operand)
        self._kv_rows = Rows(
            shape.num_key_value_heads * shape.head_dim,
            columns(shard.kv_heads(shape)),
            copy=shard != shard.copies(shape)[0],
        )
        qkv_size = len(self._attended.columns) + 2 * len(self._kv_rows.own)
        self._qkv = kernels.zeros([rows, qkv_size], torch.float32)
        if experts := shape.experts:
            self._scores = kernels.zeros([rows, experts.count], torch.float32)
            self._expert_gated = spread(experts.intermediate_size, operand, experts.chosen)
        if not all(map(shape.experts_in, range(shape.num_hidden_layers))):
            self._gated = spread(shape.intermediate_size, operand)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._weights.vector(f"{name}.weight", size), self._shape.rms_norm_eps)

    def attention(self, layer: int, cache: Tensor) -> list[Any]:
        shape, kernels, at = self._shape, self._kernels, f"model.layers.{layer}.self_attn."
        width, hidden, qkv, attended = shape.hidden_size, self.hidden, self._qkv, self._attended
        queries = _rows_for(attended)
        parts = {"q_proj": queries, "k_proj": self._kv_rows, "v_proj": self._kv_rows}
        to_qkv, qkv_bias = self._projection(at, parts, width, shape.qkv_bias)
        from_heads, bias = self._projection(
            at, {"o_proj": _rows_for(hidden)}, queries.total, shape.output_bias
        )
        norm = self.norm(f"model.layers.{layer}.input_layernorm", width)
        norms, window = None, shape.windows[layer]
        if shape.head_norms:
            size = shape.head_dim
            norms = self.norm(f"{at}q_norm", size), self.norm(f"{at}k_norm", size)
        return [
            kernels.linear(hidden.whole, to_qkv, qkv, norm=norm, bias=qkv_bias),
            kernels.attention(
                qkv, self.rotary, cache, layer, attended.own, head_norms=norms, window=window
            ),
            *attended.gather,
            kernels.linear(attended.whole, from_heads, hidden.own, bias=bias, add=True),
            *hidden.gather,
        ]

    def mlp(self, layer: int) -> list[Any]:
        at, names, hidden, gated = f"model.layers.{layer}.", MlpNames(), self.hidden, self._gated
        gate_up, down = self._mlps([f"{at}{names.module}."], names, gated)
        norm = self.norm(f"{at}post_attention_layernorm", self._shape.hidden_size)
        return [
            self._kernels.linear(hidden.whole, gate_up, gated.own, norm=norm),
            *gated.gather,
            self._kernels.linear(gated.whole, down, hidden.own, add=True),
            *hidden.gather,
        ]

    def mixture(self, layer: int, experts: Experts) -> list[Any]:
        at, names = f"model.layers.{layer}.", self._expert_names
        width, hidden, gated = self._shape.hidden_size, self.hidden, self._expert_gated
        every = Rows(experts.count, range(experts.count), copy=hidden.columns.start > 0)
        router = self._weights.matrix({f"{at}{names.module}.gate.weight": every}, width, exact=True)
        prefixes = [f"{at}{names.module}.experts.{i}." for i in range(experts.count)]
        gate_up, down = self._mlps(prefixes, names, gated)
        norm = self.norm(f"{at}post_attention_layernorm", width)
        first, second = self._kernels.experts(
            hidden.whole,
            self._scores,
            gate_up,
            down,
            hidden.own,
            inner=(gated.own, gated.whole),
            norm=norm,
            chosen=experts.chosen,
            renormalize=experts.renormalize,
        )
        score = self._kernels.linear(hidden.whole, router, self._scores, norm=norm)
        return [score, first, *gated.gather, second, *hidden.gather]

    def _projection(
        self, at: str, parts: dict[str, Rows], inputs: int, biased: bool
    ) -> tuple[Any, Tensor | None]:
        weights = self._weights
        matrix = weights.matrix({f"{at}{name}.weight": n for name, n in parts.items()}, inputs)
        if not biased:
            return matrix, None
        biases = [
            weights.vector(f"{at}{name}.bias", total)[own.start : own.stop]
            for name, (total, own, _) in parts.items()
        ]
        return matrix, torch.cat(biases)

    def _mlps(self, prefixes: list[str], names: MlpNames, gated: Spread) -> tuple[Any, Any]:
        inner, outer, count = _rows_for(gated), _rows_for(self.hidden), len(prefixes)
        gate_up = {
            f"{at}{name}.weight": inner for at in prefixes for name in (names.gate, names.up)
        }
        down = {f"{at}{names.down}.weight": outer for at in prefixes}
        return (
            self._weights.matrix(gate_up, outer.total, gated=True, experts=count),
            self._weights.matrix(down, inner.total, experts=count),
        )
