"""The causal convolution of a recurrent layer, and all else that tokens can do in parallel.

One kernel only reads the earlier inputs in the states, and a second one then replaces them. So no
program can overwrite what another has yet to read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import NUM_LIVE_ROWS, DeviceBatch
from kvbaton.kernels.cuda.device import pdl_wait
from kvbaton.kernels.cuda.lowering import Workspace
from kvbaton.kernels.cuda.state_pool import (
    ITEM_SIZE,
    ROW_SIZE,
    StatePool,
    locate,
    num_span_programs,
    read_leg,
    state_items,
)
from kvbaton.kernels.recurrent_ops import L2_NORM_EPSILON, GatedDeltaNet, LinearAttention, Mamba2

_TILE_ROWS = 8
_FLOAT32_MAX = torch.finfo(torch.float32).max  # Triton takes a larger constant as float64
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)


class Piece(NamedTuple):
    """The channels of one program: a state head's query, its key, or a run of its values."""

    size: int  # at most the padded size of a key
    column: int  # in `x`
    channel: int  # in the convolution's weights
    place: int  # of its oldest input, in the state head


_PIECE_SIZE = tl.constexpr(len(Piece._fields))


class ScanInputs(NamedTuple):
    vectors: Tensor  # [row, state head, piece, padded key_dim], padded with zeros
    # [row, value head, 2]: the decay, and then what scales the update: sigmoid(beta), or dt
    gates: Tensor


class Convolution:
    """Turns a layer's projected inputs into those of its scan."""

    def __init__(self, op: LinearAttention[Tensor], pool: StatePool, workspace: Workspace) -> None:
        self._op, self._pool, self._device = op, pool, workspace.device
        head, max_rows = op.head, len(op.x)
        pieces = [_pieces_of(op, index, pool.num_heads) for index in range(pool.num_heads)]
        self._pieces = torch.tensor(pieces, dtype=torch.int32).to(workspace.device.place)
        vectors_shape = [max_rows, pool.num_heads, len(pieces[0]), head.padded_key_dim]
        gates_shape = [max_rows, pool.num_heads * head.num_value_heads, 2]
        self.out = ScanInputs(
            vectors=workspace.scratch("scan vectors", vectors_shape, torch.float32),
            gates=workspace.scratch("scan gates", gates_shape, torch.float32),
        )
        self._vectors = {
            name: workspace.vector_on_device(getattr(op, name))
            for name in ("conv_weight", "conv_bias", "a_log", "dt_bias")
        }

    def launch(self, batch: DeviceBatch) -> None:
        op, head = self._op, self._op.head
        num_heads, num_pieces, _ = self._pieces.shape
        columns = op.input_columns(num_heads)
        projected_gates = op.ba if isinstance(op, GatedDeltaNet) else op.x
        shared = self._pool.arguments(batch) | {
            "x": op.x,
            "x_width": op.x.stride(0),
            "pieces": self._pieces,
            "CONV_SIZE": head.conv_size,
            "CONV_ROW_SIZE": head.conv_row_size,
            "BLOCK": head.padded_key_dim,
        }
        self._device.launch(
            _convolve,
            grid=(triton.cdiv(batch.num_rows, _TILE_ROWS), num_pieces, num_heads),
            **shared,
            **self._vectors,
            num_channels=num_heads * head.num_channels,
            projected_gates=projected_gates,
            gates_width=projected_gates.stride(0),
            dt_start=columns.dt.start,
            dt_stride=columns.dt.stride,
            beta_start=columns.beta.start if columns.beta else None,
            vectors=self.out.vectors,
            gates=self.out.gates,
            MIN_DT=op.min_dt if isinstance(op, Mamba2) else None,
            MAX_DT=min(op.max_dt, _FLOAT32_MAX) if isinstance(op, Mamba2) else None,
            QUERY_SCALE=head.key_dim**-0.5 if isinstance(op, GatedDeltaNet) else None,
            VALUE_HEADS=head.num_value_heads,
            HEADS_BLOCK=triton.next_power_of_2(head.num_value_heads),
            ROWS=_TILE_ROWS,
        )
        if head.conv_size > 1:
            self._device.launch(
                _save_inputs,
                grid=(num_pieces, num_heads, num_span_programs(batch)),
                **shared,
                AGES=triton.next_power_of_2(head.conv_size - 1),
            )


