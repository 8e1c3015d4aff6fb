"""How a quantised matrix lies in a GPU's memory.

A row's inputs are cut into steps, each of which is one `tl.dot`. One step's codes lie together for
all rows, so a tile of any height reads one contiguous piece. Gate and up rows alternate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.matmul import runs_of_rows
from kvbaton.kernels.formats import SCALE_BYTES, Encoding, QuantizedRows, WeightFormat
from kvbaton.kernels.ops import Matrix
from kvbaton.kernels.padding import round_up

MAX_STEP = 128  # inputs. It sets the order of the sums
ROW_MULTIPLE = 128  # rows are padded to the widest tile, so that no load of weights needs a mask
THREADS_PER_ROW = 4  # in a tensor core's first operand
_WORD_BYTES = 4
_MIN_FP8_STEP = 32  # an FP8 tensor core instruction takes this many inputs
_SECTION_ALIGNMENT = 128


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The layout of one matrix, and its arithmetic. Kernels take it as one constexpr."""

    encoding: str
    code_bits: int
    scale_dtype: str
    scale_bits: int
    has_zero_points: bool
    group_bits: int  # of a group's scale, and of the zero point that follows it
    num_inputs: int
    padded_rows: int  # of one expert
    step: int
    num_steps: int
    group_size: int
    num_groups: int
    # The codes stay bytes in their own order, for FP8 tensor cores. Otherwise they are widened.
    fp8_activations: bool
    # A code times its scale is exact in 16 bits, so the weights are scaled and not their sums.
    scales_weights: bool
    run: int  # how many consecutive inputs one thread holds for a tensor core

    @classmethod
    def of(cls, matrix: Matrix[Tensor], device: Device, *, fp8_activations: bool) -> "Packing":
        weight_format = matrix.format
        assert weight_format
        num_groups = weight_format.num_groups(matrix.num_inputs)
        group_size = weight_format.group_size or matrix.num_inputs
        scales_weights = num_groups > 1 and _scaling_is_exact(weight_format, matrix.dtype)
        if num_groups == 1:
            step = MAX_STEP
        elif scales_weights:
            step = _WORD_BYTES * group_size  # one word holds a step's scales
        else:
            step = math.gcd(group_size, MAX_STEP)
        scale_bytes = group_bytes = SCALE_BYTES[weight_format.scale_dtype]
        if weight_format.has_zero_points:
            # If a shift that varies led to a weight, Triton would pass it through shared memory.
            group_bytes = round_up(scale_bytes + 1, _WORD_BYTES)
        suits_fp8 = weight_format.encoding is Encoding.E4M3 and step >= _MIN_FP8_STEP
        return cls(
            encoding=weight_format.encoding.value,
            code_bits=weight_format.encoding.bits,
            scale_dtype=weight_format.scale_dtype,
            scale_bits=8 * scale_bytes,
            has_zero_points=weight_format.has_zero_points,
            group_bits=8 * group_bytes,
            num_inputs=matrix.num_inputs,
            padded_rows=round_up(matrix.rows_per_expert, ROW_MULTIPLE),
            step=step,
            num_steps=math.ceil(matrix.num_inputs / step),
            group_size=group_size,
            num_groups=num_groups,
            fp8_activations=fp8_activations and suits_fp8,
            scales_weights=scales_weights,
            run=2 if device.has_wgmma else 4,
        )

    @property
    def step_bytes(self) -> int:
        """Counts the bytes of one row's codes in one step."""
        return self.step * self.code_bits // 8

    @property
    def group_words(self) -> int:
        """Counts the words of one row's scales and zero points."""
        return math.ceil(self.num_groups * self.group_bits / 32)


def _scaling_is_exact(weight_format: WeightFormat, dtype: str) -> bool:
    """It is for NVFP4, and for MXFP4 in bfloat16. float16 lacks the range of an E8M0 scale."""
    if weight_format.encoding is not Encoding.E2M1 or weight_format.group_size not in (16, 32):
        return False
    if weight_format.scale_dtype == "float8_e8m0fnu":
        return dtype == "bfloat16"
    return weight_format.scale_dtype == "float8_e4m3fn"


