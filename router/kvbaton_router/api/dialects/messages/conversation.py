"""From a request's messages to the turns, tools and variables that a chat template reads."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kvbaton_router.api.dialects.messages.blocks import (
    AssistantBlock,
    ClientTool,
    SystemBlock,
    TextBlock,
    UserBlock,
    text_of,
)
from kvbaton_router.api.dialects.messages.request import CountTokensRequest, MessageParam
from kvbaton_router.api.dialects.resent import unpack_reasoning
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.conversation import render_conversation
from kvbaton_router.api_types.conversation import MAX_MESSAGES, MAX_TOOLS, effort_variables
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text.history import with_systems_in_place
from kvbaton_router.text.tool_formats.json_calls import HERMES

# Claude Code begins its system prompt with this line. It changes, and would defeat prefix caching.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    tools: list[ClientTool]  # that the model is shown
    prefill: str | None  # the start of the answer, if the text ends with one


def render_prompt(request: CountTokensRequest, context: RequestContext) -> RenderedPrompt:
    """Raises ApiError. Generating and counting both use it, and so agree."""
    model = context.model
    tools = _available_tools(request)
    turns = _turns(request)
    prefill = turns[-1]["content"] if turns[-1]["role"] == "assistant" else None
    if model.template:
        tool_format = model.tool_format or HERMES
        turns = with_systems_in_place(turns, model.template, tool_format, with_tools=bool(tools))
    text = render_conversation(
        turns,
        [tool.for_template() for tool in tools],
        {"add_generation_prompt": prefill is None} | _template_variables(request),
        model,
        "messages",
        now=context.now,
        continue_final_message=prefill is not None,
    )
    return RenderedPrompt(text, tools, prefill)


def _turns(request: CountTokensRequest) -> list[Json]:
    """As in Anthropic's API, messages in a row with one role are one turn."""
    turns = _system_turns(request.system)
    call_places: dict[str, int] = {}  # in the assistant's latest turn, by the call's id
    for role, run in groupby(_shown_messages(request.messages), lambda message: message.role):
        blocks: list[Any] = [block for message in run for block in message.content]
        if role == "system":
            turns += _system_turns(blocks)
        elif role == "user":
            turns += _user_turns(blocks, call_places)
        else:
            turns.append(_assistant_turn(blocks))
            calls = (block for block in blocks if block.type == "tool_use")
            call_places = {call.id: place for place, call in enumerate(calls)}
    if turns and turns[-1]["role"] == "assistant":
        if "tool_calls" in turns[-1]:
            cause = "the last message has a tool_use block, but no tool_result follows it"
            raise bad_request("messages", cause)
        if not turns[-1]["content"]:  # there is nothing to continue
            turns.pop()
    if not turns:
        raise bad_request("messages", "the messages are empty")
    if len(turns) > MAX_MESSAGES:
        cause = f"there are more than {MAX_MESSAGES} messages and tool results"
        raise bad_request("messages", cause)
    return turns


def _shown_messages(messages: Sequence[MessageParam]) -> Iterator[MessageParam]:
    users = (index for index, message in enumerate(messages) if message.role == "user")
    last_user = max(users, default=0)
    for index, message in enumerate(messages):
        is_passing = message.role == "system" and message.clear_at == "next_user_message"
        if not (is_passing and index < last_user):
            yield message


def _system_turns(blocks: Iterable[SystemBlock]) -> list[Json]:
    texts = (_BILLING_LINE.sub("", block.text) for block in blocks if block.type == "text")
    content = "\n".join(filter(None, texts))
    return [{"role": "system", "content": content}] if content else []


def _user_turns(blocks: list[UserBlock], call_places: dict[str, int]) -> list[Json]:
    """The results come first, in the order of their calls, since many templates show no ids."""
    results = [block for block in blocks if block.type == "tool_result"]
    results.sort(key=lambda result: call_places.get(result.tool_use_id, math.inf))
    turns = [
        {"role": "tool", "content": result.as_text(), "tool_call_id": result.tool_use_id}
        for result in results
    ]
    said = text_of(block for block in blocks if block.type != "tool_result")
    if said or not results:
        turns.append({"role": "user", "content": said})
    return turns


def _assistant_turn(blocks: list[AssistantBlock]) -> Json:
    """Templates test for keys, so those without a value are left out."""
    texts: list[TextBlock] = [block for block in blocks if block.type == "text"]
    turn: Json = {"role": "assistant", "content": text_of(texts)}
    thoughts = (
        block.thinking or unpack_reasoning(block.signature)
        for block in blocks
        if block.type == "thinking"
    )
    if reasoning := "\n".join(filter(None, thoughts)):
        turn |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := [block.for_template() for block in blocks if block.type == "tool_use"]:
        turn["tool_calls"] = calls
    return turn


def _available_tools(request: CountTokensRequest) -> list[ClientTool]:
    """A template takes one list of tools, which is the one at the end of the conversation.

    A deferred tool joins it once a tool's result, a system message or `tool_choice` names it.
    """
    declared = {tool.name: tool for tool in request.tools}
    if len(declared) < len(request.tools):
        raise bad_request("tools", "two tools have the same name")
    available = {tool.name for tool in request.tools if not tool.defer_loading}
    for message in request.messages:
        for block in message.content:
            if block.type == "tool_result":
                available.update(
                    each.tool_name for each in block.content if each.type == "tool_reference"
                )
            elif block.type == "tool_removal":
                available.discard(block.tool.name)
            elif block.type == "tool_addition":
                if block.tool.type == "tool_definition":
                    declared[block.tool.definition.name] = block.tool.definition
                    available.add(block.tool.definition.name)
                else:
                    available.add(block.tool.name)
    if len(declared) > MAX_TOOLS:
        raise bad_request("tools", f"there are more than {MAX_TOOLS} tools")
    if request.tool_choice.name:
        available.add(request.tool_choice.name)
    return [tool for name, tool in declared.items() if name in available]


def _template_variables(request: CountTokensRequest) -> Json:
    """They are those of the chat request with the same `reasoning_effort` and `enable_thinking`."""
    effort = request.output_config.effort
    for message in request.messages:
        if message.role == "system":
            effort = message.output_config.effort or effort
    if request.thinking and not request.thinking.is_wanted:
        effort = "none"
    variables: Json = {}
    if effort:
        variables = effort_variables(effort)
    elif request.thinking:
        variables = {"enable_thinking": True}
    return variables | request.chat_template_kwargs
