"""The adapters' low-rank updates. Two kernels write them, and a matrix multiplication adds them.

An *item* is one row of a matrix multiplication: a token, or a token with one of its experts or
heads. A *tile* has one such item for each of 16 consecutive tokens. Those of its items that need
the same update are computed together, by the program of the first one. The other programs end at
once, so the grid depends on no value in the batch, and a CUDA graph can hold it.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Workspace
from kvbaton.kernels.cuda.operand import Operand, make_operand
from kvbaton.kernels.ops import (
    LORA_BLOCK,
    LORA_SPLITS,
    MAX_LORA_RANK,
    ExpertsGateUp,
    Projection,
    RmsNorm,
)

_BLOCK = tl.constexpr(LORA_BLOCK)
_MAX_RANK = tl.constexpr(MAX_LORA_RANK)
_TILE = tl.constexpr(16)
_DEPTH = tl.constexpr(128)
_COLUMNS = tl.constexpr(128)

# Queues the updates of a batch, and returns their buffer. It returns None if there are none to add.
ComputeDeltas = Callable[[DeviceBatch], Tensor | None]


def lower_lora(
    op: Projection[Tensor],
    x: Tensor,
    workspace: Workspace,
    *,
    norm: RmsNorm[Tensor] | None = None,
    experts: Tensor | None = None,
) -> ComputeDeltas:
    """The buffer has a row for each item, with its values in the order of the stored matrix's rows.

    `experts` are those of a `Routing`. Without them, each expert of the matrix is a head. `x` has
    a row for each token, or with experts maybe one for each item. `norm` must be on the device.
    """
    lora, matrix, device = op.lora, op.weight, workspace.device
    if lora is None:
        return lambda _: None
    max_tokens, items_per_token = (len(x), matrix.num_experts) if experts is None else experts.shape
    max_items = max_tokens * items_per_token
    num_parts = len(lora.part_sizes)
    # A plain matrix has few items, so more programs have to share each one's work.
    num_splits = LORA_SPLITS if items_per_token == 1 else 1
    dtype = lora.values.dtype
    inputs = workspace.scratch("lora inputs", x.shape, dtype) if norm else x
    shrunk_shape = [max_items, num_parts, num_splits, MAX_LORA_RANK]
    shrunk = workspace.scratch("lora shrunk", shrunk_shape, torch.float32)
    deltas = workspace.scratch("lora deltas", [max_items, matrix.rows_per_expert], dtype)
    values_per_token = x.numel() // max_tokens
    shares_inputs = isinstance(op, ExpertsGateUp)
    shared = {
        "experts": experts,
        "values": lora.values,
        "table": lora.table,
        "shrunk": shrunk,
        "first_entry": lora.first_entry,
        "ENTRIES": lora.table.shape[1],
        "EXPERTS": matrix.num_experts,
        "ITEMS": items_per_token,
        "PARTS": num_parts,
        "SPLITS": num_splits,
    }

    def launch(batch: DeviceBatch) -> Tensor | None:
        if not batch.has_adapters:
            return None
        if norm:
            make_operand(device, x, norm, Operand(inputs), batch.num_rows)
        of_batch = {"slots": batch.adapter_slots, "count": batch.num_rows}
        device.launch(
            _shrink,
            grid=(batch.num_rows, items_per_token * num_parts, num_splits),
            x=inputs,
            WIDTH=matrix.num_inputs,
            TOKEN_STRIDE=values_per_token,
            ITEM_STRIDE=0 if shares_inputs else values_per_token // items_per_token,
            **of_batch,
            **shared,
        )
        device.launch(
            _expand,
            grid=(batch.num_rows, items_per_token * num_parts, 2 * num_splits),
            deltas=deltas,
            HEIGHT=matrix.rows_per_expert,
            PART_SIZES=lora.part_sizes,
            GATED=matrix.gated,
            **of_batch,
            **shared,
        )
        return deltas

    return launch


@triton.jit
def _find_entry(
    slots: tl.tensor, experts: tl.tensor, count: tl.tensor, first_entry: tl.tensor,
    ENTRIES: tl.constexpr, EXPERTS: tl.constexpr, ITEMS: tl.constexpr, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the entry for this program's item, the tile's items, and which of those have it too.

    The entry is -1 for an item that has no adapter, or whose expert is on another rank.
    """
    own = tl.program_id(0)
    place = tl.program_id(1) // PARTS
    tokens = own // _TILE * _TILE + tl.arange(0, _TILE)
    live = tokens < count
    items = tokens.to(tl.int64) * ITEMS + place
    slot = tl.load(slots + tokens, live, -1)
    expert = place if experts is None else tl.load(experts + items, live, -1)
    entries = slot * ENTRIES + first_entry + expert * PARTS + tl.program_id(1) % PARTS
    entries = tl.where((slot >= 0) & (expert >= 0) & (expert < EXPERTS), entries, -1)
    entry = tl.sum(tl.where(tokens == own, entries, 0))
    return entry, items, live & (entries == entry)


