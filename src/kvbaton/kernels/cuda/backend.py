"""The back end for NVIDIA GPUs. Each operation is lowered by its module in `ops/`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import kvbaton.kernels.cuda.ops  # noqa: F401
from kvbaton.errors import SetupError
from kvbaton.kernels.cuda import matmul, packing, paged_attention
from kvbaton.kernels.cuda.block_tables import NO_STATE
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.graphs import Graphs, capture_sizes
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.sampler import Sampler
from kvbaton.kernels.cuda.write_blocks import write_new_blocks
from kvbaton.kernels.formats import QuantizedRows
from kvbaton.kernels.interface import (
    NO_ADAPTER,
    AsyncBackend,
    Batch,
    BatchLimits,
    Program,
    Sample,
    SampleParams,
    Span,
)
from kvbaton.kernels.ops import Matrix, Op, Projection


class CudaBackend(AsyncBackend):
    """Queues Triton kernels on one GPU. Unless it is `exact`, cuBLAS multiplies 16-bit matrices.

    With `fp8_activations`, a card that has FP8 tensor cores quantises the inputs of E4M3 matrices
    too. Any other card ignores it.
    """

    def __init__(
        self, device: Device, *, exact: bool = True, fp8_activations: bool = False
    ) -> None:
        # Generations of tensor cores round their sums differently.
        self.name = f"cuda-sm{device.architecture}-{paged_attention.summation_order()}"
        self.description = f"Triton kernels on {device.name}"
        if not exact:
            self.name += "-fast"
            self.description = f"Triton kernels and cuBLAS on {device.name}"
        fp8_activations = fp8_activations and device.has_fp8
        if fp8_activations:
            self.name += "-fp8-activations"
            self.description += ", with FP8 activations"
        self._device = device
        self._sampler = Sampler(device)
        self._workspace = Workspace(
            device, self._sampler.sampled, exact=exact, fp8_activations=fp8_activations
        )
        self._num_queued_runs = 0

    def progress(self) -> int:
        return self._num_queued_runs

    def activate(self) -> None:
        self._device.activate()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._workspace.zeros(shape, dtype)

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def _matrix_storage(self, matrix: Matrix[Tensor], dtype: torch.dtype) -> Tensor:
        if matrix.format:
            num_words = packing.storage_words(matrix, self._workspace.packing_of(matrix))
            return self.zeros([num_words], torch.int32)
        return self.zeros([matrix.num_experts, matrix.rows_per_expert, matrix.num_inputs], dtype)

    def fill(self, matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
        matmul.fill(matrix, first_row, rows)

    def fill_quantized(
        self, matrix: Matrix[Tensor], first_row: int, rows: QuantizedRows[Tensor]
    ) -> None:
        packing.fill(matrix, self._workspace.packing_of(matrix), first_row, rows)

    def lower(self, ops: Sequence[Op[Tensor]]) -> "CudaProgram":
        return CudaProgram(ops, self._workspace, self._sampler, self._count_run)

    def sampled_tokens(self) -> Tensor:
        return self._sampler.sampled

    def queue_sample(
        self, logits: Tensor, params: Sequence[SampleParams]
    ) -> Callable[[], list[Sample]]:
        self._device.activate()
        return self._sampler.queue(logits, params)

    def _count_run(self) -> None:
        self._num_queued_runs += 1


class CudaProgram(Program):
    """A forward pass on one GPU. `run` queues its kernels, and never waits for them.

    Until `warm_up` has recorded the CUDA graphs, it launches the kernels one by one.
    """

    def __init__(
        self,
        ops: Sequence[Op[Tensor]],
        workspace: Workspace,
        sampler: Sampler,
        on_queued: Callable[[], None],
    ) -> None:
        self._workspace = workspace
        self._sampler = sampler
        self._on_queued = on_queued
        self._logits = ops[-1].out
        update_tables = Lowered(partial(write_new_blocks, workspace.device))
        lowered = [lower(op, workspace) for op in ops]
        takes_adapters = any(isinstance(op, Projection) and op.lora for op in ops)
        self._graphs = Graphs(
            workspace.device, [update_tables, *lowered], takes_adapters=takes_adapters
        )

    def run(self, batch: Batch) -> None:
        self._workspace.device.activate()
        self._graphs.run(batch)
        self._on_queued()

    def warm_up(self, limits: BatchLimits) -> None:
        """Records the graphs, and raises a SetupError if they should agree and do not."""
        device = self._workspace.device
        device.activate()
        self._graphs.record(limits)
        first, *others = self._logits_at_every_size(limits)
        if self._workspace.exact and not all(torch.equal(other, first) for other in others):
            raise SetupError(
                f"on the {device.name}, results vary with the batch size, so streams could "
                "change after a fault; --numerics fast accepts that"
            )
        with_every_kernel = SampleParams(temperature=1.0, output=[0], bias=[(0, 0.0)])
        self._sampler.queue(self._logits, [with_every_kernel] * limits.max_logits_rows)()

    def _logits_at_every_size(self, limits: BatchLimits) -> list[Tensor]:
        """Decodes one token with every graph and every size of the head, and returns the bits."""
        blocks = [0] * self._graphs.num_cache_groups
        states = [NO_STATE]  # block 0 is all that may be written, and a state needs many

        def decode(min_rows: int, num_logits_rows: int, slots: Sequence[int] = ()) -> Tensor:
            spans = [Span(2, 1, blocks)]
            batch = Batch([1], spans, [0] * num_logits_rows, adapter_slots=slots, states=states)
            self._graphs.run(batch, min_rows)
            return self._logits[num_logits_rows - 1].view(torch.int32).clone()

        self._graphs.run(Batch([1, 0], [Span(0, 2, blocks)], [], states=states))
        by_graph = [decode(size, 1) for size in capture_sizes(limits.max_tokens)]
        if self._graphs.takes_adapters:
            by_graph += [decode(size, 1, [NO_ADAPTER]) for size in capture_sizes(limits.max_tokens)]
        by_head = [decode(size, size) for size in capture_sizes(limits.max_logits_rows)]
        return by_graph + by_head
