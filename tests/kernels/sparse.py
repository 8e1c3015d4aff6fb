"""Cases of sparse attention's two operations, for any back end. It needs no C++ extension.

A case has `sequences`, each with a row of all inputs for every token, and the `cache_shape` of its
layer. `make_ops(backend, max_rows, layer)` returns the operations, and a function that loads rows.
"""

import math
from dataclasses import dataclass, field

import torch

from kvbaton.kernels.ops import RmsNorm, RotaryTable
from kvbaton.kernels.sparse_ops import Indexer, SparseLatentAttention

UNROTATED = 3  # of the values of each of attention's queries


@dataclass
class IndexerCase:
    sequences: list  # a row has the queries, the key and the heads' weights
    heads: int
    head_dim: int
    rotary_dim: int
    top_k: int
    options: dict  # further fields of the operation

    @classmethod
    def random(cls, lengths, heads, head_dim, rotary_dim, top_k, **options):
        sequences = [torch.randn(length, (heads + 1) * head_dim + heads) for length in lengths]
        usual = {
            "norm_weight": torch.rand(head_dim) + 0.5,
            "norm_bias": torch.randn(head_dim),
            "epsilon": 0.1,
            "interleaved": True,
        }
        case = cls(sequences, heads, head_dim, rotary_dim, top_k, usual | options)
        for rows in sequences:
            _, key, _ = case.split(rows)
            key += 0.5  # a mean for the norm to subtract
        return case

    @classmethod
    def exact(cls, lengths, top_k, **options):
        """Many scores tie, or differ only in their last bits.

        A cache of 16 bits or fewer holds small integers, so no back end rounds a score.
        """
        heads, head_dim, rotary_dim = 3, 16, 4
        unrounded = {
            "norm_weight": torch.randint(2, 4, [head_dim]).float(),
            "norm_bias": torch.randint(-1, 2, [head_dim]).float(),
            "epsilon": 0.0,
        }
        case = cls.random(lengths, heads, head_dim, rotary_dim, top_k, **unrounded | options)
        for rows in case.sequences:
            queries, key, head_weights = case.split(rows)
            queries.random_(-1, 2)
            queries.unflatten(1, (heads, head_dim))[:, :, :rotary_dim] = 0
            key.copy_(key.argsort(1) % 2 * 2 - 1)  # with a mean of 0, and a variance of 1
            head_weights.random_(-1, 2).mul_(torch.tensor([1, 2**-8, 2**-17]))
        return case

    @property
    def cache_shape(self):
        return (1, 1, self.head_dim)

    def split(self, rows):
        return rows.split([self.heads * self.head_dim, self.head_dim, self.heads], dim=1)

    def has_choice(self):
        """Says which rows of all sequences have more than `top_k` keys, and so a defined result."""
        return torch.cat([torch.arange(len(rows)) >= self.top_k for rows in self.sequences])

    def make_ops(self, backend, max_rows, layer):
        widths = [part.shape[1] for part in self.split(self.sequences[0])]
        inputs = [backend.zeros([max_rows, width], torch.float32) for width in widths]
        queries, key, head_weights = inputs
        table = _rotary_table(backend, max_rows, self.rotary_dim)
        indexer = Indexer(
            queries=queries,
            key=key,
            head_weights=head_weights,
            cos_sin=table.out,
            kv_cache=layer,
            out=backend.zeros([max_rows, self.top_k], torch.int32),
            **self.options,
        )
        return [table, indexer], lambda rows: _load(inputs, self.split(rows))


@dataclass
class AttentionCase:
    sequences: list  # a row has the absorbed queries, the queries, the latent and the choice
    heads: int
    latent_dim: int
    rotary_dim: int
    top_k: int
    options: dict  # further fields of the operation
    operand: torch.dtype = torch.float32
    own: slice = field(default_factory=lambda: slice(None))  # the heads of one rank

    @classmethod
    def random(cls, lengths, heads, latent_dim, rotary_dim, top_k, never_chosen=(), **options):
        """A row that has nothing to choose gets positions that would give a wrong result."""
        width = (heads + 1) * (latent_dim + rotary_dim) + heads * UNROTATED + top_k
        usual = {
            "norm": RmsNorm(torch.rand(latent_dim) + 0.5, 0.1),
            "scale": 1 / math.sqrt(latent_dim + rotary_dim),
            "interleaved": True,
        }
        sequences = [torch.randn(length, width) for length in lengths]
        for rows in sequences:
            rows[:, -top_k:] = 0
            for position in range(top_k, len(rows)):
                shuffled = torch.randperm(position + 1).tolist()
                allowed = [key for key in shuffled if key not in never_chosen]
                rows[position, -top_k:] = torch.tensor(sorted(allowed[:top_k]))
        return cls(sequences, heads, latent_dim, rotary_dim, top_k, usual | options)

    @property
    def cache_shape(self):
        return (1, 1, self.latent_dim + self.rotary_dim)

    def split(self, rows):
        by_head = [self.heads * self.latent_dim, self.heads * (UNROTATED + self.rotary_dim)]
        return rows.split([*by_head, self.latent_dim + self.rotary_dim, self.top_k], dim=1)

    def own_heads(self, rows):
        return rows.unflatten(1, (self.heads, -1))[:, self.own].flatten(1)

    def make_ops(self, backend, max_rows, layer):
        def own_inputs(rows):
            absorbed, queries, latent, chosen = self.split(rows)
            return self.own_heads(absorbed), self.own_heads(queries), latent, chosen

        dtypes = [backend.operand_dtype(self.operand), torch.float32, torch.float32, torch.int32]
        parts = zip(own_inputs(self.sequences[0]), dtypes, strict=True)
        inputs = [backend.zeros([max_rows, part.shape[1]], dtype) for part, dtype in parts]
        absorbed, queries, latent, chosen = inputs
        table = _rotary_table(backend, max_rows, self.rotary_dim)
        attention = SparseLatentAttention(
            absorbed=absorbed,
            queries=queries,
            latent=latent,
            chosen=chosen,
            cos_sin=table.out,
            kv_cache=layer,
            out=torch.zeros_like(absorbed),
            **self.options,
        )
        return [table, attention], lambda rows: _load(inputs, own_inputs(rows))


def _rotary_table(backend, max_rows, rotary_dim):
    frequencies = 10000 ** -torch.linspace(0, 1, rotary_dim // 2)
    cos_sin = backend.zeros([max_rows, rotary_dim], torch.float32)
    return RotaryTable(frequencies=frequencies, out=cos_sin)


def _load(buffers, parts):
    for buffer, part in zip(buffers, parts, strict=True):
        buffer[: len(part)] = part