def _pieces_of(op: LinearAttention[Tensor], index: int, num_heads: int) -> list[Piece]:
    """Returns those of one state head: the query, the key, and then the values."""
    head = op.head
    columns, channels = op.input_columns(num_heads), op.conv_channels(num_heads)
    inputs = [
        (head.key_dim, columns.query, channels.query),
        (head.key_dim, columns.key, channels.key),
        (head.num_values, columns.value, channels.value),
    ]
    pieces, place = [], head.num_value_heads * head.matrix_size
    for size, in_x, in_weights in inputs:
        for first in range(0, size, head.padded_key_dim):
            piece = Piece(
                size=min(size - first, head.padded_key_dim),
                column=in_x.of(index, size).start + first,
                channel=in_weights.of(index, size).start + first,
                place=place + first,
            )
            pieces.append(piece)
        place += size
    return pieces


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of `1 + small`, which would spoil a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    log1p = tl.where(rounded == 0.0, small, tl.log(1.0 + small) * (small / rounded))
    return tl.where(x > 0.0, x + log1p, log1p)


# The arguments that vary with the number of ranks must not shape the code: see `_convolve`.
_BY_RANK = ["block_vectors", "x_width"]
_GATES_BY_RANK = ["gates_width", "dt_start", "dt_stride", "beta_start"]


