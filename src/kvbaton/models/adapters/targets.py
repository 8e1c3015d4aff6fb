"""The parts of a model's matrices that an adapter can update, and the memory that that takes."""

from collections.abc import Mapping
from typing import NamedTuple

from kvbaton.checkpoint.names import key_of
from kvbaton.kernels.ops import (
    LORA_BLOCK,
    LORA_SPLITS,
    MAX_LORA_RANK,
    ExpertsOp,
    Linear,
    Projection,
)
from kvbaton.kernels.padding import round_up
from kvbaton.models.graph import Graph, weight_of
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import Stored, Symbol, module_of


class Part(NamedTuple):
    """The rows that one module gives to one matrix. Each part has an entry in a `Lora`'s table."""

    entry: int
    stored: Stored
    num_inputs: int  # of the matrix
    is_in_routed_expert: bool

    @property
    def module_shape(self) -> tuple[int, int]:
        """Returns the outputs and the inputs of the whole module, as transformers has it."""
        return self.stored.tensor_rows, self.stored.tensor_columns(self.num_inputs)


class Targets:
    """Lists every matrix of a graph but the embeddings and the head, part by part.

    A module has several parts if it is fused, like `qkv_proj`, or is taken apart by heads.
    """

    def __init__(self, graph: Graph) -> None:
        self.parts_by_op: dict[Projection[Symbol], list[Part]] = {}
        self.parts_by_module: dict[str, list[Part]] = {}  # by `key_of` its name
        self.num_entries = 0
        self._architecture = graph.architecture
        for op in graph.ops:
            if isinstance(op, Projection) and not (isinstance(op, Linear) and op.logits_only):
                self._add(op)

    def _add(self, op: Projection[Symbol]) -> None:
        parts = self.parts_by_op[op] = []
        for stored in weight_of(op.weight).parts:
            part = Part(self.num_entries, stored, op.weight.num_inputs, isinstance(op, ExpertsOp))
            self.num_entries += 1
            parts.append(part)
            self.parts_by_module.setdefault(key_of(module_of(stored.name)), []).append(part)

    def num_values(self, ranks: Mapping[str, int]) -> int:
        """Counts the values, with their padding, of an adapter that gives modules these ranks."""
        return sum(
            padded(rank) * (round_up(part.num_inputs, 2) + padded(part.stored.outputs.size))
            for module, rank in ranks.items()
            for part in self.parts_by_module[module]
        )

    def dense_modules(self) -> list[str]:
        by_module = self.parts_by_module.items()
        return [module for module, parts in by_module if not parts[0].is_in_routed_expert]

    def scratch_bytes_per_token(self, shard: Shard) -> int:
        """Estimates a GPU's buffers for the updates, one for each shape. A CPU needs less."""
        sizes = set()
        for op, parts in self.parts_by_op.items():
            own = [len(shard.part_of(part.stored.outputs, self._architecture)) for part in parts]
            parts_per_expert = len(parts) // op.weight.num_experts
            own_experts = sum(1 for size in own if size) // parts_per_expert
            items = op.top_k if isinstance(op, ExpertsOp) else own_experts
            sums = parts_per_expert * (LORA_SPLITS if items == 1 else 1) * MAX_LORA_RANK
            sizes.add(items * (2 * sum(own) // own_experts + 4 * sums) + 2 * op.weight.num_inputs)
        return sum(sizes)


def padded(size: int) -> int:
    return round_up(size, LORA_BLOCK)
