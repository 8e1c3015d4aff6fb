"""The operations of recurrent layers. They keep the rules at the top of `ops.py`."""

from dataclasses import dataclass

from kvbaton.kernels.ops import Op, T


@dataclass(frozen=True, eq=False, kw_only=True)
class RecurrentOp(Op[T]):
    """An operation that carries a state from each token of a sequence to the next.

    It is the token-by-token float32 recurrence, for prompts and decoding alike, so its bits do not
    depend on where a span begins or ends. Each span has a `SpanState` in the batch, which says
    where its state is read and written.

    Value `i` of this rank's state head `h` is number `n = h * state_stride + state_offset + i` of
    the sequence's state. That is `state[blocks[n // page], n % page]`, where `page` is the width of
    `state`. The stride, the offset and the page are multiples of STATE_RUN. The order of a head's
    values belongs to the back end.
    """

    state: T  # the whole KV pool as float32 [block, page]; its rows need not be contiguous
    # A graph leaves these two to the executor.
    state_offset: int = 0
    state_stride: int = 0
