"""The indexer of sparse attention, which chooses the keys that latent attention reads."""

from kvbaton.kernels.sparse_ops import Indexer
from kvbaton.models.layers.basic import Normed
from kvbaton.models.layers.latent_attention import LatentAttentionLayers
from kvbaton.models.symbols import Activation, KvCache, KvScales, Outputs, Split

_EPSILON = 1e-6  # of the keys' layer norm, whatever rms_norm_eps is


class SparseAttentionLayers(LatentAttentionLayers):
    def indexer(
        self,
        x: Normed,
        query_latent: Normed,
        cos_sin: Activation,
        name: str,
        *,
        num_heads: int,
        head_dim: int,
        top_k: int,
        interleaved: bool,
    ) -> Activation:
        """Returns the positions that each token chose, for `latent_attention`.

        Every rank computes the whole indexer, so all choose alike and exchange nothing.
        """
        queries = self.down_linear(query_latent, f"{name}.wq_b", size=num_heads * head_dim)
        key = self.down_linear(x, f"{name}.wk", size=head_dim)
        head_weights = self._router_linear(x, f"{name}.weights_proj", num_heads)
        chosen = Activation(columns=(Outputs(top_k, Split.NONE),), is_integer=True)
        self.add(
            Indexer(
                queries=queries,
                key=key,
                head_weights=head_weights,
                norm_weight=self.vector(f"{name}.k_norm.weight", head_dim),
                norm_bias=self.vector(f"{name}.k_norm.bias", head_dim),
                epsilon=_EPSILON,
                cos_sin=cos_sin,
                interleaved=interleaved,
                kv_cache=KvCache(layer=len(self._graph.cache_ops)),
                kv_scales=KvScales(module=None),
                out=chosen,
            )
        )
        return chosen
