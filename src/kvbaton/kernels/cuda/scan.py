"""The recurrence of a gated delta net or of Mamba-2, token by token in float32.

Each row of a value head's matrix, as [value, key], evolves by itself. So a program takes a few
rows, keeps them in registers for a whole span, and touches the pool only at the span's ends.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.convolution import ScanInputs
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.state_pool import (
    ITEM_SIZE,
    StatePool,
    locate,
    num_span_programs,
    read_leg,
    state_items,
)
from kvbaton.kernels.recurrent_ops import VALUE_TILE, StateHead
from kvbaton.state_layout import STATE_RUN

# A row is cut into lines of 128 bytes. Eight threads share each line, so that a sum over the keys
# takes three shuffles, and not the five that it would take with a whole warp along the row.
_LINE_VALUES = 32
_NUM_WARPS = 4
_RUN = tl.constexpr(STATE_RUN)
_PREFETCH_STAGES = tl.constexpr(5)  # a token takes less time than a load from memory


def scan(
    device: Device,
    head: StateHead,
    inputs: ScanInputs,
    skip: Tensor | None,
    pool: StatePool,
    out: Tensor,
    batch: DeviceBatch,
) -> None:
    """With `skip` it is Mamba-2's recurrence, and without, the delta rule. `out` is float32."""
    line = min(head.padded_key_dim, _LINE_VALUES)
    num_tiles = head.num_value_heads * triton.cdiv(head.value_dim, VALUE_TILE)
    device.launch(
        _scan,
        grid=(num_tiles, pool.num_heads, num_span_programs(batch)),
        **pool.arguments(batch),
        vectors=inputs.vectors,
        gates=inputs.gates,
        skip=skip,
        out=out,
        PIECES=inputs.vectors.shape[2],
        VALUE_HEADS=head.num_value_heads,
        VALUE_DIM=head.value_dim,
        TILE=VALUE_TILE,
        LINES=head.padded_key_dim // line,
        LINE=line,
        num_warps=_NUM_WARPS,
    )


@triton.jit
def _sum_over_keys(products: tl.tensor) -> tl.tensor:
    """Each thread first adds up its own part of the lines."""
    return tl.sum(tl.sum(products, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit(do_not_specialize=["block_vectors"])
def _scan(
    header: tl.tensor, work: tl.tensor, block_tables: tl.tensor, pool: tl.tensor, page: tl.tensor,
    block_vectors: tl.tensor, state_offset: tl.tensor, state_stride: tl.tensor,
    vectors: tl.tensor, gates: tl.tensor, skip: tl.tensor, out: tl.tensor, PIECES: tl.constexpr,
    VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TILE: tl.constexpr, LINES: tl.constexpr,
    LINE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Every batch and every number of ranks run the same compiled code, and one loop over tokens.

    A tile's axes are [line, value, key in the line]. Its padding holds zeros.
    """
    pdl_wait(PDL)
    KEYS: tl.constexpr = LINES * LINE
    TILES_PER_HEAD: tl.constexpr = (VALUE_DIM + TILE - 1) // TILE
    tile, head = tl.program_id(0), tl.program_id(1)
    value_head = tile // TILES_PER_HEAD
    line_starts = tl.arange(0, LINES)[:, None, None] * LINE
    in_tile = tl.arange(0, TILE)[None, :, None]
    in_line = tl.arange(0, LINE)[None, None, :]
    # The lines of a row that are in one run share their look-up in a block table.
    runs = head * state_stride + state_offset + (tile * TILE + in_tile) * KEYS
    runs += line_starts // _RUN * _RUN
    in_run = line_starts % _RUN + in_line
    in_value_head = tile % TILES_PER_HEAD * TILE + in_tile
    is_value = in_value_head < VALUE_DIM
    value_at = value_head * VALUE_DIM + in_value_head

    queries = vectors + line_starts + in_line
    keys = queries + KEYS
    values = vectors + 2 * KEYS + value_at
    decays = gates + 2 * value_head + tl.zeros_like(in_tile)  # a scalar would not be prefetched
    if skip is not None:
        skip_weight = tl.load(skip + head * VALUE_HEADS + value_head)

    items, num_items = state_items(header, work)
    for index in range(tl.program_id(2), num_items, tl.num_programs(2)):
        item = items + index * ITEM_SIZE
        first_row, source = tl.load(item), tl.load(item + 1)
        offsets = locate(block_tables + source, runs, source >= 0, page, block_vectors) + in_run
        offsets = tl.multiple_of(offsets, [1, 1, 4])  # which allows loads of 16 bytes
        state = tl.load(pool + offsets, source >= 0, 0.0)
        tl.debug_barrier()  # whatever the layouts, no warp overwrites what another has yet to read
        for leg in range(3):
            end_row, target = read_leg(item, leg)
            for row in tl.range(first_row, end_row, num_stages=_PREFETCH_STAGES):
                row_head = tl.cast(row * tl.num_programs(1) + head, tl.int64)
                vectors_at = row_head * (PIECES * KEYS)
                gates_at = row_head * (2 * VALUE_HEADS)
                key = tl.load(keys + vectors_at)
                value = tl.load(values + vectors_at, is_value, 0.0)
                state *= tl.load(decays + gates_at)
                update = value
                if skip is None:
                    update -= _sum_over_keys(state * key)
                update *= tl.load(decays + gates_at + 1)
                state = tl.fma(update, key, state)
                result = _sum_over_keys(state * tl.load(queries + vectors_at))
                if skip is not None:
                    result += skip_weight * value
                tl.store(out + row_head * (VALUE_HEADS * VALUE_DIM) + value_at, result, is_value)
            first_row = end_row
            if target >= 0:
                offsets = locate(block_tables + target, runs, True, page, block_vectors) + in_run
                tl.store(pool + tl.multiple_of(offsets, [1, 1, 4]), state)
