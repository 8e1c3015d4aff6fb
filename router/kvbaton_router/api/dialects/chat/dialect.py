"""From a chat request to its spec."""

from dataclasses import replace

from kvbaton_router.api.dialects.chat.described import ChatCompletion
from kvbaton_router.api.dialects.chat.formatter import ChatFormatter
from kvbaton_router.api.dialects.chat.request import ChatRequest
from kvbaton_router.api.dialects.interface import Formatter, Progress
from kvbaton_router.api.dialects.openai.dialect import (
    OpenAiDialect,
    answer_format,
    field_names,
    num_prompt_logprobs,
    reply_options,
    sampling_params,
    truncation,
)
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.spec.building import build_spec
from kvbaton_router.api.spec.constraints import constrain_turn
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.conversation import render_conversation
from kvbaton_router.api.spec.prompts import tokenize_prompts
from kvbaton_router.api.spec.tools import ToolDefinition, ToolUse
from kvbaton_router.api.spec.types import GenerationSpec, Logprobs
from kvbaton_router.api_types import schema_places
from kvbaton_router.api_types.conversation import Tool
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel

_NAMES = field_names(prompt="messages")


class ChatDialect(OpenAiDialect[ChatRequest]):
    path = "/v1/chat/completions"
    request_type = ChatRequest
    summary = "Answer a conversation"
    reply_type = ChatCompletion

    def to_spec(self, request: ChatRequest, context: RequestContext) -> GenerationSpec:
        model = context.model
        turns = request.template_turns()
        text = render_conversation(
            turns,
            request.template_tools(),
            request.template_variables(),
            model,
            _NAMES.prompt,
            now=context.now,
            continue_final_message=request.continue_final_message,
        )
        constraints = constrain_turn(
            text,
            answer_format(request),
            _tool_use(request),
            request.stop,
            model,
            _NAMES,
            continued=turns[-1]["content"] if request.continue_final_message else None,
        )
        logprobs = Logprobs(
            of_output=request.top_logprobs if request.logprobs else None,
            of_prompt=num_prompt_logprobs(request),
        )
        prompts = tokenize_prompts(
            [text],
            model,
            _NAMES,
            add_special_tokens=request.add_special_tokens,
            truncation=truncation(request, context),
            choices_per_prompt=request.n,
            logprobs=logprobs,
        )
        if request.top_logprobs and not request.logprobs:
            raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true")
        params = sampling_params(request)
        reply = replace(
            reply_options(request, model),
            include_reasoning=request.include_reasoning,
            content_prefix=_echoed_content(request, turns[-1]),
        )
        return build_spec(
            context, _NAMES, prompts, constraints, params, reply, cache_salt=request.cache_salt
        )

    def formatter(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> Formatter:
        return ChatFormatter(spec, model, progress)


def _echoed_content(request: ChatRequest, last_turn: Json) -> str:
    """As in vLLM, `echo` repeats the last message if the reply has the same role."""
    has_same_role = last_turn["role"] == "assistant" or not request.add_generation_prompt
    return last_turn["content"] if request.echo and has_same_role else ""


def _tool_use(request: ChatRequest) -> ToolUse:
    choice = request.tool_choice
    allowed: list[str] | None = None
    must_call = choice.type == "required"
    if choice.type == "none":
        allowed = []
    elif choice.type == "function" and choice.function:
        allowed = [choice.function.name]
        must_call = True
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        must_call = choice.allowed_tools.mode == "required"
    return ToolUse(
        tools=[_definition(tool) for tool in request.tools],
        allowed=allowed,
        must_call=must_call,
        parallel=request.parallel_tool_calls and choice.type != "function",
        earlier_call_ids=[call.id for turn in request.messages for call in turn.tool_calls],
    )


def _definition(tool: Tool) -> ToolDefinition:
    """Finds the schema and `strict` wherever in the tool the client put them."""
    parameters = (
        tool.function.parameters
        or schema_places.tool_schema(tool.given["function"])
        or schema_places.tool_schema(tool.given)
    )
    strict = tool.function.strict or tool.given.get("strict") is True
    return ToolDefinition(tool.function.name, parameters, strict)
