"""One matrix multiplication, after a kernel that makes its 16-bit operand where that is needed."""

import torch
from torch import Tensor

from kvbaton.kernels.cuda import matmul
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.norm import normalize
from kvbaton.kernels.ops import Linear


@lower.register(Linear)
def _lower(op: Linear[Tensor], workspace: Workspace) -> Lowered:
    device = workspace.device
    dtype: torch.dtype = op.weight.storage.dtype
    x_is_operand = op.x.dtype == dtype and op.norm is None and not op.logits_only
    operand = op.x if x_is_operand else workspace.scratch("operand", op.x.shape, dtype)
    norm = workspace.norm_on_device(op.norm)
    bias = None if op.bias is None else op.bias.to(device.place)
    multiply = matmul.multiply if workspace.exact else matmul.multiply_by_cublas

    def launch(batch: DeviceBatch) -> None:
        if not x_is_operand:
            row_indices = batch.logits_indices if op.logits_only else None
            normalize(device, op.x, norm, operand, batch.num_rows, row_indices)
        multiply(device, operand, op.weight, bias, op.out, batch.num_rows, op.accumulate)

    return Lowered(launch, logits_only=op.logits_only)
