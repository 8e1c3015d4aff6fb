"""The layers that a family's file is written with. Each adds operations to the model's graph."""

from kvbaton.models.layers.attention import AttentionLayers
from kvbaton.models.layers.experts import ExpertLayers
from kvbaton.models.layers.recurrent import RecurrentLayers
from kvbaton.models.layers.sparse_attention import SparseAttentionLayers


class Builder(AttentionLayers, SparseAttentionLayers, RecurrentLayers, ExpertLayers):
    """Describes a model's forward pass, or one layer of it. It computes and loads nothing.

    A name is that of a module in the checkpoint, such as `self_attn.q_proj`, below this builder's
    prefix. Which tensors are loaded, how ranks share them and how much memory they need all follow
    from the calls that a family makes. An operation that has no method here is given to `add`.
    """
