"""Grouped-query attention, which caches keys and values."""

from kvbaton.kernels import ops
from kvbaton.kernels.ops import RmsNorm
from kvbaton.models.layers.basic import Normed
from kvbaton.models.layers.gates import GateLayers
from kvbaton.models.symbols import Activation, KvCache, KvScales, Outputs, Split, Symbol, Weight


class AttentionLayers(GateLayers):
    def qkv_linear(self, x: Normed, *names: str, bias: bool = False) -> Activation:
        """Projects to queries, keys and values. `names` has their modules, or one fused module."""
        return self._project(x, names, self._qkv(), bias)

    def gated_qkv_linear(
        self, x: Normed, *names: str, bias: bool = False
    ) -> tuple[Activation, Activation]:
        """Is `qkv_linear` where each head's query is followed by a gate. Returns the gates too."""
        projected = self._project(x, names, self._qkv(vectors_per_query_head=2), bias)
        qkv = self._qkv()
        gates = Activation(columns=qkv.columns[:1], stays_on_rank=True)
        head_dim = self.architecture.head_dim
        self.add(ops.SplitGates(x=projected, gates=gates, head_dim=head_dim, out=qkv))
        return qkv, gates

    def head_norm(self, name: str, *, offset: float = 0.0) -> RmsNorm[Symbol]:
        """Returns an RMS norm over one head. `offset` is added to the stored weights."""
        return self._norm(name, Outputs(self.architecture.head_dim, Split.NONE), offset)

    def norms_over_heads(
        self, qkv: Activation, query_name: str, key_name: str
    ) -> tuple[RmsNorm[Symbol], RmsNorm[Symbol], Activation]:
        """Returns RMS norms over all query heads and all key heads, and their `head_squares`."""
        queries, keys, _ = qkv.columns
        num_heads = self.architecture.num_attention_heads
        squares = Activation(columns=(Outputs(2 * num_heads, Split.BY_QUERY_HEAD),))
        self.add(ops.HeadSquares(qkv=qkv, head_dim=self.architecture.head_dim, out=squares))
        return self._norm(query_name, queries), self._norm(key_name, keys), squares

    def attention(
        self,
        qkv: Activation,
        cos_sin: Activation | None,
        *,
        name: str = "self_attn",
        query_norm: RmsNorm[Symbol] | None = None,
        key_norm: RmsNorm[Symbol] | None = None,
        head_squares: Activation | None = None,
        scale: float | None = None,
        sinks: Weight | None = None,
    ) -> Activation:
        """Rotates, caches and attends, within this layer's sliding window if it has one.

        Without `cos_sin`, nothing is rotated.
        """
        queries = qkv.columns[0]
        heads = Activation(columns=(queries,), is_operand=True)
        self.add(
            ops.Attention(
                qkv=qkv,
                cos_sin=cos_sin,
                kv_cache=KvCache(layer=len(self._graph.cache_ops)),
                kv_scales=KvScales(module=f"{self._prefix}{name}"),
                query_norm=query_norm,
                key_norm=key_norm,
                head_squares=head_squares,
                window=self.architecture.windows[self.index],
                scale=scale,
                sinks=sinks,
                out=heads,
            )
        )
        return heads

    def _qkv(self, vectors_per_query_head: int = 1) -> Activation:
        sizes = self.architecture
        query_size = sizes.num_attention_heads * vectors_per_query_head * sizes.head_dim
        queries = Outputs(query_size, Split.BY_QUERY_HEAD)
        keys = Outputs(sizes.num_key_value_heads * sizes.head_dim, Split.BY_KV_HEAD)
        return Activation(columns=(queries, keys, keys), stays_on_rank=True)
