"""From a request of the Messages API to its spec, or to the length of its prompt."""

from dataclasses import replace

import msgspec

from kvbaton_router.api.dialects.interface import Dialect, Formatter, Progress
from kvbaton_router.api.dialects.messages import errors
from kvbaton_router.api.dialects.messages.blocks import ClientTool
from kvbaton_router.api.dialects.messages.conversation import RenderedPrompt, render_prompt
from kvbaton_router.api.dialects.messages.described import MessageReply, MessagesError, TokenCount
from kvbaton_router.api.dialects.messages.formatter import MessageOptions, MessagesFormatter
from kvbaton_router.api.dialects.messages.request import CountTokensRequest, MessagesRequest
from kvbaton_router.api.errors import ApiError, bad_request, too_long
from kvbaton_router.api.spec.building import SamplingParams, build_spec
from kvbaton_router.api.spec.constraints import AnswerFormat, constrain_turn
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.counting import TokenCounter, encode_to_count
from kvbaton_router.api.spec.prompts import tokenize_prompts
from kvbaton_router.api.spec.routing import Routing
from kvbaton_router.api.spec.tools import ToolDefinition, ToolUse
from kvbaton_router.api.spec.types import FieldNames, GenerationSpec, ReplyOptions
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text import grammars

_NAMES = FieldNames(
    prompt="messages",
    min_tokens="min_tokens",
    ignore_eos="ignore_eos",
    tools="tools",
    tool_choice="tool_choice",
)


class MessagesTokenCounter(TokenCounter[CountTokensRequest]):
    path = "/v1/messages/count_tokens"
    request_type = CountTokensRequest
    summary = "Count the tokens of a conversation, in Anthropic's format"
    reply_type = TokenCount

    def model_name(self, request: CountTokensRequest) -> str | None:
        return request.model

    def count(self, request: CountTokensRequest, context: RequestContext) -> Json:
        return {"input_tokens": len(_encode(render_prompt(request, context), context.model))}


class MessagesDialect(Dialect[MessagesRequest]):
    path = "/v1/messages"
    request_type = MessagesRequest
    token_counter = MessagesTokenCounter()
    summary = "Answer a conversation, in Anthropic's format"
    reply_type = MessageReply
    error_type = MessagesError
    events_summary = "with `stream` its events, as Anthropic defines them"

    def routing(self, request: MessagesRequest) -> Routing:
        return Routing(request.model, request.priority)

    def to_spec(self, request: MessagesRequest, context: RequestContext) -> GenerationSpec:
        model = context.model
        prompt = render_prompt(request, context)
        constraints = constrain_turn(
            prompt.text,
            _answer_format(request, prompt),
            _tool_use(request, prompt.tools),
            request.stop_sequences,
            model,
            _NAMES,
            continued=prompt.prefill,
        )
        token_ids = _encode(prompt, model)
        _check_length(len(token_ids), context)
        prompts = tokenize_prompts([token_ids], model, _NAMES, add_special_tokens=False)
        params = _sampling_params(request, room=context.max_len - len(token_ids))
        # Some models think whatever their template is told.
        shows_thinking = request.thinking is None or request.thinking.is_wanted
        reply = ReplyOptions(stream=request.stream, include_reasoning=shows_thinking)
        spec = build_spec(
            context, _NAMES, prompts, constraints, params, reply, cache_salt=request.cache_salt
        )
        options = MessageOptions(
            max_tokens=min(request.max_tokens, model.max_new_tokens or model.max_model_len),
            omits_thinking=request.thinking is not None and request.thinking.display == "omitted",
            eager_tools=[tool.name for tool in prompt.tools if tool.eager_input_streaming],
        )
        return replace(spec, repeated_fields=msgspec.json.encode(options))

    def formatter(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> Formatter:
        return MessagesFormatter(spec, progress)

    def error_body(self, error: ApiError) -> Json:
        return errors.error_body(error)


def _encode(prompt: RenderedPrompt, model: ServedModel) -> list[int]:
    return encode_to_count(prompt.text, model, _NAMES.prompt, add_special_tokens=False)


def _check_length(prompt_len: int, context: RequestContext) -> None:
    """Claude Code reads both numbers from these words, to learn how much it must cut."""
    longest = context.max_len - 1  # one token must be generated
    if prompt_len <= longest:
        return
    cause = f"{prompt_len} tokens > {longest} maximum"
    if context.max_len < context.model.max_model_len:
        cause += ", which a worker's KV pool sets (--kv-cache-tokens)"
    raise too_long(_NAMES.prompt, cause)


def _answer_format(request: MessagesRequest, prompt: RenderedPrompt) -> AnswerFormat | None:
    in_config = request.output_config.format
    given = in_config or request.output_format
    if given is None:
        return None
    param = "output_config.format" if in_config else "output_format"
    if in_config and request.output_format:
        raise bad_request(param, f"output_format and {param} cannot be used together")
    if prompt.prefill is not None:
        raise bad_request(param, f"{param} cannot be used with a prefilled answer")
    try:
        return AnswerFormat(grammars.json_value(given.schema_, loose=False), param)
    except (ValueError, RecursionError) as error:
        raise bad_request(param, f"{param}: {error}") from None


def _tool_use(request: MessagesRequest, tools: list[ClientTool]) -> ToolUse:
    choice = request.tool_choice
    allowed: list[str] | None = None
    if choice.type == "none":
        allowed = []
    elif choice.type == "tool" and choice.name:
        allowed = [choice.name]
    return ToolUse(
        tools=[ToolDefinition(tool.name, tool.input_schema, tool.strict) for tool in tools],
        allowed=allowed,
        must_call=choice.type in ("any", "tool"),
        parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
    )


def _sampling_params(request: MessagesRequest, room: int) -> SamplingParams:
    """Every request must give `max_tokens`, and agents give more than many models have room for.

    As in Anthropic's API, such a reply may fill the context and is not refused.
    """
    return replace(
        SamplingParams.of(request),
        max_tokens=request.max_tokens if request.max_tokens <= room else None,
        stop=request.stop_sequences,
        ignore_eos=request.ignore_eos,
    )
