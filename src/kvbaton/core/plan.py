"""What the scheduler tells the runner, and what comes back. It is plain data, with no tensors."""

from msgspec import Struct

from kvbaton.protocol.record import Sampling


class NewSequence(Struct):
    """Gives the runner a sequence's tokens. From here on the runner appends what it samples."""

    id: int
    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    adapter_slot: int | None = None  # it holds the adapter until a plan releases the sequence


class ChunkState(Struct):
    """The blocks in which a chunk's step reads and writes recurrent state, as in SpanState."""

    blocks: list[int]
    initial: list[int] = []
    checkpoint: list[int] = []
    checkpoint_at: int = 0


class Chunk(Struct):
    """Consecutive positions of one sequence that a step computes, one row for each."""

    id: int
    start: int
    length: int
    # The block tables of all cache groups, interleaved as in a back end's Span. It is the
    # sequence's own list, since a copy would cost more as the context grows. Blocks may be appended
    # to it while the step runs, but none is replaced.
    blocks: list[int]
    samples: bool  # the chunk reaches the sequence's end, so the step samples the next token
    # This many of its first rows each give the logprobs of the next prompt token.
    num_prompt_logprobs: int = 0
    # These fill its last rows. Each yields one more token, as long as all so far were accepted.
    draft_tokens: list[int] = []
    state: ChunkState | None = None  # if the model has recurrent layers
    catches_up: bool = False  # as in `Sequence.is_catching_up`

    @property
    def num_known_tokens(self) -> int:
        """Counts the rows that are not draft tokens."""
        return self.length - len(self.draft_tokens)

    @property
    def is_decode(self) -> bool:
        return self.length - len(self.draft_tokens) == 1 or self.catches_up


class Plan(Struct):
    """One step, like vLLM's SchedulerOutput.

    The runner forgets the released sequences, takes in the new ones, and computes the chunks in
    one forward pass. A plan may have no chunks, so that a release does not wait for traffic.
    """

    released_ids: list[int]
    new_sequences: list[NewSequence]
    chunks: list[Chunk]


class Sampled(Struct):
    """The token at one position of a sequence: a new one, or a prompt's with its logprobs."""

    id: int
    position: int
    token: int  # negative if the logits were not finite
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    dead_end: bool = False  # its grammar allows no token
