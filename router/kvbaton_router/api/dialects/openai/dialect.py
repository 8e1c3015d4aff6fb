"""The base of OpenAI's dialects, and how their shared fields map to a spec's parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.dialects.openai.output_formats import ResponseFormat
from kvbaton_router.api.dialects.openai.request import ChoicesRequest, GenerationRequest
from kvbaton_router.api.errors import ApiError, bad_request, openai_error_body
from kvbaton_router.api.spec.building import SamplingParams
from kvbaton_router.api.spec.constraints import AnswerFormat
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.routing import Routing
from kvbaton_router.api.spec.types import WHEN_NOT_STRICT, FieldNames, ReplyOptions
from kvbaton_router.api_types import replies, schema_places
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text import grammars
from kvbaton_router.text.output import TextOptions
from kvbaton_router.text.tokenizer import Truncation

RequestT = TypeVar("RequestT", bound=GenerationRequest)

# vLLM's fields have no such setting.
_WHEN_IN_LOOSE_FORMAT = "In a format of the type json_schema with strict: false"
_ANY_OBJECT = {"type": "object"}


class OpenAiDialect(Dialect[RequestT]):
    """A dialect whose errors have OpenAI's format."""

    error_type = replies.Error
    events_summary = "with `stream` its events, as OpenAI defines them"

    def routing(self, request: RequestT) -> Routing:
        return Routing(request.model, request.priority, request.service_tier)

    def error_body(self, error: ApiError) -> Json:
        return openai_error_body(error)


def field_names(*, prompt: str) -> FieldNames:
    return FieldNames(
        prompt=prompt,
        num_choices="n",
        echo="echo",
        min_tokens="min_tokens",
        stop_token_ids="stop_token_ids",
        ignore_eos="ignore_eos",
        logit_bias="logit_bias",
        allowed_token_ids="allowed_token_ids",
        bad_words="bad_words",
        prompt_logprobs="prompt_logprobs",
        tools="tools",
        tool_choice="tool_choice",
    )


def sampling_params(
    request: ChoicesRequest, default_max_tokens: int | None = None
) -> SamplingParams:
    for key in request.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            message = f"the keys of logit_bias must be token ids, unlike {key[:64]!r}"
            raise bad_request("logit_bias", message)
    return replace(
        SamplingParams.of(request),
        max_tokens=request.token_limit,
        default_max_tokens=default_max_tokens,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        logit_bias={int(key): bias for key, bias in request.logit_bias.items()},
        allowed_token_ids=request.allowed_token_ids or (),
        bad_words=request.bad_words,
    )


def truncation(request: ChoicesRequest, context: RequestContext) -> Truncation | None:
    """Raises ApiError."""
    model = context.model
    wanted = request.truncate_prompt_tokens
    if wanted is None:
        return None
    if wanted == -1:  # if the reply alone is too long, the usual error says so
        wanted = max(1, context.max_len - (request.token_limit or 1))
    if not 0 < wanted <= model.max_model_len:
        message = f"truncate_prompt_tokens must be -1, or from 1 to {model.max_model_len}"
        raise bad_request("truncate_prompt_tokens", message)
    return Truncation(wanted, request.truncation_side)


def num_prompt_logprobs(request: ChoicesRequest) -> int | None:
    """As in vLLM, a stream has none, and may ask only for 0. Raises ApiError."""
    if request.stream and request.prompt_logprobs:
        raise bad_request("prompt_logprobs", "a stream has no prompt_logprobs")
    return None if request.stream else request.prompt_logprobs


def reply_options(request: ChoicesRequest, model: ServedModel) -> ReplyOptions:
    options = request.stream_options
    defaults = model.defaults
    tokens_as_ids = request.return_tokens_as_token_ids
    continuous_usage = options.include_usage and options.continuous_usage_stats
    return ReplyOptions(
        stream=request.stream,
        text=TextOptions(request.skip_special_tokens, request.include_stop_str_in_output),
        token_ids=request.return_token_ids,
        tokens_as_ids=defaults.tokens_as_token_ids if tokens_as_ids is None else tokens_as_ids,
        final_usage=options.include_usage or defaults.force_include_usage,
        continuous_usage=continuous_usage or defaults.force_include_usage,
    )


class _FormatField(NamedTuple):
    param: str
    value: Any  # None if the request does not use this field
    to_expression: Callable[[Any], str]
    strict: bool = True
    when_loose: str = _WHEN_IN_LOOSE_FORMAT


def answer_format(request: ChoicesRequest) -> AnswerFormat | None:
    """Finds the one field that asks for structured output, if there is one. Raises ApiError."""
    used = [each for each in _format_fields(request) if each.value is not None]
    if not used:
        return None
    field = used[-1]
    if len(used) > 1:
        raise bad_request(field.param, f"{used[0].param} and {field.param} cannot be used together")
    try:
        expression = field.to_expression(field.value)
    except (ValueError, RecursionError) as error:
        raise bad_request(field.param, f"{field.param}: {error}") from None
    return AnswerFormat(expression, field.param, field.strict, field.when_loose)


def _format_fields(request: ChoicesRequest) -> list[_FormatField]:
    outputs = request.structured_outputs
    any_object = _ANY_OBJECT if outputs.json_object else None
    return [
        _response_format_field(request.response_format),
        _FormatField("structured_outputs.json", outputs.json_, _schema_expression),
        _FormatField("structured_outputs.json_object", any_object, _schema_expression),
        _FormatField("structured_outputs.regex", outputs.regex, grammars.regex),
        _FormatField("structured_outputs.choice", outputs.choice, grammars.choice),
        _FormatField("structured_outputs.grammar", outputs.grammar, grammars.client_grammar),
        _FormatField("guided_json", request.guided_json, _schema_expression),
        _FormatField("guided_regex", request.guided_regex, grammars.regex),
        _FormatField("guided_choice", request.guided_choice, grammars.choice),
        _FormatField("guided_grammar", request.guided_grammar, grammars.client_grammar),
    ]


def _response_format_field(given: ResponseFormat | None) -> _FormatField:
    if given is None or given.type == "text":
        return _FormatField("response_format", None, _schema_expression)
    named = given.json_schema
    strict = named is None or named.strict
    if named is None or given.type == "json_object":
        return _FormatField(
            "response_format", _ANY_OBJECT, _schema_expression, strict, WHEN_NOT_STRICT
        )
    to_expression = partial(_schema_expression, loose=not strict)
    return _FormatField("response_format", named.schema_, to_expression, strict, WHEN_NOT_STRICT)


def _schema_expression(given: Json | str, *, loose: bool = False) -> str:
    schema = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
    if key := schema_places.wrapped_schema(schema):
        raise ValueError(f"give the schema itself, and not an object with it under {key[:64]!r}")
    return grammars.json_value(schema, loose=loose)
