"""A matrix multiplication with the adapters' low-rank updates, in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.interface import NO_ADAPTER
from kvbaton.kernels.ops import LORA_BLOCK, Lora, Projection


def project(op: Projection[Tensor], x: Tensor, adapter_slots: Tensor, expert: int = 0) -> Tensor:
    """Multiplies by one expert of the matrix. `adapter_slots` has the slot of each row of `x`."""
    matrix = op.weight.storage.unflatten(0, (op.weight.num_experts, -1))[expert]
    product = functional.linear(x, matrix)
    if op.lora is None:
        return product
    for slot in set(adapter_slots.tolist()) - {NO_ADAPTER}:
        rows = adapter_slots == slot
        first_entry = op.lora.first_entry + expert * len(op.lora.part_sizes)
        deltas = [
            _delta(op.lora, op.lora.table[slot, first_entry + part], x[rows], size)
            for part, size in enumerate(op.lora.part_sizes)
        ]
        product[rows] += torch.cat(deltas, dim=1)
    return product


def _delta(lora: Lora[Tensor], entry: Tensor, x: Tensor, num_outputs: int) -> Tensor:
    down_at, up_at, rank_blocks = entry[:3].tolist()
    scale = entry.view(torch.float32)[3]

    def read(at: int, num_blocks: int, length: int) -> Tensor:
        """Returns [length, the values of all blocks]."""
        runs = lora.values.view(-1, LORA_BLOCK)[at : at + num_blocks * length]
        return runs.view(num_blocks, length, LORA_BLOCK).transpose(0, 1).flatten(1).float()

    down = read(down_at, rank_blocks, x.shape[1])
    up = read(up_at, math.ceil(num_outputs / LORA_BLOCK), rank_blocks * LORA_BLOCK)
    return (scale * (x @ down) @ up)[:, :num_outputs]