@triton.jit(do_not_specialize=[*_BY_RANK, *_GATES_BY_RANK, "num_channels"])
def _convolve(
    header: tl.tensor, work: tl.tensor, block_tables: tl.tensor, pool: tl.tensor, page: tl.tensor,
    block_vectors: tl.tensor, state_offset: tl.tensor, state_stride: tl.tensor, x: tl.tensor,
    x_width: tl.tensor, pieces: tl.tensor, conv_weight: tl.tensor, conv_bias: tl.tensor,
    num_channels: tl.tensor, projected_gates: tl.tensor, gates_width: tl.tensor,
    dt_start: tl.tensor, dt_stride: tl.tensor, beta_start: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, vectors: tl.tensor, gates: tl.tensor, MIN_DT: tl.constexpr,
    MAX_DT: tl.constexpr, QUERY_SCALE: tl.constexpr, VALUE_HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, CONV_SIZE: tl.constexpr, CONV_ROW_SIZE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one piece of some rows, which may be of different spans.

    Every batch and every number of ranks run the same compiled code, so the order of the L2 norm's
    sum is the same too. The programs that have a query also compute their state head's gates.
    """
    pdl_wait(PDL)
    num_live_rows = tl.load(header + NUM_LIVE_ROWS)
    if tl.program_id(0) * ROWS >= num_live_rows:
        return
    piece, head = tl.program_id(1), tl.program_id(2)
    own_piece = pieces + (head * tl.num_programs(1) + piece) * _PIECE_SIZE
    at = tl.arange(0, BLOCK)[None, :]
    in_piece = at < tl.load(own_piece)
    columns = tl.load(own_piece + 1) + at
    channels = tl.load(own_piece + 2) + at
    places = head * state_stride + state_offset + tl.load(own_piece + 3) + at

    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    is_live = rows < num_live_rows
    items, num_items = state_items(header, work)
    state_rows = items + num_items * ITEM_SIZE + rows * ROW_SIZE
    first_rows = tl.load(state_rows, is_live, 0)
    tables = tl.load(state_rows + 1, is_live, -1)
    reads_state = tl.max(((tables >= 0) & (rows - first_rows < CONV_SIZE - 1)).to(tl.int32))

    total = tl.zeros([ROWS, BLOCK], tl.float32)
    if conv_bias is not None:
        total += tl.load(conv_bias + channels, in_piece, 0.0)
    for tap in tl.static_range(CONV_SIZE):
        input_rows = rows - (CONV_SIZE - 1 - tap)
        in_span = is_live & (input_rows >= first_rows)
        inputs = tl.load(x + input_rows.to(tl.int64) * x_width + columns, in_span & in_piece, 0.0)
        if tap < CONV_SIZE - 1:  # noqa: SIM102
            if reads_state != 0:
                in_state = (input_rows < first_rows) & (tables >= 0) & in_piece
                numbers = places + (rows - first_rows + tap) * CONV_ROW_SIZE
                offsets = locate(block_tables + tables, numbers, in_state, page, block_vectors)
                inputs = tl.where(in_state, tl.load(pool + offsets, in_state, 0.0), inputs)
        weights = tl.load(conv_weight + tap * num_channels + channels, in_piece, 0.0)
        total += inputs * weights
    total = silu(total)
    if QUERY_SCALE is not None:  # noqa: SIM102
        if piece < 2:
            total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + _L2_NORM_EPSILON)
            total *= tl.where(piece == 0, QUERY_SCALE, 1.0)
    row_heads = rows.to(tl.int64) * tl.num_programs(2) + head
    tl.store(vectors + (row_heads * tl.num_programs(1) + piece) * BLOCK + at, total, is_live)

    if piece == 0:
        value_heads = tl.arange(0, HEADS_BLOCK)[None, :]
        is_head = value_heads < VALUE_HEADS
        wanted = is_live & is_head
        projected = projected_gates + rows.to(tl.int64) * gates_width
        projected += head * dt_stride + value_heads
        dt = tl.load(projected + dt_start, wanted, 0.0)
        dt = _softplus(dt + tl.load(dt_bias + head * VALUE_HEADS + value_heads, is_head, 0.0))
        if beta_start is None:
            dt = tl.where(dt < MIN_DT, MIN_DT, dt)
            dt = tl.where(dt > MAX_DT, MAX_DT, dt)
            rate = dt
        else:
            rate = 1.0 / (1.0 + tl.exp(-tl.load(projected + beta_start, wanted, 0.0)))
        a = tl.exp(tl.load(a_log + head * VALUE_HEADS + value_heads, is_head, 0.0))
        own_gates = gates + (row_heads * VALUE_HEADS + value_heads) * 2
        tl.store(own_gates, tl.exp(-a * dt), wanted)
        tl.store(own_gates + 1, rate, wanted)


@triton.jit(do_not_specialize=_BY_RANK)
def _save_inputs(
    header: tl.tensor, work: tl.tensor, block_tables: tl.tensor, pool: tl.tensor, page: tl.tensor,
    block_vectors: tl.tensor, state_offset: tl.tensor, state_stride: tl.tensor, x: tl.tensor,
    x_width: tl.tensor, pieces: tl.tensor, CONV_SIZE: tl.constexpr, CONV_ROW_SIZE: tl.constexpr,
    AGES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the latest inputs of one piece, in a span's checkpoint and then in its own state.

    After a short span, some of them come from the state before it, and move within the same blocks.
    """
    pdl_wait(PDL)
    piece, head = tl.program_id(0), tl.program_id(1)
    own_piece = pieces + (head * tl.num_programs(0) + piece) * _PIECE_SIZE
    at = tl.arange(0, BLOCK)[None, :]
    ages = tl.arange(0, AGES)[:, None]
    inside = (ages < CONV_SIZE - 1) & (at < tl.load(own_piece))
    columns = tl.load(own_piece + 1) + at
    places = head * state_stride + state_offset + tl.load(own_piece + 3) + ages * CONV_ROW_SIZE + at
    items, num_items = state_items(header, work)
    for index in range(tl.program_id(2), num_items, tl.num_programs(2)):
        item = items + index * ITEM_SIZE
        first_row, source = tl.load(item), tl.load(item + 1)
        for leg in range(2):
            end_row, target = read_leg(item, leg)
            if target >= 0:
                rows = end_row - (CONV_SIZE - 1) + ages
                in_span = inside & (rows >= first_row)
                inputs = tl.load(x + rows.to(tl.int64) * x_width + columns, in_span, 0.0)
                in_state = inside & (rows < first_row) & (source >= 0)
                numbers = places + (end_row - first_row) * CONV_ROW_SIZE
                offsets = locate(block_tables + source, numbers, in_state, page, block_vectors)
                inputs = tl.where(in_state, tl.load(pool + offsets, in_state, 0.0), inputs)
                tl.debug_barrier()  # one thread overwrites what another has just read
                offsets = locate(block_tables + target, places, inside, page, block_vectors)
                tl.store(pool + offsets, inputs, inside)
