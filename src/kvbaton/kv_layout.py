"""How keys and values lie in a worker's KV pool. The pool's shape is written down only here."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from kvbaton.protocol.record import BLOCK_TOKENS

_MAX_PADDING = 1 / 6  # unused layers in the last groups of their kinds, as a share of all layers


class _Indexable(Protocol):
    def __getitem__(self, index: Any) -> Self: ...


_Pool = TypeVar("_Pool", bound=_Indexable)  # a tensor; the memory plan must not import torch


class LayerPlace(NamedTuple):
    cache_group: int
    slot: int  # among the layers of a block


@dataclass(frozen=True, kw_only=True)
class KvLayout:
    """The pool is one array: [block, KV head, layer, keys or values, 16 tokens * head size].

    All layers of one block and head lie together, so a handoff moves a rank's heads of a block as
    one piece, also between workers with different numbers of ranks. The order within the last
    dimension belongs to the back end. Values are [token, head size] everywhere. Keys are the same
    on a GPU, and [head size, token] on a CPU.

    A latent cache has one head, and only keys, which are [token, head size] everywhere.

    With sparse attention, each indexer's keys count as one more layer of the latent cache, with a
    head size of its own. Their order is that of keys: [head size, token] on a CPU. Layers of
    different sizes lie one after another in the last dimension, as if they were one layer.

    A block has the layers of one cache group. Layers with the same window are dealt into groups of
    one size, so that any block can serve any group. Gemma 3 27B has 10 full layers and 52 with a
    window, which gives one full group and six window groups, the last with 8 unused layers.
    """

    num_layers: int
    num_kv_heads: int  # of the whole model
    head_dim: int
    is_latent: bool = False
    windows: tuple[int | None, ...] = ()  # by layer; if it is empty, all are in one full group
    # By layer, for a latent cache whose layers do not all have `head_dim`.
    head_dims: tuple[int, ...] = ()

    @cached_property
    def layers_per_group(self) -> int:
        """Is the largest size that needs little padding, and none in a full group."""
        counts = Counter(self._windows)
        for size in range(max(counts.values()), 1, -1):
            padding = sum(-count % size for count in counts.values())
            if counts[None] % size == 0 and padding <= _MAX_PADDING * self.num_layers:
                return size
        return 1

    @cached_property
    def group_windows(self) -> tuple[int | None, ...]:
        """Gives each cache group's window. Full groups come first, and have None."""
        counts = Counter(self._windows)
        windows: list[int | None] = []
        for window in sorted(counts, key=lambda window: window or 0):
            windows += [window] * math.ceil(counts[window] / self.layers_per_group)
        return tuple(windows)

    @property
    def num_cache_groups(self) -> int:
        return len(self.group_windows)

    @property
    def vectors_per_head(self) -> int:
        return 1 if self.is_latent else 2

    @property
    def values_per_token(self) -> int:
        """Counts those of all layers."""
        return sum(self.values_per_key(layer) for layer in range(self.num_layers))

    @property
    def values_per_block(self) -> int:
        return math.prod(self.block_shape(self.num_kv_heads))

    def values_per_key(self, layer: int) -> int:
        """Counts what one layer caches of a token: the keys of all heads, and their values."""
        head_dim = self.head_dims[layer] if self.head_dims else self.head_dim
        return self.vectors_per_head * self.num_kv_heads * head_dim

    def block_shape(self, num_kv_heads: int) -> list[int]:
        """Returns the shape of one block on a rank that holds that many heads."""
        if self.head_dims:
            return [num_kv_heads, 1, 1, BLOCK_TOKENS * sum(self.head_dims)]
        num_layers = self.layers_per_group
        return [num_kv_heads, num_layers, self.vectors_per_head, BLOCK_TOKENS * self.head_dim]

    def describe(self) -> str:
        """Returns the fingerprint's `block_layout`, which is the same for any number of ranks."""
        shape = "x".join(map(str, self.block_shape(self.num_kv_heads)))
        if self.num_cache_groups == 1:
            return shape
        return shape + " in " + ",".join(str(window or "full") for window in self.group_windows)

    def place_of(self, layer: int) -> LayerPlace:
        window = self._windows[layer]
        num_groups_before, slot = divmod(self._windows[:layer].count(window), self.layers_per_group)
        return LayerPlace(self.group_windows.index(window) + num_groups_before, slot)

    def layer_of(self, pool: _Pool, layer: int) -> _Pool:
        """Returns attention's view: [block, KV head, keys or values, 16 tokens * head size]."""
        if self.head_dims:
            start = BLOCK_TOKENS * sum(self.head_dims[:layer])
            return pool[:, :, 0, :, start : start + BLOCK_TOKENS * self.head_dims[layer]]
        return pool[:, :, self.place_of(layer).slot]

    @property
    def _windows(self) -> tuple[int | None, ...]:
        return self.windows or (None,) * self.num_layers


def head_dim_of(layer_shape: tuple[int, ...]) -> int:
    """Reads the head size from the shape of what `KvLayout.layer_of` returned."""
    return layer_shape[-1] // BLOCK_TOKENS
