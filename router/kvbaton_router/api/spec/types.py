"""The generation spec: what a request asks for, in no dialect and with nothing left to decide."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from msgspec.structs import replace

from kvbaton.protocol.record import Adapter, Record, Sampling
from kvbaton_router.text.echo import Echo
from kvbaton_router.text.output import TextOptions
from kvbaton_router.text.sections import ReplyLayout

WHEN_NOT_STRICT = "With strict: false"  # the usual `SchemaUse.when_loose`


@dataclass(frozen=True)
class Prompt:
    """One prompt, with the settings that are resolved for each prompt separately."""

    token_ids: tuple[int, ...]
    max_tokens: int
    seed: int
    echo: Echo | None  # if the reply begins with the prompt's text or its logprobs

    @cached_property
    def digest_with_seed(self) -> bytes:
        """The ids of tool calls follow from this, so that a seeded request repeats in full."""
        return hashlib.sha256(msgspec.json.encode([self.seed % 2**64, self.token_ids])).digest()


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """What the client wants to see of a generation. None of this changes a token."""

    stream: bool = False
    repeats_at_end: bool = False  # the stream's last event holds the whole reply once more
    include_reasoning: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    content_prefix: str = ""  # a text that each choice's content begins with
    token_ids: bool = False
    tokens_as_ids: bool = False  # logprobs name a token as in "token_id:42"
    final_usage: bool = False  # a stream ends with the usage
    continuous_usage: bool = False  # and each of its events has the usage so far


@dataclass(frozen=True, kw_only=True)
class Logprobs:
    """Which logprobs a reply has. Each number counts the top logprobs beside a token's own."""

    of_output: int | None = None  # None for no logprobs
    echo: bool = False  # the output begins with the prompt, whose tokens then have them too
    of_prompt: int | None = None  # in a list of their own, as vLLM's `prompt_logprobs`

    @property
    def scores_prompt(self) -> bool:
        return self.of_prompt is not None or (self.echo and self.of_output is not None)

    @property
    def num_top(self) -> int | None:
        """Workers compute one number for the prompt and the output, which serves both."""
        wanted = [each for each in (self.of_output, self.of_prompt) if each is not None]
        return max(wanted, default=None)


@dataclass(frozen=True, kw_only=True)
class FieldNames:
    """What a dialect calls the fields of its requests, for error messages.

    A dialect may leave out a field that it lacks, since no error can be about that one.
    """

    prompt: str
    num_choices: str = ""
    echo: str = ""
    min_tokens: str = ""
    stop_token_ids: str = ""
    ignore_eos: str = ""
    logit_bias: str = ""
    allowed_token_ids: str = ""
    bad_words: str = ""
    prompt_logprobs: str = ""
    tools: str = ""
    tool_choice: str = ""


@dataclass(frozen=True)
class SchemaUse:
    """A JSON schema within a grammar, and where the request gave it."""

    expression: str
    param: str
    strict: bool
    when_loose: str  # how a client makes it loose, for an error's advice; empty if none can
    tool: str = ""  # the name, if the schema is a tool's


@dataclass(frozen=True)
class GrammarOrigin:
    """The parts of a request that its grammar was written from, so that an error can name them."""

    param: str = ""
    schemas: tuple[SchemaUse, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    """Where a request stands among the others. None of this changes a token."""

    priority: int = 0
    tenant: str = ""  # empty if the router has no tenants
    weight: float = 1.0
    service_tier: str | None = None  # that the priority amounts to, if the request named one


@dataclass(frozen=True, kw_only=True)
class GenerationSpec:
    """A request with everything resolved. It is immutable, plain data.

    Nothing random, clocked or dependent on the fleet is decided after it, so two generations from
    one spec give the same reply, on workers with one fingerprint. Only the count of cached tokens
    may differ, and what follows from the timing of a stream: its pings, the order in which its
    choices interleave, and the usage so far.

    A request has `choices_per_prompt` choices for each prompt, numbered prompt by prompt. Each
    choice becomes one record, and so one sequence.
    """

    id: str  # 32 hex digits, to which a dialect adds its prefix
    created_at: float  # by the router's wall clock
    request_id: str  # unique, to order requests of the same instant
    model_name: str  # or the adapter's
    adapter: Adapter | None
    scheduling: Scheduling

    prompts: tuple[Prompt, ...]
    choices_per_prompt: int
    sampling: Sampling  # `record` fills in max_tokens, seed and choice
    logprobs: Logprobs
    cache_salt: str
    needs: tuple[str, ...]  # the features that a worker must have

    stop: tuple[str, ...]
    layout: ReplyLayout
    echo_only: bool  # the reply ends with its prompt, and hides the one token that is generated
    reply: ReplyOptions

    # These two change no token either, and differ between a stream and its resumption.
    is_resumable: bool = field(default=False, compare=False)  # workers keep its output for a while
    resumed_at: float | None = field(default=None, compare=False)  # it queues as if it came then

    # The dialect's own words. They change no token, so they do not count in comparisons.
    names: FieldNames = field(compare=False)
    grammar_origin: GrammarOrigin = field(compare=False)
    repeated_fields: bytes = field(default=b"", compare=False)  # read only by its formatter

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.choices_per_prompt

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // self.choices_per_prompt]

    def record(self, index: int) -> Record:
        """Returns a new record for the choice with this index, which the caller may change."""
        prompt = self.prompt_of(index)
        choice = index % self.choices_per_prompt
        sampling = replace(
            self.sampling, max_tokens=prompt.max_tokens, seed=prompt.seed, choice=choice
        )
        return Record(
            age=(self.resumed_at or self.created_at, f"{self.request_id}-{index:04}"),
            tokens=list(prompt.token_ids),
            prompt_len=len(prompt.token_ids),
            sampling=sampling,
            cache_salt=self.cache_salt,
            unscored=len(prompt.token_ids) - 1 if self.logprobs.scores_prompt else 0,
            needs=self.needs,
            adapter=self.adapter,
            priority=self.scheduling.priority,
            tenant=self.scheduling.tenant,
            weight=self.scheduling.weight,
            stream_id=self.id if self.is_resumable else "",
            stream_choice=index if self.is_resumable else 0,
        )
