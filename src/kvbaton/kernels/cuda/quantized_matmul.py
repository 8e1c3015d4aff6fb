"""Matrix multiplication with quantised weights. Each output is one sum over the steps, in order.

The weights are the tensor cores' first operand and the tokens their second, as in Machete. The
first operand's height decides between mma and wgmma, so the batch cannot. It is also the operand
that wgmma reads from registers, where codes are widened.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.e4m3 import widen_e4m3
from kvbaton.kernels.cuda.matmul import Epilogue, add_deltas, locate_tile, store_tile
from kvbaton.kernels.cuda.operand import Operand
from kvbaton.kernels.cuda.packing import PackedMatrix
from kvbaton.kernels.cuda.quantized_tiles import choose_quantized_tile
from kvbaton.kernels.cuda.tiles import Tile
from kvbaton.kernels.cuda.widening import widen_codes
from kvbaton.kernels.ops import Matrix

_TMA_ALIGNMENT = 16  # bytes, of each row


def multiply(
    device: Device,
    x: Operand,
    matrix: Matrix[Tensor],
    packed: PackedMatrix,
    out: Tensor,
    num_rows: int,
    epilogue: Epilogue,
    deltas: Tensor | None = None,
) -> None:
    """It is `matmul.multiply` for a matrix that has a format."""
    packing = packed.packing
    height = matrix.rows_per_expert
    tile = choose_quantized_tile(device, packing, num_rows, height)
    arguments = kernel_arguments(x, packed, tile)
    row_bytes = [x.values[0].nbytes, packing.step_bytes]
    uses_tma = device.has_tma and all(size % _TMA_ALIGNMENT == 0 for size in row_bytes)
    if uses_tma:
        codes = packed.codes.flatten(end_dim=-2)
        arguments["x"] = TensorDescriptor.from_tensor(x.values, [tile.rows, packing.step])
        arguments["codes"] = TensorDescriptor.from_tensor(codes, [tile.columns, codes.shape[1]])
    device.launch(
        _multiply,
        grid=(triton.cdiv(num_rows, tile.rows) * triton.cdiv(height, tile.columns),),
        deltas=deltas,
        out=out,
        count=num_rows,
        HEIGHT=height,
        TMA=uses_tma,
        **arguments,
        **epilogue.kernel_arguments(),
        **tile.options(),
    )


def kernel_arguments(x: Operand, packed: PackedMatrix, tile: Tile) -> dict[str, object]:
    """Returns the arguments that a kernel hands on to `sum_quantized_tile`."""
    return {
        "x": x.values,
        "x_scales": x.scales,
        "codes": packed.codes,
        "groups": packed.groups,
        "row_scales": packed.row_scales,
        "PACKING": packed.packing,
        "STAGES": tile.stages,  # only a loop's own `num_stages` prefetches the scales too
    }


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, groups: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, deltas: tl.tensor, out: tl.tensor, count: tl.tensor,
    PACKING: tl.constexpr, HEIGHT: tl.constexpr, GLU: tl.constexpr, SQUARED_RELU: tl.constexpr,
    ADD: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column_tile = locate_tile(count, HEIGHT, ROWS, COLUMNS)
    rows = (row + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < count
    total = sum_quantized_tile(
        x, x_scales, rows, live, row if TMA else None, codes, groups, row_scales,
        0, column_tile, PACKING, ROWS, COLUMNS, DEPTH, STAGES,
    )  # fmt: skip
    total = add_deltas(total, deltas, rows, live, column_tile, HEIGHT, COLUMNS)
    out_rows = out + rows * (HEIGHT if GLU is None else HEIGHT // 2)
    store_tile(
        total, out_rows, live, bias, column_tile, HEIGHT, GLU, ADD, ROWS, COLUMNS, SQUARED_RELU
    )


@triton.jit
def sum_quantized_tile(
    x: tl.tensor, x_scales: tl.tensor, rows: tl.tensor, live: tl.tensor, tma_row: tl.tensor,
    codes: tl.tensor, groups: tl.tensor, row_scales: tl.tensor,
    expert: tl.tensor, column_tile: tl.tensor, PACKING: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [ROWS, COLUMNS] of the product of some `rows` of `x` and one expert's weights.

    With `tma_row`, the rows are consecutive from that one, and `x` and `codes` are descriptors.
    """
    first_column = column_tile * COLUMNS
    columns = (first_column + tl.arange(0, COLUMNS))[:, None]
    first_words = groups + expert * PACKING.group_words * PACKING.padded_rows + columns
    is_grouped: tl.constexpr = PACKING.num_groups > 1
    unroll: tl.constexpr = DEPTH // PACKING.step
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in tl.range(PACKING.num_steps, num_stages=STAGES, loop_unroll_factor=unroll):
        first_code_row = (expert * PACKING.num_steps + step) * PACKING.padded_rows + first_column
        if tma_row is None:
            inputs = _load_inputs(x, rows, live, step, PACKING)
            weights = _load_codes(codes, first_code_row, COLUMNS, PACKING)
        else:
            inputs = x.load([tma_row, step * PACKING.step])
            weights = codes.load([first_code_row, 0])

        group = step * PACKING.step // PACKING.group_size if is_grouped else 0
        if not PACKING.fp8_activations:
            zero_points = None
            if PACKING.has_zero_points:
                zero_points = _load_zero_points(first_words, group, PACKING)
            scale_words = None
            if PACKING.scales_weights:
                scale_words = tl.load(first_words + step * PACKING.padded_rows)
            weights = widen_codes(weights, zero_points, scale_words, inputs.dtype, PACKING)

        if is_grouped and not PACKING.scales_weights:
            scales = _load_scales(first_words, group, PACKING)
            total = tl.fma(tl.dot(weights, inputs.T), scales, total)
        elif PACKING.fp8_activations:
            # FP8 tensor cores keep only about 14 bits of a sum, so each step's is added in float32.
            # With `+`, the compiler would hand the sum back to them.
            total = tl.fma(tl.dot(weights, inputs.T), 1.0, total)
        else:
            total = tl.dot(weights, inputs.T, total)

    if not is_grouped:
        total *= _load_scales(first_words, 0, PACKING)
    total *= tl.load(row_scales + expert * PACKING.padded_rows + columns)
    if x_scales is not None:
        total *= tl.load(x_scales + rows, live, 0.0)[None, :]
    return total.T


