"""One rank's forward pass, ready to run."""

from collections.abc import Sequence

from torch import Tensor

from kvbaton.kernels.interface import Backend, Batch
from kvbaton.kernels.ops import CacheOp, Op


class Decoder:
    """A model's operations, lowered to one program over buffers that every step reuses.

    Only one thread may call `forward`. With several ranks, all must call it with the same batches.
    """

    def __init__(self, ops: Sequence[Op[Tensor]], backend: Backend, state_blocks: int = 0) -> None:
        self.ops = ops
        self.state_blocks = state_blocks  # that one sequence's recurrent state has
        cache_ops = [op for op in ops if isinstance(op, CacheOp)]
        self.num_cache_groups = cache_ops[0].num_cache_groups if cache_ops else 1
        self.program = backend.lower(ops)
        self._logits = ops[-1].out

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's KV, and returns a row of logits for each of its `logits_indices`.

        The logits are valid until the next call. The last layer ends with an all-gather, so once
        the pass has ended on one rank, every rank has written its KV.
        """
        self.program.run(batch)
        return self._logits[: len(batch.logits_indices)]
