"""Converts between float32 rows and quantised ones, in plain torch."""

import torch
from torch import Tensor

from kvbaton.kernels.formats import E2M1_VALUES, Encoding, QuantizedRows, WeightFormat


def quantize_to_int8(rows: Tensor) -> QuantizedRows[Tensor]:
    """Returns the rows in the format INT8_BY_ROW, each scaled so that its largest value is 127.

    A row's scale is not finite if one of its weights is not, so that the fault stays visible.
    """
    rows = rows.float()
    row_scales = (rows.abs().amax(1) / 127).clamp(min=1e-30)
    codes = (rows / row_scales[:, None]).round_().nan_to_num_(0).to(torch.int8)
    return QuantizedRows(
        codes=codes.view(torch.uint8), scales=torch.ones(len(rows), 1), row_scales=row_scales
    )


def dequantize(rows: QuantizedRows[Tensor], weight_format: WeightFormat) -> Tensor:
    """Returns the float32 weights that the rows stand for, with the inputs in their own order."""
    num_inputs = rows.codes.shape[1]
    group_of_input = torch.arange(num_inputs) // (weight_format.group_size or num_inputs)
    weights = _values_of(rows.codes, weight_format.encoding)
    if rows.zero_points is None:
        weights -= weight_format.encoding.default_zero_point
    else:
        weights -= rows.zero_points[:, group_of_input]
    weights *= rows.scales.float()[:, group_of_input]
    weights *= rows.row_scales[:, None]
    return weights if rows.input_order is None else weights[:, rows.input_order.argsort()]


def _values_of(codes: Tensor, encoding: Encoding) -> Tensor:
    match encoding:
        case Encoding.E2M1:
            return torch.tensor(E2M1_VALUES)[codes.int()]
        case Encoding.E4M3:
            return codes.view(torch.float8_e4m3fn).float()
        case Encoding.INT8:
            return codes.view(torch.int8).float()
        case Encoding.UINT4 | Encoding.UINT8:
            return codes.float()
