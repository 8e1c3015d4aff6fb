"""The base of OpenAI's dialects, and how their shared fields map to a spec's parts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.dialects.openai.output_formats import ResponseFormat
from kvbaton_router.api.dialects.openai.request import ChoicesRequest, GenerationRequest
from kvbaton_router.api.errors import ApiError, bad_request, openai_error_body
from kvbaton_router.api.spec.building import SamplingParams
from kvbaton_router.api.spec.constraints import AnswerFormat
from kvbaton_router.api.spec.routing import Routing
from kvbaton_router.api.spec.types import FieldNames, ReplyOptions
from kvbaton_router.api_types import replies, schema_places
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text import grammars

RequestT = TypeVar("RequestT", bound=GenerationRequest)

WHEN_NOT_STRICT = "With strict: false"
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
        tools="tools",
        tool_choice="tool_choice",
    )


def sampling_params(
    request: ChoicesRequest, default_max_tokens: int | None = None
) -> SamplingParams:
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in request.logit_bias):
        raise bad_request("logit_bias", "the keys of logit_bias must be token ids")
    return SamplingParams(
        max_tokens=request.token_limit,
        default_max_tokens=default_max_tokens,
        min_tokens=request.min_tokens,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        seed=request.seed,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        logit_bias={int(key): bias for key, bias in request.logit_bias.items()},
    )


def reply_options(request: ChoicesRequest, *, include_reasoning: bool = True) -> ReplyOptions:
    options = request.stream_options
    return ReplyOptions(
        stream=request.stream,
        include_reasoning=include_reasoning,
        token_ids=request.return_token_ids,
        final_usage=options.include_usage,
        continuous_usage=options.include_usage and options.continuous_usage_stats,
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
        _FormatField("guided_json", request.guided_json, _schema_expression),
        _FormatField("guided_regex", request.guided_regex, grammars.regex),
        _FormatField("guided_choice", request.guided_choice, grammars.choice),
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
