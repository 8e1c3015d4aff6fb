"""The request fields that OpenAI's dialects share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from kvbaton_router.api.dialects.openai.output_formats import (
    Options,
    ResponseFormat,
    StrictSchema,
    StructuredOutputs,
)
from kvbaton_router.api_types.fields import (
    CacheSalt,
    ConstraintFields,
    Fields,
    HarmlessValues,
    Many,
    SamplingFields,
    StopStrings,
    TokenLimit,
    TopLogprobs,
    UnsupportedField,
)

_BadWords = Annotated[Many[Annotated[str, Field(max_length=256)]], Field(max_length=1024)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _ignore_if_malformed(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """For a field that changes no token, and that the first release took with any value."""
    try:
        return validate(value)
    except ValidationError:
        return None


class GenerationRequest(SamplingFields, ConstraintFields):
    """The fields that all three dialects have."""

    unsupported: ClassVar[HarmlessValues] = {
        "audio": (),
        "background": (False,),
        "best_of": (1,),
        "chat_template": (),
        "context_management": ([],),
        "continue_final_message": (False,),
        "conversation": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "guided_whitespace_pattern": (),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "n": (1,),
        "previous_response_id": (),
        "prompt": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "repetition_detection": (),
        "response_format": ({"type": "text"},),
        "structural_tag": (),
        "suffix": ("",),
        "thinking_token_budget": (-1,),
        "tools": ([],),
        "truncation": ("disabled",),
        "use_beam_search": (False,),
        "web_search_options": (),
    }

    model: str | None = None
    priority: Annotated[int | None, WrapValidator(_ignore_if_malformed)] = None
    service_tier: Annotated[str | None, WrapValidator(_ignore_if_malformed)] = None
    stop: Annotated[StopStrings, BeforeValidator(_listed, StopStrings | str)] = Field(
        default_factory=list
    )
    stop_token_ids: Annotated[Many[int], Field(max_length=1024)] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024, fail_fast=True)
    ] = Field(default_factory=dict)
    allowed_token_ids: Annotated[Many[int], Field(min_length=1, max_length=1 << 18)] | None = None
    bad_words: _BadWords = Field(default_factory=list)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1 keeps what fits
    truncation_side: Literal["left", "right"] = "left"
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    stream: bool = False
    cache_salt: CacheSalt = ""
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: StrictSchema | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None
    guided_grammar: str | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    """The further fields of chat and completions, whose replies are lists of choices."""

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None leaves it to the router's flag

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> Self:
        if self.best_of not in (None, self.n):
            raise UnsupportedField("best_of")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
