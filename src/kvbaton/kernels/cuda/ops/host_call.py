"""A call into Python. What it queues is recorded into the CUDA graph, like any launch."""

from torch import Tensor

from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.ops import HostCall


@lower.register(HostCall)
def _lower(op: HostCall[Tensor], workspace: Workspace) -> Lowered:
    return Lowered(lambda batch: op.action(batch.num_rows), logits_only=op.logits_only)
