"""One rank's memory for LoRA adapters, and how an adapter's content is packed into it."""

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.core.actions import LoadAdapter
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.ops import LORA_BLOCK, Lora, Op, Projection
from kvbaton.models.adapters.content import Update, read_content
from kvbaton.models.adapters.targets import Part, Targets, padded
from kvbaton.models.graph import Graph
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import Symbol


class AdapterStore:
    """Holds this rank's share of the resident adapters, in the layout that `ops.Lora` describes.

    The engine chooses each adapter's slot and its place in the memory. Any thread may call
    `install` while steps run, since the engine chooses only what no step uses.

    A rank has all of each `down`, and its own outputs of each `up`. So ranks change no bit.
    """

    def __init__(self, graph: Graph, plan: MemoryPlan, backend: Backend, shard: Shard) -> None:
        self._targets = Targets(graph)
        self._architecture = graph.architecture
        self._backend = backend
        self._shard = shard
        self._values = backend.zeros([plan.adapter_values], getattr(torch, plan.dtype))
        self._table = backend.zeros([plan.max_adapters, self._targets.num_entries, 4], torch.int32)
        self._in_pairs = backend.wants_lora_in_pairs(self._values.dtype)

    def lora_of(self, op: Op[Symbol]) -> Lora[Tensor] | None:
        """Returns None for an operation that adapters do not change."""
        if not isinstance(op, Projection) or op not in self._targets.parts_by_op:
            return None
        parts = self._targets.parts_by_op[op]
        first = next(index for index, part in enumerate(parts) if self._own_rows(part))
        of_one_expert = parts[first : first + len(parts) // op.weight.num_experts]
        return Lora(
            values=self._values,
            table=self._table,
            first_entry=parts[first].entry,
            part_sizes=tuple(len(self._own_rows(part)) for part in of_one_expert),
            in_pairs=self._in_pairs,
        )

    def install(self, load: LoadAdapter, content: bytearray) -> None:
        """Raises a ValueError if the content is not the adapter's, or does not suit the model."""
        self._backend.activate()
        entries = torch.zeros(self._table.shape[1:], dtype=torch.int32)
        # It goes to a GPU in one copy, since each copy waits for the steps in flight.
        room = torch.empty(load.adapter.num_values, dtype=self._values.dtype)
        num_filled = 0
        for update in read_content(content, load.adapter):
            for part in self._parts_of(update):
                starts = []
                for packed in self._pack(update, part):
                    if num_filled + len(packed) > len(room):
                        raise ValueError("it is larger than its record says")
                    room[num_filled : num_filled + len(packed)] = packed
                    starts.append((load.offset + num_filled) // LORA_BLOCK)
                    num_filled += len(packed)
                entries[part.entry, :3] = torch.tensor([*starts, padded(update.rank) // LORA_BLOCK])
                entries.view(torch.float32)[part.entry, 3] = update.scale
        self._values[load.offset : load.offset + num_filled] = room[:num_filled]
        self._table[load.slot] = entries

    def _own_rows(self, part: Part) -> range:
        return self._shard.part_of(part.stored.outputs, self._architecture)

    def _parts_of(self, update: Update) -> list[Part]:
        parts = self._targets.parts_by_module.get(update.module)
        itemsize = getattr(torch, update.dtype).itemsize
        sizes = [len(factor) // (update.rank * itemsize) for factor in (update.up, update.down)]
        if parts is None or tuple(sizes) != parts[0].module_shape:
            raise ValueError(f"its update of {update.module} does not suit this worker's model")
        return [part for part in parts if self._own_rows(part)]

    def _pack(self, update: Update, part: Part) -> tuple[Tensor, Tensor]:
        dtype = getattr(torch, update.dtype)
        down = torch.frombuffer(update.down, dtype=dtype).view(update.rank, -1)
        up = torch.frombuffer(update.up, dtype=dtype).view(-1, update.rank)
        first_row, own = part.stored.rows_before, self._own_rows(part)
        if num_rows := part.stored.transposed_rows:  # then the update is transposed too
            down, up = up[first_row : first_row + num_rows].T, down.T
        else:
            up = up[first_row + own.start : first_row + own.stop]
        up = functional.pad(up, [0, padded(update.rank) - update.rank])
        return self._in_blocks(down), self._in_blocks(up)

    def _in_blocks(self, factor: Tensor) -> Tensor:
        """Turns [row, column] into [block of rows, column or pair, row in the block], flat."""
        num_rows, num_columns = factor.shape
        side_by_side = 2 if self._in_pairs else 1
        padding = [0, num_columns % side_by_side, 0, padded(num_rows) - num_rows]
        factor = functional.pad(factor, padding).unflatten(1, (-1, side_by_side))
        blocks: Tensor = factor.unflatten(0, (-1, LORA_BLOCK)).transpose(1, 2)
        return blocks.flatten()
