"""Which part of a model each rank of a worker holds.

Ranks split the outputs of every product and never its sums, so their number changes no bit.
"""

from dataclasses import dataclass

from kvbaton.errors import SetupError
from kvbaton.models.config import Architecture

_PANEL = 32  # the kernels compute outputs in runs of this many


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def everyone(self) -> list["Shard"]:
        return [Shard(rank, self.ranks) for rank in range(self.ranks)]

    def outputs(self, total: int) -> range:
        unit = _PANEL if total >= 4 * _PANEL * self.ranks else 1
        units = _part(-(-total // unit), self.rank, self.ranks)
        return range(units.start * unit, min(units.stop * unit, total))

    def kv_heads(self, shape: Architecture) -> range:
        """With more ranks than KV heads, several ranks each keep a copy of one."""
        heads = _part(shape.num_key_value_heads, self.rank, self.ranks)
        return range(heads.start, max(heads.stop, heads.start + 1))

    def query_heads(self, shape: Architecture) -> range:
        heads, copies = self.kv_heads(shape), self.copies(shape)
        group = shape.num_attention_heads // shape.num_key_value_heads
        own = _part(group * len(heads), copies.index(self), len(copies))
        return range(heads.start * group + own.start, heads.start * group + own.stop)

    def copies(self, shape: Architecture) -> list["Shard"]:
        """The ranks that have this one's KV heads, itself included."""
        return [each for each in self.everyone() if each.kv_heads(shape) == self.kv_heads(shape)]

    def check(self, shape: Architecture) -> None:
        inner = shape.experts.intermediate_size if shape.experts else shape.intermediate_size
        sizes = (shape.hidden_size, shape.intermediate_size, inner, shape.vocab_size)
        if self.ranks > (most := min(shape.num_attention_heads, *sizes)):
            raise SetupError(
                f"this model can be shared among at most {most} ranks, not {self.ranks}; "
                "lower --prefill-tp or --decode-tp"
            )


WHOLE = Shard()


def _part(total: int, index: int, parts: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)
