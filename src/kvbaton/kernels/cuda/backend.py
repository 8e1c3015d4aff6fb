"""The kernel interface over Triton."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.kernels.cuda import attention, experts, matmul, rows
from kvbaton.kernels.cuda.cache import store
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.graphs import Graphs, buckets
from kvbaton.kernels.cuda.matmul import Matrix
from kvbaton.kernels.cuda.sampler import Sampler
from kvbaton.kernels.cuda.step import Op, Step, capacity
from kvbaton.kernels.cuda.work import MAX_PARTS
from kvbaton.kernels.interface import Batch, Norm, Sample, SampleParams, Span


class CudaBackend:
    def __init__(self, device: Device, *, exact: bool = True) -> None:
        # Generations of tensor cores round their sums differently.
        self.name = f"cuda-sm{device.architecture}-{attention.order()}" + ("" if exact else "-fast")
        self.description = f"Triton kernels{'' if exact else ' and cuBLAS'} on {device.name}"
        self._device = device
        self._exact = exact
        self._graphs = Graphs(device)
        self._sampler = Sampler(device)
        self._shared: dict[object, Tensor] = {}
        self._steps = 0

    def progress(self) -> int:
        return self._steps

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            return torch.zeros(*shape, dtype=dtype, device=self._device.place)
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"the {self._device.name} ran out of memory; if it is shared, lower "
                "--gpu-memory-utilization or --kv-cache-tokens"
            ) from error

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def matrix(
        self,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        *,
        gated: bool = False,
        experts: int = 1,
    ) -> Matrix:
        return Matrix(self.zeros([experts, outputs * (1 + gated), inputs], dtype), gated)

    def fill(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        matrix.fill(first_row, rows)

    def call(self, action: Callable[[int], None], out: Tensor, *, picked: bool = False) -> Op:
        return Op(lambda step: action(step.rows), out, picked)

    def embed(self, table: Matrix, out: Tensor, *, first: int | None = None) -> Op:
        arguments = (self._device, self.sampled(), table.values, out, first or 0)
        return Op(partial(rows.embed, *arguments), out)

    def rotary(self, frequencies: Tensor, out: Tensor, scale: float = 1.0) -> Op:
        frequencies = frequencies.to(self._device.place)
        return Op(partial(rows.rotary, self._device, frequencies, out, scale), out)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        add: bool = False,
        picked: bool = False,
    ) -> Op:
        ready = x.dtype == matrix.values.dtype and not norm and not picked
        operand = x if ready else self._scratch("operand", x.shape, matrix.values.dtype)
        norm, bias = norm and self._moved(norm), None if bias is None else bias.to(x.device)
        multiply = matmul.multiply if self._exact else matmul.multiply_by_cublas

        def launch(step: Step) -> None:
            if not ready:
                rows.normalize(self._device, x, norm, operand, step, picked=picked)
            multiply(self._device, operand, matrix, bias, out, step.rows, add)

        return Op(launch, out, picked)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Matrix,
        down: Matrix,
        out: Tensor,
        *,
        inner: tuple[Tensor, Tensor],
        norm: Norm,
        chosen: int,
        renormalize: bool,
    ) -> tuple[Op, Op]:
        device, (count, width, _) = self._device, down.values.shape
        operand, norm = self._scratch("operand", x.shape, down.values.dtype), self._moved(norm)
        routing = experts.Routing(
            self._scratch("experts", [len(x), chosen], torch.int32),
            self._scratch("weights", [len(x), chosen], torch.float32),
            self._scratch("tasks", [count, len(x)], torch.int32),
            self._scratch("counts", [count], torch.int32),
        )
        outputs = self._scratch("outputs", [len(x) * chosen, width], torch.float32)

        def first(step: Step) -> None:
            rows.normalize(device, x, norm, operand, step)
            experts.route(device, scores, routing, renormalize, step)
            experts.multiply(device, operand, gate_up, routing, inner[0], step)

        def second(step: Step) -> None:
            experts.multiply(device, inner[1], down, routing, outputs, step)
            experts.combine(device, outputs, routing, out, step)

        return Op(first, inner[0]), Op(second, out)

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        layer: int,
        out: Tensor,
        *,
        head_norms: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Op:
        kv_heads, size, pages = cache.shape[1], rotary.shape[1], cache[:, :, layer]
        heads = out.shape[1] // size
        group = heads // kv_heads
        queries = self._scratch("queries", [len(qkv), kv_heads, group, size], cache.dtype)
        parts = attention.Parts(
            self._scratch("sums", [MAX_PARTS, heads, size], torch.float32),
            self._scratch("scales", [MAX_PARTS, heads, 2], torch.float32),
        )
        norms = head_norms and (self._moved(head_norms[0]), self._moved(head_norms[1]))

        def launch(step: Step) -> None:
            store(self._device, qkv, rotary, norms, queries, pages, step)
            attention.attend(self._device, queries, pages, parts, out, window, step)

        return Op(launch, out, tile_tokens=attention.tile_tokens(group))

    def activate(self) -> None:
        self._device.activate()

    def sampled(self) -> Tensor:
        return self._sampler.sampled

    def prepare(self, ops: Sequence[Op], max_rows: int, max_spans: int, max_len: int) -> None:
        self._device.activate()
        sizes = buckets(max_rows)
        self._graphs.record(ops, sizes, capacity(max_rows, max_spans, max_len))
        # Every graph and every size of the head run once, which also proves that they agree.
        logits, seen = ops[-1].out, []
        self._graphs.run(ops, Batch([1, 0], [Span(0, 2, [0])], []))
        for size, picks in [*((size, 1) for size in sizes), *((n, n) for n in buckets(max_spans))]:
            self._graphs.run(ops, Batch([1], [Span(2, 1, [0])], [0] * picks), at_least=size)
            seen.append(logits[picks - 1].view(torch.int32).clone())
        if self._exact and not all(torch.equal(row, seen[0]) for row in seen):
            raise SetupError(
                f"on the {self._device.name}, results vary with the batch size, so streams could "
                "change after a fault; --numerics fast accepts that"
            )
        self.sample(logits, [SampleParams(temperature=1.0, output=[0])] * max_spans)

    def run(self, ops: Sequence[Op], batch: Batch) -> None:
        self._device.activate()
        self._graphs.run(ops, batch)
        self._steps += 1

    def sample(self, logits: Tensor, draws: Sequence[SampleParams]) -> list[Sample]:
        return self.queue_sample(logits, draws)()

    def queue_sample(
        self, logits: Tensor, draws: Sequence[SampleParams]
    ) -> Callable[[], list[Sample]]:
        self._device.activate()
        return self._sampler.queue(logits, draws)

    def _scratch(self, purpose: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Layers share it, since they run one after another."""
        key = (purpose, *shape, dtype)
        if key not in self._shared:
            self._shared[key] = self.zeros(shape, dtype)
        return self._shared[key]

    def _moved(self, norm: Norm) -> Norm:
        return Norm(norm.weight.to(self._device.place), norm.epsilon)
