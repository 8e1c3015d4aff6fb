"""Quantised matrices with random codes, in a format for each path through the kernels."""

import dataclasses
import math
from typing import NamedTuple

import torch

from kvbaton.kernels.formats import INT8_BY_ROW, Encoding, QuantizedRows, WeightFormat
from kvbaton.kernels.quantize import dequantize

BF16, F16 = torch.bfloat16, torch.float16


class Scheme(NamedTuple):
    format: WeightFormat
    dtype: torch.dtype = BF16
    fp8_activations: bool = False


SCHEMES = {
    "awq": Scheme(WeightFormat(Encoding.UINT4, 128, "float16", has_zero_points=True), F16),
    "gptq, reordered": Scheme(WeightFormat(Encoding.UINT4, 32, "float16", True, True)),
    "int4 by 48": Scheme(WeightFormat(Encoding.UINT4, 48, "bfloat16")),
    "int4 by row": Scheme(WeightFormat(Encoding.UINT4, None, "float32", has_zero_points=True)),
    "int8 by 96": Scheme(WeightFormat(Encoding.UINT8, 96, "float32", has_zero_points=True)),
    "int8 by 256": Scheme(WeightFormat(Encoding.UINT8, 256, "float8_e4m3fn"), F16),
    "int8 by row": Scheme(INT8_BY_ROW),
    "nvfp4": Scheme(WeightFormat(Encoding.E2M1, 16, "float8_e4m3fn")),
    "mxfp4": Scheme(WeightFormat(Encoding.E2M1, 32, "float8_e8m0fnu")),
    "mxfp4 in float16": Scheme(WeightFormat(Encoding.E2M1, 32, "float8_e8m0fnu"), F16),
    "fp8 by block": Scheme(WeightFormat(Encoding.E4M3, 128)),
    "fp8 by row": Scheme(WeightFormat(Encoding.E4M3), F16),
    "w8a8 by block": Scheme(WeightFormat(Encoding.E4M3, 128), fp8_activations=True),
    "w8a8 by row": Scheme(WeightFormat(Encoding.E4M3), fp8_activations=True),
    "w8a8 by 96": Scheme(WeightFormat(Encoding.E4M3, 96, "float8_e8m0fnu", False, True), F16, True),
}


def random_rows(weight_format, num_rows, num_inputs):
    """Returns rows of about unit length, some formats with scales too small for float16."""
    encoding, shape = weight_format.encoding, (num_rows, weight_format.num_groups(num_inputs))
    codes = torch.randint(1 << encoding.bits, (num_rows, num_inputs), dtype=torch.uint8)
    if encoding is Encoding.E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    scales = torch.ones(shape) if weight_format == INT8_BY_ROW else 2 ** (2 * torch.randn(shape))
    if encoding is not Encoding.INT8 and weight_format.scale_dtype in ("float32", "float8_e8m0fnu"):
        scales *= 1e-9
    scales = scales.clamp(max=448).to(getattr(torch, weight_format.scale_dtype))
    rows = QuantizedRows(codes=codes, scales=scales, row_scales=torch.ones(num_rows))
    if weight_format.has_zero_points:
        end = 17 if encoding is Encoding.UINT4 else 256  # GPTQ stores a zero point less 1
        rows = dataclasses.replace(rows, zero_points=torch.randint(end, shape, dtype=torch.uint8))
    if weight_format.is_reordered:
        rows = dataclasses.replace(rows, input_order=torch.randperm(num_inputs).int())
    lengths = dequantize(rows, weight_format).double().norm(dim=1).float()
    return dataclasses.replace(rows, row_scales=(torch.rand(num_rows) + 0.5) / lengths)


def take(rows, indices):
    return QuantizedRows(
        codes=rows.codes[indices],
        scales=rows.scales[indices],
        row_scales=rows.row_scales[indices],
        zero_points=None if rows.zero_points is None else rows.zero_points[indices],
        input_order=rows.input_order,
    )


def filled(backend, scheme, experts, gated=False):
    """`experts` holds the rows of each. They are given in pieces, and the last piece first."""
    num_rows, num_inputs = experts[0].codes.shape
    matrix = backend.new_matrix(
        num_rows // 2 if gated else num_rows,
        num_inputs,
        scheme.dtype,
        gated=gated,
        num_experts=len(experts),
        weight_format=scheme.format,
    )
    piece = math.ceil(num_rows / 3)
    for expert, rows in enumerate(experts):
        for first in reversed(range(0, num_rows, piece)):
            some = take(rows, slice(first, first + piece))
            backend.fill_quantized(matrix, expert * num_rows + first, some)
    return matrix
