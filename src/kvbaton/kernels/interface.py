"""What a kernel back end offers, and what it is given in a step.

A model's forward pass is described once, as a list of operations over fixed buffers. The back end
lowers that list to a program, and each step runs the whole program in one call. So Python's cost
does not grow with the number of layers.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.kernels.formats import QuantizedRows, WeightFormat
from kvbaton.kernels.ops import Matrix, Op

NO_ADAPTER = -1  # the slot of a span that the base model computes


class Span(NamedTuple):
    """Consecutive tokens of one sequence, and the block tables of that sequence.

    With several cache groups the tables are interleaved: first each group's block for the first 16
    tokens, then each group's for the next 16. A block that a window has left keeps its place.
    """

    start: int
    length: int
    blocks: Sequence[int]


class SpanState(NamedTuple):
    """Where a span's recurrent state is read and written. Each place is a list of blocks.

    A span that starts at position 0 begins with a state of zeros, whatever the blocks hold. A list
    may have more blocks than this rank's part of a state fills.
    """

    # The sequence's own. They get the state after the span's last token that is no draft token.
    # They never change under one sequence key.
    blocks: Sequence[int]
    # The state before the span, if that is not in `blocks`. It is only read, and may be shared.
    initial: Sequence[int] = ()
    # These last tokens of the span get their results like any other, but leave no trace in a state.
    num_draft_tokens: int = 0
    # If there are such blocks, they get the state that the sequence has after `checkpoint_at`
    # tokens. The last of those tokens is in the span, and is no draft token.
    checkpoint: Sequence[int] = ()
    checkpoint_at: int = 0


class Batch(NamedTuple):
    """The input of one forward pass. Each token is one row of the buffers.

    A sequence key lets a back end keep a sequence's state from step to step. Under one key, the
    block table and the tokens only grow at their ends. A preempted sequence returns with a new key.
    The whole state is given in every step all the same, so a back end may forget or ignore any key.
    """

    tokens: Sequence[int]  # span after span
    spans: Sequence[Span]
    logits_indices: Sequence[int]  # the rows that need logits
    sequence_keys: Sequence[int] = ()  # one for each span, or none at all
    adapter_slots: Sequence[int] = ()  # likewise; see `ops.Lora`
    states: Sequence[SpanState] = ()  # one for each span if the model has recurrent layers

    def adapter_slots_by_row(self) -> list[int]:
        slots = self.adapter_slots or [NO_ADAPTER] * len(self.spans)
        by_row: list[int] = []
        for slot, span in zip(slots, self.spans, strict=True):
            by_row += [slot] * span.length
        return by_row


class SampleParams(NamedTuple):
    """How to choose a token from one row of logits."""

    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # all of the randomness, in [0, 1)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt: Sequence[int] = ()  # the prompt's tokens, if a penalty looks at them
    output: Sequence[int] = ()  # the output so far, if a penalty looks at it
    bias: Sequence[tuple[int, float]] = ()
    logprobs: int = -1  # alternatives to report; negative for no logprobs at all
    allowed: bytes = b""  # if given: a bit for each token, lowest first, in whole 32-bit words
    sequence_key: int | None = None  # as in Batch; it stands for `prompt` and `output`
    # This many of the last tokens of `output` may be rejected, so they must not be kept under the
    # key. A row with draft tokens comes after its sequence's row without any.
    num_draft_tokens: int = 0


class Sample(NamedTuple):
    token: int  # negative if the logits were not finite
    logprob: float
    top: list[tuple[int, float]]


class BatchLimits(NamedTuple):
    """No batch of a worker exceeds these."""

    max_tokens: int
    max_logits_rows: int  # also bounds the spans
    max_len: int  # of a sequence


class UnsupportedOperation(SetupError):
    def __init__(self, op: Op[Tensor], backend: str) -> None:
        super().__init__(
            f"this model needs the operation {type(op).__name__}, "
            f"which the {backend} back end does not have"
        )


class Program(ABC):
    """A list of operations, lowered by one back end. It keeps their tensors alive."""

    @abstractmethod
    def run(self, batch: Batch) -> None:
        """Runs every operation on the batch, in order. Only one thread may run programs.

        On an AsyncBackend it returns as soon as the work is queued.
        """

    def warm_up(self, limits: BatchLimits) -> None:  # noqa: B027
        """Does now whatever would hold up a later run, such as compiling.

        The last operation must write the logits. Block 0 of the KV pool may be overwritten.
        """


class Backend(ABC):
    """The kernels for one kind of device, and the memory that they compute on.

    A worker first allocates and fills its weights, then lowers its model once, and then runs the
    program and the sampler in each step. Back ends with the same `name` give the same bits.
    """

    name: str  # enters the fingerprint
    description: str  # for the start-up message
    is_async = False
    has_exchange = False  # it lowers the all-gathers of `exchange.py`
    # Back ends with the same layout pack a matrix into the same bytes of host memory, and never
    # write to them after `fill`. With None, processes cannot share a matrix's storage.
    weight_layout: str | None = None

    @abstractmethod
    def progress(self) -> int:
        """Returns a count that rises as work is done. Any thread may call it during a step."""

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates long-lived memory of the kind that this back end computes on."""

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Returns the type of the buffers that only a matrix multiplication reads.

        Those hold the results of attention and of gated matrices.
        """
        return torch.float32

    def wants_lora_in_pairs(self, dtype: torch.dtype) -> bool:
        """Tells the layout for adapters of this type. See `ops.Lora`."""
        return False

    def new_matrix(
        self,
        num_outputs: int,
        num_inputs: int,
        dtype: torch.dtype,
        *,
        gated: bool = False,
        num_experts: int = 1,
        weight_format: WeightFormat | None = None,
    ) -> Matrix[Tensor]:
        """Allocates a matrix. Its weights come from `fill`, or with a format `fill_quantized`."""
        unallocated = Matrix(
            storage=torch.empty(0),
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            gated=gated,
            num_experts=num_experts,
            dtype=dtype_name(dtype),
            format=weight_format,
        )
        return dataclasses.replace(unallocated, storage=self._matrix_storage(unallocated, dtype))

    @abstractmethod
    def _matrix_storage(self, matrix: Matrix[Tensor], dtype: torch.dtype) -> Tensor:
        """Allocates zeros for a matrix of this shape and type, in the back end's own layout."""

    @abstractmethod
    def fill(self, matrix: Matrix[Tensor], first_row: int, rows: Tensor) -> None:
        """Packs some rows into a matrix that has no format. They must have the matrix's type."""

    @abstractmethod
    def fill_quantized(
        self, matrix: Matrix[Tensor], first_row: int, rows: QuantizedRows[Tensor]
    ) -> None:
        """Packs some rows of one expert into a matrix of their format. The codes stay packed."""

    @abstractmethod
    def lower(self, ops: Sequence[Op[Tensor]]) -> Program:
        """Turns operations into a program, or raises UnsupportedOperation for one that it lacks."""

    @abstractmethod
    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> list[Sample]:
        """Chooses a token from each of the first `len(params)` rows of logits.

        It applies the mask, the bias, the penalties, temperature, min-p, top-k and top-p, in that
        order. The token is the one at which the kept probability, summed from the likeliest token
        down, passes `uniform`. Logprobs come from the logits as they were given.
        """

    def queue_sample(
        self, logits: Tensor, params: Sequence[SampleParams]
    ) -> Callable[[], list[Sample]]:
        """Starts `sample`, and returns a function that any thread may call to get the samples.

        That function waits until all work queued so far has ended.
        """
        samples = self.sample(logits, params) if params else []
        return lambda: samples

    def sampled_tokens(self) -> Tensor | None:
        """Returns the tokens that an AsyncBackend's placeholders stand for."""
        return None

    def activate(self) -> None:  # noqa: B027
        """Selects the device for the calling thread, which may then touch the device's memory."""


class AsyncBackend(Backend):
    """A back end that only queues work for a device, so that one step overlaps the next.

    The next step is queued before the host has seen this step's samples. Until the next call of
    `queue_sample` that has parameters, a batch and a sampler's parameters may therefore hold the
    placeholder `~i`, which the device replaces with the token of sample i.
    """

    is_async = True

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> list[Sample]:
        return self.queue_sample(logits, params)()

    @abstractmethod
    def queue_sample(
        self, logits: Tensor, params: Sequence[SampleParams]
    ) -> Callable[[], list[Sample]]: ...

    @abstractmethod
    def sampled_tokens(self) -> Tensor: ...


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
