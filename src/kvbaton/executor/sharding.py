"""Activations whose columns are computed on several ranks, and the operations that join them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.executor.collectives import Collectives
from kvbaton.kernels.interface import AsyncBackend, Backend
from kvbaton.models.shard import Shard


class Spread(NamedTuple):
    """On a lone rank `own` is `whole`, and `gather` is empty."""

    columns: range
    own: Tensor
    whole: Tensor
    gather: list[Any]  # the operations that fill `whole` from every rank's `own`


class Spreader:
    def __init__(self, kernels: Backend[Any, Any], collectives: Collectives) -> None:
        self.shard = collectives.shard
        self._kernels = kernels
        self._collectives = collectives
        self._most_bytes = 0  # that a rank sends at once

    def spread(
        self,
        rows: int,
        columns_of: Callable[[Shard], range],
        dtype: torch.dtype,
        *,
        per_token: int = 1,
        picked: bool = False,
    ) -> Spread:
        parts = [columns_of(each) for each in self.shard.everyone()]
        columns, widest = parts[self.shard.rank], max(map(len, parts))
        whole = self._kernels.zeros([rows * per_token, parts[-1].stop], dtype)
        if len(parts) == 1:
            return Spread(columns, whole, whole, [])
        own = self._kernels.zeros([len(whole), len(columns)], dtype)
        self._most_bytes = max(self._most_bytes, len(whole) * widest * dtype.itemsize)

        def gather(count: int) -> None:
            received = self._all_gather(own[: count * per_token], widest)
            pieces = [each[:, : len(part)] for each, part in zip(received, parts, strict=True)]
            torch.cat(pieces, dim=1, out=whole[: count * per_token])

        return Spread(columns, own, whole, [self._kernels.call(gather, whole, picked=picked)])

    def embed(self, table: Any, first_token: int, hidden: Spread) -> list[Any]:
        """Each rank looks up the tokens in its part of the table."""
        kernels, whole, columns = self._kernels, hidden.whole, hidden.columns
        if not hidden.gather:
            return [kernels.embed(table, whole)]
        self._most_bytes = max(self._most_bytes, whole.nbytes)

        def join(count: int) -> None:
            # All but one rank give zeros, and a sum of integers keeps every bit.
            bits = whole[:count].view(torch.int32)
            torch.sum(self._all_gather(bits, bits.shape[1]), 0, dtype=torch.int32, out=bits)
            hidden.own[:count] = whole[:count, columns.start : columns.stop]

        lookup = kernels.embed(table, whole, first=first_token)
        return [*self._share_samples(), lookup, kernels.call(join, whole)]

    def _share_samples(self) -> list[Any]:
        """Only the leader samples, and a batch can name samples that no host has seen yet."""
        if not isinstance(self._kernels, AsyncBackend):
            return []
        sampled = self._kernels.sampled()[None]
        self._most_bytes = max(self._most_bytes, sampled.nbytes)

        def share(_: int) -> None:
            sampled.copy_(self._all_gather(sampled, sampled.shape[1])[0])

        return [self._kernels.call(share, sampled)]

    def _all_gather(self, values: Tensor, widest: int) -> Tensor:
        """Returns [rank, row, widest]. Collectives need the same size from every rank."""
        size = len(values) * widest * values.dtype.itemsize
        sent, received = self._staging[0][:size], self._staging[1][: size * self.shard.ranks]
        sent.view(values.dtype).view(-1, widest)[:, : values.shape[1]] = values
        self._collectives.all_gather(sent, received)
        return received.view(values.dtype).view(self.shard.ranks, -1, widest)

    @functools.cached_property
    def _staging(self) -> list[Tensor]:
        """Made at the first step, when every size is known."""
        sizes = (self._most_bytes, self._most_bytes * self.shard.ranks)
        return [self._kernels.zeros([size], torch.uint8) for size in sizes]
