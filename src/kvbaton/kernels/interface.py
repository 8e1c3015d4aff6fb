"""What a kernel back end offers.

The decoder describes a forward pass once, as a list of operations over fixed buffers.
A step hands the whole list to the back end, so Python's cost does not grow with the layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, dtype

Matrix = TypeVar("Matrix")
Op = TypeVar("Op")


class Span(NamedTuple):
    """Consecutive tokens of one sequence, and the cache blocks of that sequence."""

    start: int
    length: int
    blocks: Sequence[int]


class Batch(NamedTuple):
    tokens: Sequence[int]  # one row each, span after span
    spans: Sequence[Span]
    picks: Sequence[int]  # the rows that need logits


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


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
    prompt: Sequence[int] = ()  # the tokens to penalise
    output: Sequence[int] = ()
    bias: Sequence[tuple[int, float]] = ()
    logprobs: int = -1  # alternatives to report; negative for no logprobs at all
    allowed: bytes = b""  # if given: a bit for each token, lowest first, in whole 32-bit words


class Sample(NamedTuple):
    token: int  # negative if the logits were not finite
    logprob: float
    top: list[tuple[int, float]]


class Backend(Protocol[Matrix, Op]):
    name: str  # back ends with one name give the same bits
    description: str

    def progress(self) -> int:
        """Counts finished operations. Safe to call from another thread during a step."""

    def zeros(self, shape: Sequence[int], dtype: dtype) -> Tensor:
        """Long-lived memory of the kind that this back end computes on."""

    def operand_dtype(self, weights: dtype) -> dtype:
        """Of the buffers that only feed a product: attention's output and a gated product's.

        All other buffers, and all vectors, are float32.
        """

    def matrix(
        self, outputs: int, inputs: int, dtype: dtype, *, gated: bool = False, experts: int = 1
    ) -> Matrix:
        """Room for weights. A gated matrix has `outputs` gate rows, then as many up rows.

        With several experts, each has a whole such matrix, and their rows follow one another.
        """

    def fill(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """An int8 matrix takes float32, and scales each row so that its largest value is 127."""

    def call(self, action: Callable[[int], None], out: Tensor, *, picked: bool = False) -> Op:
        """Lets `action` write to `out`, given the number of rows or of picks. Never with none.

        That number may include padding. On a GPU, `action` may only queue work.
        """

    def embed(self, table: Matrix, out: Tensor, *, first: int | None = None) -> Op:
        """With `first`, the table begins at that token, and tokens outside it give zeros."""

    def rotary(self, frequencies: Tensor, out: Tensor, scale: float = 1.0) -> Op:
        """Writes the cosines, then the sines, for each row's position, times `scale`."""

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
        """`out = norm(x) @ matrix.T + bias`, or `silu(gate) * up` of that for a gated matrix.

        `add` adds to `out`. `picked` takes only the batch's picks from `x`. A gated matrix has
        no bias.
        """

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
        """Adds to `out` the weighted outputs, for `norm(x)`, of each row's `chosen` best experts.

        `scores` is [row, expert]; of equal scores the lower expert wins. The weights are their
        softmax: over the chosen if `renormalize`, else over all. `out` may be `x`.

        The first operation writes the gated products to `inner[0]`, `chosen` rows for each row of
        `x`, in an order that only `scores` decides. The second reads them from `inner[1]`.
        """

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
        """Rotates queries and keys, stores keys and values, and attends to the cache.

        `head_norms` apply to each query head and each key head, before the rotation. With a
        `window`, a token sees only that many keys, its own included. `qkv` may be overwritten.

        The cache is [block, KV head, layer, 2, block tokens * head size]. Values are [token, head
        size] in a block. Keys are the same on a GPU, and [head size, token] elsewhere.
        """

    def run(self, ops: Sequence[Op], batch: Batch) -> None: ...

    def sample(self, logits: Tensor, draws: Sequence[SampleParams]) -> list[Sample]:
        """Applies the mask, bias, penalties, temperature, min-p, top-k and top-p, in that order.

        The token is the one at which the kept probability, summed from the likeliest down, passes
        `uniform`. Logprobs come from the logits as given.
        """


@runtime_checkable
class AsyncBackend(Protocol):
    """What a back end adds if its `run` only queues the work for a device."""

    def activate(self) -> None:
        """Any other thread that touches the device's memory calls this first."""

    def sampled(self) -> Tensor:
        """The tokens that `~i` stands for."""

    def prepare(self, ops: Sequence[Any], max_rows: int, max_spans: int, max_len: int) -> None:
        """Does now whatever would hold up a later `run` of `ops`. Overwrites block 0."""

    def queue_sample(
        self, logits: Tensor, draws: Sequence[SampleParams]
    ) -> Callable[[], list[Sample]]:
        """The function returned waits until all work queued so far has ended, on any thread.

        Up to the next call that has draws, `~i` stands for sample i in batches and draws.
        """
