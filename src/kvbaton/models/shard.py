"""Which part of a model each rank of a worker holds.

Ranks split the outputs of every matrix multiplication and never its sums, so their number changes
no bit. The price is an all-gather after each multiplication whose result all ranks read.
"""

import math
from dataclasses import dataclass

from kvbaton.errors import SetupError
from kvbaton.models.architecture import Architecture
from kvbaton.models.symbols import Outputs, Split
from kvbaton.state_layout import state_heads

_PANEL = 32  # the kernels compute outputs in runs of this many


@dataclass(frozen=True)
class Shard:
    """One rank's place among the ranks of its worker."""

    rank: int = 0
    ranks: int = 1

    def everyone(self) -> list["Shard"]:
        return [Shard(rank, self.ranks) for rank in range(self.ranks)]

    def part_of(self, outputs: Outputs, architecture: Architecture) -> range:
        """Returns the outputs that this rank computes."""
        match outputs.split:
            case Split.NONE:
                return range(outputs.size)
            case Split.EVENLY:
                return self.even_part(outputs.size)
            case Split.BY_QUERY_HEAD:
                heads = self.query_heads(architecture)
                head_size = outputs.size // architecture.num_attention_heads
            case Split.BY_KV_HEAD:
                heads = self.kv_heads(architecture)
                head_size = outputs.size // architecture.num_key_value_heads
            case Split.BY_STATE_HEAD:
                heads = self.state_heads(architecture)
                head_size = outputs.size // architecture.num_state_heads
            case Split.WITH_EXPERT:
                return range(outputs.size if outputs.owner in self.experts(architecture) else 0)
            case Split.WITH_QUERY_HEAD:
                return range(outputs.size if outputs.owner in self.query_heads(architecture) else 0)
        return range(heads.start * head_size, heads.stop * head_size)

    def experts(self, architecture: Architecture) -> range:
        """Returns those that this rank has under expert parallelism."""
        num_experts = architecture.experts.num_experts if architecture.experts else 0
        return _part(num_experts, self.rank, self.ranks)

    def even_part(self, total: int) -> range:
        """The parts are whole panels, unless there are too few of those to be even."""
        unit = _PANEL if total >= 4 * _PANEL * self.ranks else 1
        units = _part(math.ceil(total / unit), self.rank, self.ranks)
        return range(units.start * unit, min(units.stop * unit, total))

    def kv_heads(self, architecture: Architecture) -> range:
        """With more ranks than KV heads, several ranks each keep a copy of one."""
        heads = _part(architecture.num_key_value_heads, self.rank, self.ranks)
        return range(heads.start, max(heads.stop, heads.start + 1))

    def state_heads(self, architecture: Architecture) -> range:
        return state_heads(architecture.num_state_heads, self.rank, self.ranks)

    def query_heads(self, architecture: Architecture) -> range:
        """Ranks that have the same KV head share out that head's query heads."""
        kv_heads = self.kv_heads(architecture)
        sharers = [each for each in self.everyone() if each.kv_heads(architecture) == kv_heads]
        group = architecture.num_attention_heads // architecture.num_key_value_heads
        own = _part(group * len(kv_heads), sharers.index(self), len(sharers))
        first = kv_heads.start * group
        return range(first + own.start, first + own.stop)

    def check(self, architecture: Architecture, *, expert_parallel: bool = False) -> None:
        """Raises a SetupError if some rank would be left with nothing to compute."""
        sizes = [
            architecture.num_attention_heads,
            architecture.hidden_size,
            architecture.intermediate_size,
            architecture.vocab_size,
        ]
        if architecture.num_state_heads:
            sizes.append(architecture.num_state_heads)
        if experts := architecture.experts:
            sizes.append(experts.num_experts if expert_parallel else experts.intermediate_size)
            if experts.shared_size:
                sizes.append(experts.shared_size)
        if self.ranks <= min(sizes):
            return
        cause = ""
        if experts and expert_parallel and experts.num_experts == min(sizes):
            cause = ", since --enable-expert-parallel needs an expert for each rank"
        raise SetupError(
            f"this model can be shared among at most {min(sizes)} ranks, not {self.ranks}{cause}; "
            "lower --tensor-parallel-size, --prefill-tp or --decode-tp"
        )


WHOLE = Shard()


def _part(total: int, index: int, num_parts: int) -> range:
    return range(total * index // num_parts, total * (index + 1) // num_parts)
