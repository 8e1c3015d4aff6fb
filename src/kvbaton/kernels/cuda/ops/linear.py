"""One matrix multiplication, after a kernel that makes its operand where that is needed."""

from torch import Tensor

from kvbaton.kernels.cuda import matmul, quantized_matmul
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.lora import lower_lora
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.operand import Operand, make_operand
from kvbaton.kernels.ops import Linear


@lower.register(Linear)
def _lower(op: Linear[Tensor], workspace: Workspace) -> Lowered:
    device, matrix = workspace.device, op.weight
    packed = workspace.packed(matrix)
    x_is_operand = workspace.is_operand(op.x, matrix) and op.norm is None and not op.logits_only
    operand = Operand(op.x) if x_is_operand else workspace.operand_for(matrix, len(op.x))
    norm = workspace.norm_on_device(op.norm)
    epilogue = matmul.Epilogue(
        bias=workspace.vector_on_device(op.bias),
        squared_relu=op.squared_relu,
        glu=op.glu if matrix.gated else None,
        accumulate=op.accumulate,
    )
    compute_deltas = lower_lora(op, op.x, workspace, norm=norm)

    def launch(batch: DeviceBatch) -> None:
        num_rows = batch.num_rows
        if not x_is_operand:
            make_operand(
                device,
                op.x,
                norm,
                operand,
                num_rows,
                row_indices=batch.logits_indices if op.logits_only else None,
                input_order=packed.input_order if packed else None,
            )
        deltas = compute_deltas(batch)
        if packed:
            quantized_matmul.multiply(
                device, operand, matrix, packed, op.out, num_rows, epilogue, deltas
            )
        elif workspace.exact or deltas is not None:
            matmul.multiply(device, operand.values, matrix, op.out, num_rows, epilogue, deltas)
        else:
            matmul.multiply_by_cublas(device, operand.values, matrix, op.out, num_rows, epilogue)

    return Lowered(launch, logits_only=op.logits_only)
