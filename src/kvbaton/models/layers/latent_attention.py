"""Multi-head latent attention (MLA), which caches one short vector for each token."""

from collections.abc import Callable
from functools import partial

from kvbaton.kernels import ops
from kvbaton.kernels.ops import Matrix, RmsNorm
from kvbaton.kernels.sparse_ops import SparseLatentAttention
from kvbaton.models.architecture import Latent
from kvbaton.models.layers.basic import BasicLayers, Normed
from kvbaton.models.symbols import (
    Activation,
    Constant,
    KvCache,
    KvScales,
    Outputs,
    Split,
    Stored,
    Symbol,
    Weight,
)

# transformers and DeepSeek's own code give the norms of latents this, whatever rms_norm_eps is.
_EPSILON = 1e-6


class LatentAttentionLayers(BasicLayers):
    def down_linear(self, x: Normed, name: str, *, size: int, bias: bool = False) -> Activation:
        """Projects to a latent. Every rank computes all of it."""
        latent = Activation(columns=(Outputs(size, Split.NONE),))
        return self._project(x, [name], latent, bias)

    def latent_norm(self, name: str, size: int) -> RmsNorm[Symbol]:
        return RmsNorm(self._weight([name], [Outputs(size, Split.NONE)]), _EPSILON)

    def query_linear(self, x: Normed, name: str) -> Activation:
        """Projects to the heads' queries. The last values of each are those that rope rotates."""
        columns = self._by_head(self._latent.qk_nope_head_dim + self._latent.qk_rope_head_dim)
        queries = Activation(columns=columns, stays_on_rank=True)
        return self._project(x, [name], queries, bias=False)

    def latent_attention(
        self,
        queries: Activation,
        latent: Activation,
        cos_sin: Activation,
        *,
        norm: RmsNorm[Symbol],
        up: str,
        name: str = "self_attn",
        chosen: Activation | None = None,
    ) -> Activation:
        """Rotates, caches and attends, and returns the heads' values.

        The module `up` would expand a latent to each head's key and value. Instead, its keys' half
        is absorbed into the queries, and its values' half is applied after the attention.

        With `chosen`, from an indexer, each token attends to only the keys that it chose.
        """
        sizes = self._latent
        keys_up, values_up = self._up_matrices(up)
        latents = self._by_head(sizes.kv_lora_rank)
        absorbed = Activation(columns=latents, stays_on_rank=True, is_operand=True)
        attended = Activation(columns=latents, stays_on_rank=True, is_operand=True)
        heads = Activation(columns=self._by_head(sizes.v_head_dim), is_operand=True)
        position_scales = sizes.position_scales()
        attention: Callable[..., ops.LatentAttention[Symbol]] = ops.LatentAttention
        if chosen:
            attention = partial(SparseLatentAttention[Symbol], chosen=chosen)
        self.add(ops.HeadLinear(x=queries, weight=keys_up, out=absorbed))
        self.add(
            attention(
                absorbed=absorbed,
                queries=queries,
                latent=latent,
                norm=norm,
                cos_sin=cos_sin,
                kv_cache=KvCache(layer=len(self._graph.cache_ops)),
                kv_scales=KvScales(module=f"{self._prefix}{name}"),
                interleaved=sizes.rope_interleave,
                scale=sizes.scale,
                position_scales=Constant(position_scales) if position_scales else None,
                positions_per_scale=sizes.positions_per_scale,
                out=attended,
            )
        )
        self.add(ops.HeadLinear(x=attended, weight=values_up, out=heads))
        return heads

    @property
    def _latent(self) -> Latent:
        if self.architecture.latent is None:
            raise TypeError("read_architecture must pass `latent`")
        return self.architecture.latent

    def _by_head(self, head_size: int) -> tuple[Outputs]:
        return (Outputs(self.architecture.num_attention_heads * head_size, Split.BY_QUERY_HEAD),)

    def _up_matrices(self, module: str) -> tuple[Matrix[Symbol], Matrix[Symbol]]:
        """For each head in turn, the module has the rows of its key and then those of its value."""
        name = self._tensor_name(module)
        num_heads = self.architecture.num_attention_heads
        rank = self._latent.kv_lora_rank
        key_dim, value_dim = self._latent.qk_nope_head_dim, self._latent.v_head_dim
        keys, values = [], []
        for head in range(num_heads):
            before = head * (key_dim + value_dim)
            after = (num_heads - 1 - head) * (key_dim + value_dim)
            to_latent = Outputs(rank, Split.WITH_QUERY_HEAD, owner=head)
            to_value = Outputs(value_dim, Split.WITH_QUERY_HEAD, owner=head)
            keys.append(Stored(name, to_latent, before, value_dim + after, transposed_rows=key_dim))
            values.append(Stored(name, to_value, before + key_dim, after))
        return _of_heads(keys, num_inputs=key_dim), _of_heads(values, num_inputs=rank)


def _of_heads(parts: list[Stored], *, num_inputs: int) -> Matrix[Symbol]:
    return Matrix(
        storage=Weight(tuple(parts), is_by_head=True),
        num_outputs=parts[0].outputs.size,
        num_inputs=num_inputs,
        num_experts=len(parts),
    )
