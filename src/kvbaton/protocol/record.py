"""The record of a sequence: all that any worker needs to continue it."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

BLOCK_TOKENS = 16

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
FinishReason = Literal["stop", "length"]
# A time by the workers' clocks, then an id that breaks ties. The smaller is the older.
Age = tuple[float, str]

MAX_PRIORITY = 1000  # either way
# A sequence queues as if it had arrived this much later for each step of its priority. That is
# longer than streams last, so urgent work passes and preempts all other work, and yet none starves.
PRIORITY_STEP_S = 3600.0


def blocks_for(tokens: int) -> int:
    """Counts the blocks that the KV of this many tokens needs."""
    return (tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a sequence's tokens are chosen and when it ends, like vLLM's SamplingParams."""

    max_tokens: Annotated[int, Meta(ge=1)]
    min_tokens: Count = 0
    stop_token_ids: frozenset[TokenId] = frozenset()  # the model's EOS ids too, if they apply
    seed: int = 0
    choice: Count = 0  # its index among a request's `n`, which keys the randomness with the seed
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_k: Count = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    logit_bias: tuple[tuple[TokenId, Annotated[float, Meta(ge=-100, le=100)]], ...] = ()
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # how many top logprobs to report
    grammar: str = ""  # that the output must match, in llguidance's Lark syntax
    allowed_token_ids: tuple[TokenId, ...] = ()  # empty allows all
    # The last token of each of these may not follow its other tokens in the output.
    bad_words: tuple[Annotated[tuple[TokenId, ...], Meta(min_length=1)], ...] = ()

    @property
    def filters_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    @property
    def is_guided(self) -> bool:
        """Whether each token is sampled under a mask, which follows from the output before it."""
        return bool(self.grammar) or self.filters_tokens

    @property
    def num_filter_tokens(self) -> int:
        return len(self.allowed_token_ids) + sum(map(len, self.bad_words))

    def finish_reason(self, num_generated: int, last_token: int) -> FinishReason | None:
        if num_generated and last_token in self.stop_token_ids:
            return "stop"
        return "length" if num_generated >= self.max_tokens else None


class Adapter(Struct, frozen=True):
    """A LoRA adapter, named by its content. A worker that lacks it fetches it from the router."""

    digest: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    num_values: Annotated[int, Meta(ge=1, multiple_of=16)]  # the most that it takes on a rank


class Flow(NamedTuple):
    """The sequences of one tenant at one priority. Workers are shared among flows."""

    priority: int
    tenant: str


class Record(Struct, omit_defaults=True):
    """A sequence's whole state. Its KV is only a cache, which any worker can compute again.

    The next token depends on nothing but the record and the worker's fingerprint. The router's copy
    is the true one, and each worker advances a copy of its own. Only `tokens`, `computed_before`
    and `unscored` change once a worker has seen it.
    """

    # Its virtual deadline, which orders the work: its arrival, plus a delay that grows with its
    # cost and its priority. A router's `supervision/deadlines.py` sets it at admission.
    age: Age
    tokens: Annotated[list[TokenId], Meta(min_length=1)]  # the prompt, then the output so far
    prompt_len: Annotated[int, Meta(ge=1)]
    sampling: Sampling
    cache_salt: str = ""  # only sequences with the same salt share cached prefixes
    # How many positions some worker has computed. Computing them again counts as recompute.
    computed_before: Count = 0
    # How many of the prompt's last tokens still need their prompt logprobs.
    unscored: Count = 0
    # Features without which a worker would ignore a part of this record, and give other tokens.
    needs: tuple[str, ...] = ()
    # When it really arrived, by the workers' clocks. None means that its age is that time.
    arrived_at: float | None = None
    adapter: Adapter | None = None
    # These four only order the work. docs/scheduling.md explains them.
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0  # lower is sooner
    tenant: str = ""
    weight: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0  # the tenant's
    output_charge: Count = 0  # the tokens that its tenant is charged at its start, for output
    # If its client can resume it on another router: the names under which workers keep its output.
    stream_id: str = ""
    stream_choice: Count = 0  # its index among the choices of all of the stream's prompts
    is_audit: bool = False  # it takes nothing from any cache, and leaves nothing there

    @property
    def flow(self) -> Flow:
        return Flow(self.priority, self.tenant)

    @property
    def arrival(self) -> Age:
        """Its place in the order of arrival, moved by its priority. It decides who is preempted."""
        if self.arrived_at is None:
            return self.age
        _, tie_breaker = self.age
        return self.arrived_at + self.priority * PRIORITY_STEP_S, tie_breaker

    @property
    def max_delay_s(self) -> float:
        """For how long after its arrival newcomers of its own flow can still pass it."""
        deadline, _ = self.age
        arrived_at, _ = self.arrival
        return deadline - arrived_at

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.sampling.max_tokens

    def snapshot(self) -> "Record":
        """Copies the record for a message, since it may grow before the message is encoded."""
        return replace(self, tokens=list(self.tokens))

    def accept_prompt_logprobs(self, position: int) -> bool:
        """If this is the prompt position whose logprobs are wanted next, counts it as delivered."""
        if not self.unscored or position != self.prompt_len - self.unscored:
            return False
        self.unscored -= 1
        return True

    def finish_reason(self) -> FinishReason | None:
        """Router and worker both decide by this, so no message has to say that a sequence ended."""
        return self.sampling.finish_reason(len(self.tokens) - self.prompt_len, self.tokens[-1])
