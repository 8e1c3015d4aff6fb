"""How keys and values lie in a worker's KV pool. The pool's shape is written down only here."""

from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from kvbaton.protocol.record import BLOCK_TOKENS


class _Indexable(Protocol):
    def __getitem__(self, index: Any) -> Self: ...


_Pool = TypeVar("_Pool", bound=_Indexable)  # a tensor; the memory plan must not import torch


@dataclass(frozen=True, kw_only=True)
class KvLayout:
    """The pool is one array: [block, KV head, layer, keys or values, 16 tokens * head size].

    All layers of one block and head lie together, so a handoff moves a rank's heads of a block as
    one piece, also between workers with different numbers of ranks. The order within the last
    dimension belongs to the back end. Values are [token, head size] everywhere. Keys are the same
    on a GPU, and [head size, token] on a CPU.

    A latent cache has one head, and only keys, which are [token, head size] everywhere.
    """

    num_layers: int
    num_kv_heads: int  # of the whole model
    head_dim: int
    is_latent: bool = False

    @property
    def vectors_per_head(self) -> int:
        return 1 if self.is_latent else 2

    @property
    def values_per_token(self) -> int:
        return self.vectors_per_head * self.num_layers * self.num_kv_heads * self.head_dim

    def block_shape(self, num_kv_heads: int) -> list[int]:
        """Returns the shape of one block on a rank that holds that many heads."""
        return [num_kv_heads, self.num_layers, self.vectors_per_head, BLOCK_TOKENS * self.head_dim]

    def describe(self) -> str:
        """Returns the fingerprint's `block_layout`, which is the same for any number of ranks."""
        return "x".join(map(str, self.block_shape(self.num_kv_heads)))

    def layer_of(self, pool: _Pool, layer: int) -> _Pool:
        """Returns attention's view: [block, KV head, keys or values, 16 tokens * head size]."""
        return pool[:, :, layer]


def head_dim_of(layer_shape: tuple[int, ...]) -> int:
    """Reads the head size from the shape of what `KvLayout.layer_of` returned."""
    return layer_shape[-1] // BLOCK_TOKENS