@triton.jit
def _is_first(members: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(members, tl.arange(0, _TILE), _TILE)) == tl.program_id(0) % _TILE


@triton.jit(do_not_specialize=["count", "first_entry"])
def _shrink(
    x: tl.tensor, slots: tl.tensor, experts: tl.tensor, values: tl.tensor, table: tl.tensor,
    shrunk: tl.tensor, count: tl.tensor, first_entry: tl.tensor, WIDTH: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, ITEM_STRIDE: tl.constexpr, ENTRIES: tl.constexpr,
    EXPERTS: tl.constexpr, ITEMS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `down @ x` over one split of the inputs. The width alone sets the splits."""
    pdl_wait(PDL)
    entry, items, members = _find_entry(
        slots, experts, count, first_entry, ENTRIES, EXPERTS, ITEMS, PARTS
    )
    if (entry >= 0) & _is_first(members):
        split = tl.program_id(2)
        split_width: tl.constexpr = (WIDTH + SPLITS * _DEPTH - 1) // (SPLITS * _DEPTH) * _DEPTH
        down = values + tl.load(table + 4 * entry).to(tl.int64) * _BLOCK
        x_rows = x + (items // ITEMS * TOKEN_STRIDE + items % ITEMS * ITEM_STRIDE)[:, None]
        sums = (items * PARTS + tl.program_id(1) % PARTS) * SPLITS + split
        ranks = tl.arange(0, _BLOCK)[None, :]
        for block in range(tl.load(table + 4 * entry + 2)):
            total = tl.zeros((_TILE, _BLOCK), tl.float32)
            for done in range(0, split_width, _DEPTH):
                k = split * split_width + done + tl.arange(0, _DEPTH)
                a = tl.load(x_rows + k[None, :], members[:, None] & (k[None, :] < WIDTH), 0.0)
                b_at = down + (block * WIDTH + k[:, None]) * _BLOCK + ranks
                b = tl.load(b_at, k[:, None] < WIDTH, 0.0)
                total = tl.dot(a.to(b.dtype), b, total)
            out_at = shrunk + sums[:, None] * _MAX_RANK + block * _BLOCK + ranks
            tl.store(out_at, total, members[:, None])


@triton.jit(do_not_specialize=["count", "first_entry"])
def _expand(
    slots: tl.tensor, experts: tl.tensor, values: tl.tensor, table: tl.tensor, shrunk: tl.tensor,
    deltas: tl.tensor, count: tl.tensor, first_entry: tl.tensor, HEIGHT: tl.constexpr,
    PART_SIZES: tl.constexpr, GATED: tl.constexpr, ENTRIES: tl.constexpr, EXPERTS: tl.constexpr,
    ITEMS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one part's `up @ (scale * shrunk)`. Programs take turns with the tiles of columns.

    An item with no update gets -0.0, the one number whose addition changes no bit.
    """
    pdl_wait(PDL)
    entry, items, members = _find_entry(
        slots, experts, count, first_entry, ENTRIES, EXPERTS, ITEMS, PARTS
    )
    if _is_first(members):
        part = tl.program_id(1) % PARTS
        first_row, size = 0, 0
        for other in tl.static_range(PARTS):
            first_row += tl.where(other < part, PART_SIZES[other], 0)
            size += tl.where(other == part, PART_SIZES[other], 0)
        up = values + tl.load(table + 4 * entry + 1, entry >= 0, 0).to(tl.int64) * _BLOCK
        rank = tl.load(table + 4 * entry + 2, entry >= 0, 0) * _BLOCK
        scale = tl.load(table + 4 * entry + 3, entry >= 0, 0).to(tl.float32, bitcast=True)
        sums = shrunk + ((items * PARTS + part) * SPLITS * _MAX_RANK)[:, None]
        for first in range(tl.program_id(2) * _COLUMNS, size, tl.num_programs(2) * _COLUMNS):
            columns = first + tl.arange(0, _COLUMNS)[None, :]
            total = tl.zeros((_TILE, _COLUMNS), tl.float32)
            for done in range(0, rank, _BLOCK):
                ranks = done + tl.arange(0, _BLOCK)
                a = tl.zeros((_TILE, _BLOCK), tl.float32)
                for split in tl.static_range(SPLITS):
                    a += tl.load(sums + split * _MAX_RANK + ranks[None, :], members[:, None], 0.0)
                b_at = up + (columns // _BLOCK * rank + ranks[:, None]) * _BLOCK + columns % _BLOCK
                b = tl.load(b_at, columns < size, 0.0)
                total = tl.dot((a * scale).to(b.dtype), b, total)
            sign = tl.where(rank == 0, -0x80000000, 0)
            total = (total.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
            stored_rows = 2 * columns + part if GATED else first_row + columns
            out_at = deltas + items[:, None] * HEIGHT + stored_rows
            tl.store(out_at, total.to(deltas.dtype.element_ty), members[:, None] & (columns < size))