@triton.jit
def _load_inputs(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, step: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """Zeros follow a row's last input, so the codes that pad a step may stand for anything."""
    k = step * PACKING.step + tl.arange(0, PACKING.step)[None, :]
    inside = live[:, None]
    if PACKING.num_inputs % PACKING.step != 0:
        inside &= k < PACKING.num_inputs
    return tl.load(x + rows[:, None] * PACKING.num_inputs + k, inside, 0.0)


@triton.jit
def _load_codes(
    codes: tl.tensor, first_row: tl.tensor, COLUMNS: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = PACKING.step if PACKING.fp8_activations else PACKING.step_bytes // 4
    at = tl.arange(0, COLUMNS)[:, None] * width + tl.arange(0, width)[None, :]
    return tl.load(codes + first_row.to(tl.int64) * width + at)


@triton.jit
def _load_scales(first_words: tl.tensor, group: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Returns a column of float32. `first_words` points at the first word of each row."""
    first_bit = group * PACKING.group_bits
    words = tl.load(first_words + first_bit // 32 * PACKING.padded_rows)
    bits = words >> first_bit % 32
    if PACKING.scale_dtype == "float32":
        scales = bits.to(tl.float32, bitcast=True)
    elif PACKING.scale_dtype == "bfloat16":
        scales = (bits << 16).to(tl.float32, bitcast=True)
    elif PACKING.scale_dtype == "float16":
        scales = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif PACKING.scale_dtype == "float8_e4m3fn":
        scales = widen_e4m3(bits.to(tl.uint8), False).to(tl.float32)
    else:  # E8M0 is the exponent of a float32, but its least value is subnormal there
        scales = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _load_zero_points(first_words: tl.tensor, group: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    word = group * (PACKING.group_bits // 32) + PACKING.scale_bits // 32
    return (tl.load(first_words + word * PACKING.padded_rows) >> PACKING.scale_bits % 32) & 0xFF
