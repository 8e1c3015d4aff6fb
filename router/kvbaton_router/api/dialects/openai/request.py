"""The request fields that OpenAI's dialects share."""

from typing import Annotated, Any, ClassVar, Self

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
    ConstraintFields,
    Fields,
    HarmlessValues,
    Many,
    SamplingFields,
    TokenLimit,
    UnsupportedField,
)

_Stops = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]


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
        "allowed_token_ids": (),
        "audio": (),
        "background": (False,),
        "bad_words": ([],),
        "best_of": (1,),
        "chat_template": (),
        "context_management": ([],),
        "continue_final_message": (False,),
        "conversation": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "include_stop_str_in_output": (False,),
        "logits_processors": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "n": (1,),
        "previous_response_id": (),
        "prompt": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "structural_tag": (),
        "suffix": ("",),
        "tools": ([],),
        "truncate_prompt_tokens": (),
        "truncation": ("disabled",),
        "use_beam_search": (False,),
        "web_search_options": (),
    }

    model: str | None = None
    priority: Annotated[int | None, WrapValidator(_ignore_if_malformed)] = None
    service_tier: Annotated[str | None, WrapValidator(_ignore_if_malformed)] = None
    stop: Annotated[_Stops, BeforeValidator(_listed, _Stops | str)] = Field(default_factory=list)
    stop_token_ids: Annotated[Many[int], Field(max_length=1024)] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024, fail_fast=True)
    ] = Field(default_factory=dict)
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: StrictSchema | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None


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
    return_token_ids: bool = False

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> Self:
        if self.best_of not in (None, self.n):
            raise UnsupportedField("best_of")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