class PackedMatrix(NamedTuple):
    """Views of the sections of a matrix's storage.

    Scales and zero points are packed into int32 words, since Triton does not prefetch a load of
    narrower elements.
    """

    packing: Packing
    codes: Tensor  # [expert, step, row, word], or [expert, step, row, input] in FP8
    groups: Tensor  # [expert, word, row]: the scales and zero points
    row_scales: Tensor  # [expert, row]
    input_order: Tensor | None  # [expert, input]

    @classmethod
    def over(cls, matrix: Matrix[Tensor], packing: Packing) -> "PackedMatrix":
        shapes = _section_shapes(matrix, packing)
        sections = matrix.storage.split([_section_words(shape) for shape in shapes])
        codes, groups, row_scales, input_order = (
            section[: math.prod(shape)].view(shape)
            for section, shape in zip(sections, shapes, strict=True)
        )
        return cls(
            packing,
            codes=codes.view(torch.float8_e4m3fn) if packing.fp8_activations else codes,
            groups=groups,
            row_scales=row_scales.view(torch.float32),
            input_order=input_order if input_order.numel() else None,
        )


def storage_words(matrix: Matrix[Tensor], packing: Packing) -> int:
    """Returns the length of the matrix's storage, which is int32."""
    return sum(_section_words(shape) for shape in _section_shapes(matrix, packing))


def _section_shapes(matrix: Matrix[Tensor], packing: Packing) -> list[list[int]]:
    assert matrix.format
    experts, rows = matrix.num_experts, packing.padded_rows
    return [
        [experts, packing.num_steps, rows, packing.step_bytes // _WORD_BYTES],
        [experts, packing.group_words, rows],
        [experts, rows],
        [experts, matrix.num_inputs if matrix.format.is_reordered else 0],
    ]


def _section_words(shape: list[int]) -> int:
    return round_up(math.prod(shape), _SECTION_ALIGNMENT // _WORD_BYTES)


def fill(
    matrix: Matrix[Tensor], packing: Packing, first_row: int, rows: QuantizedRows[Tensor]
) -> None:
    """Packs the rows on the device, which needs a few times their codes' bytes meanwhile."""
    packed = PackedMatrix.over(matrix, packing)
    place = matrix.storage.device
    codes = _pack_codes(rows.codes.to(place), packing)
    groups = _pack_groups(rows, packing).to(place)
    for source, expert, stored in runs_of_rows(matrix, first_row, len(codes)):
        packed.codes.view(torch.int32)[expert, :, stored] = codes[source].transpose(0, 1)
        packed.groups[expert, :, stored] = groups[source].T
        packed.row_scales[expert, stored] = rows.row_scales[source]
        if packed.input_order is not None:
            assert rows.input_order is not None
            packed.input_order[expert] = rows.input_order


def _pack_codes(codes: Tensor, packing: Packing) -> Tensor:
    """Returns int32 [row, step, word]. `widening.widen_codes` undoes it."""
    num_rows = len(codes)
    codes = _padded(codes, packing.num_steps * packing.step)
    if packing.encoding == Encoding.UINT8:
        codes ^= 0x80  # the signed byte that is 128 less
    if not packing.fp8_activations:
        # The codes that one thread multiplies come together, so that no thread needs another's.
        runs = codes.view(num_rows, packing.num_steps, -1, THREADS_PER_ROW, packing.run)
        by_thread = runs.transpose(2, 3)
        # Even codes go to a word's low half and odd ones to its high half. So one shift and one
        # mask give a register with two neighbouring 16-bit weights.
        pairs = by_thread.reshape(num_rows, -1, 16 // packing.code_bits, 2)
        codes = pairs.transpose(2, 3).reshape(num_rows, -1)
    if packing.code_bits == 4:
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return codes.view(torch.int32).view(num_rows, packing.num_steps, -1)


def _pack_groups(rows: QuantizedRows[Tensor], packing: Packing) -> Tensor:
    """Returns int32 [row, word]."""
    num_rows, num_groups = rows.scales.shape
    scale_bytes = packing.scale_bits // 8
    groups = rows.codes.new_zeros(num_rows, num_groups, packing.group_bits // 8)
    groups[:, :, :scale_bytes].view(rows.scales.dtype)[:, :, 0] = rows.scales
    if rows.zero_points is not None:
        groups[:, :, scale_bytes] = rows.zero_points
    return _padded(groups.flatten(1), _WORD_BYTES * packing.group_words).view(torch.int32)


def _padded(rows: Tensor, width: int) -> Tensor:
    """Returns a copy with zeros at the end of each row."""
    padded = rows.new_zeros(len(rows), width)
    padded[:, : rows.shape[1]] = rows
    return padded
