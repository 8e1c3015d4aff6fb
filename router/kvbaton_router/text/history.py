"""Reshapes a conversation where its template would refuse it, or drop a part of it."""

import json
from collections import defaultdict, deque
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from kvbaton_router.text.capabilities import Capabilities, capabilities_of, needs_parameters
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.interface import ToolFormat, Turn
from kvbaton_router.text.tool_formats.json_calls import HERMES

_TOOLS_NOTE = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
{example}"""


def fit_to_template(
    turns: list[Turn], tools: list[dict[str, Any]], template: ChatTemplate, tool_format: ToolFormat
) -> list[Turn]:
    """A conversation that the template renders in full comes back as it is."""
    turns = tool_format.call_ids.for_template(turns)
    can = capabilities_of(template, tool_format.turn_styles, with_tools=bool(tools))
    turns = _gather_systems(turns, can)
    describes_tools = bool(tools) and not template.takes_tools
    if (describes_tools and tool_format == HERMES) or not can.calls:
        turns = _spell_out_calls(turns)
    turns = _with_user_first(turns, can)
    if describes_tools:
        # Within the first turn, since some templates refuse a system turn.
        example = tool_format.example_call or HERMES.example_call
        note = _TOOLS_NOTE.format(tools="\n".join(map(_dumps, tools)), example=example)
        turns = [turns[0] | {"content": f"{note}\n\n{turns[0]['content']}"}, *turns[1:]]
    if not can.repeated_roles:
        turns = _merge_repeats(turns)
    if turns[0]["role"] == "system":
        turns = _place_system(turns, can)
    if not can.parallel_calls:
        turns = _one_call_to_a_turn(turns)
    if not can.unparsed_arguments:
        turns = list(map(_with_objects_as_arguments, turns))
    if not can.user_after_result:
        turns = _with_replies_after_results(turns)
    return [can.turn_style(_not_empty(turn, can)) for turn in turns]


def with_systems_in_place(
    turns: list[Turn], template: ChatTemplate, tool_format: ToolFormat, *, with_tools: bool
) -> list[Turn]:
    """Keeps a system turn in mid-conversation from moving to the start of the prompt.

    An agent may add one at every step, and each would then cost it the whole prefix cache. If the
    template cannot show it in place, it joins the user's turn or the tool's result before it.
    """
    can = capabilities_of(template, tool_format.turn_styles, with_tools=with_tools)
    if can.later_systems and can.systems_in_place:
        return turns
    placed, rest = _split_leading_systems(turns)
    for turn in rest:
        if turn["role"] != "system":
            placed.append(turn)
        elif placed[-1]["role"] == "assistant":
            placed.append(turn | {"role": "user"})
        else:
            placed[-1] = _merge([placed[-1], turn | {"role": placed[-1]["role"]}])
    return placed


def fit_tools(tools: list[dict[str, Any]], template: ChatTemplate) -> list[dict[str, Any]]:
    """Tools that the template renders come back as they are."""
    if not needs_parameters(template):
        return tools
    fitted = []
    for tool in tools:
        parameters = tool["function"].get("parameters") or {"type": "object", "properties": {}}
        fitted.append(tool | {"function": tool["function"] | {"parameters": parameters}})
    return fitted


def _split_leading_systems(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    systems = list(takewhile(lambda turn: turn["role"] == "system", turns))
    return systems, turns[len(systems) :]


def _merge(turns: list[Turn]) -> Turn:
    merged = {name: value for turn in turns for name, value in turn.items()}
    merged["content"] = "\n\n".join(turn["content"] for turn in turns if turn["content"])
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for turn in turns for call in turn.get("tool_calls", [])]
    return merged


def _gather_systems(turns: list[Turn], can: Capabilities) -> list[Turn]:
    systems, rest = _split_leading_systems(turns)
    later = [turn for turn in rest if turn["role"] == "system"]
    if later and not can.later_systems:
        return [_merge(systems + later), *(turn for turn in rest if turn["role"] != "system")]
    if systems and not can.several_systems:
        return [_merge(systems), *rest]
    return turns


def _with_user_first(turns: list[Turn], can: Capabilities) -> list[Turn]:
    """A blank user's turn goes before a greeting, or stands in if the user never speaks."""
    systems, rest = _split_leading_systems(turns)
    roles = [turn["role"] for turn in rest]
    needs_user = not (can.system_only if systems else can.assistant_only)
    may_greet = can.assistant_after_system if systems else can.assistant_first
    greets = roles[:1] == ["assistant"]
    if (needs_user and "user" not in roles) or (greets and not may_greet):
        return [*systems, {"role": "user", "content": ""}, *rest]
    return turns


def _place_system(turns: list[Turn], can: Capabilities) -> list[Turn]:
    """Moves the leading system turn into a user's turn, if the template would lose it."""
    system, *rest = turns
    if can.system and (can.system_after_reply or turns[-1]["role"] == "user"):
        return turns
    users = [index for index, turn in enumerate(rest) if turn["role"] == "user"]
    if not users:
        return [system | {"role": "user"}, *rest]
    # Mistral's templates write it into the user's last turn, but only if no turn follows.
    index = users[-1] if can.system else users[0]
    rest[index] = _merge([system, rest[index]])
    return rest


def _merge_repeats(turns: list[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        merged += [_merge(run)] if role in ("user", "assistant") else run
    return merged


class _Spelled(NamedTuple):
    turn: Turn
    lines: list[str]  # its new content


def _spell_out_calls(turns: list[Turn]) -> list[Turn]:
    """Calls and their results become the text of ordinary turns, in the Hermes format."""
    spelled: list[_Spelled] = []
    for turn in turns:
        lines = [turn["content"]] if turn["content"] else []
        for call in turn.get("tool_calls", []):
            lines += [HERMES.opening, _dumps(call["function"]), HERMES.closing]
        if turn["role"] != "tool":
            spelled.append(_Spelled({k: v for k, v in turn.items() if k != "tool_calls"}, lines))
            continue
        if not spelled or spelled[-1].turn["role"] != "user":
            spelled.append(_Spelled({"role": "user"}, []))
        spelled[-1].lines.extend(["<tool_response>", *lines, "</tool_response>"])
    return [turn | {"content": "\n".join(lines)} for turn, lines in spelled]


def _one_call_to_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its own result, since such a template may show no ids."""
    runs: list[list[Turn]] = []  # each is a turn and the results after it
    for turn in turns:
        if runs and turn["role"] == "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    split: list[Turn] = []
    for turn, *results in runs:
        if len(turn.get("tool_calls", [])) > 1:
            split += _split_calls(turn, results)
        else:
            split += [turn, *results]
    return split


def _split_calls(turn: Turn, results: list[Turn]) -> list[Turn]:
    by_id: dict[str, deque[Turn]] = defaultdict(deque)
    for result in results:
        by_id[result.get("tool_call_id", "")].append(result)
    split = []
    for call in turn["tool_calls"]:
        split.append(turn | {"tool_calls": [call]})
        if own := by_id.get(call["id"]):
            split.append(own.popleft())
        turn = {"role": turn["role"], "content": ""}  # the first call took the text
    return split + [result for unclaimed in by_id.values() for result in unclaimed]


def _with_objects_as_arguments(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        function = call["function"]
        if isinstance(function["arguments"], str):
            function = function | {"arguments": {"unparsed": function["arguments"]}}
        calls.append(call | {"function": function})
    return turn | {"tool_calls": calls}


def _with_replies_after_results(turns: list[Turn]) -> list[Turn]:
    """The user's next turn waits for a reply in words, so an empty one stands in."""
    filled = turns[:1]
    for turn in turns[1:]:
        if turn["role"] == "user" and (filled[-1]["role"] == "tool" or "tool_calls" in filled[-1]):
            filled.append({"role": "assistant", "content": ""})
        filled.append(turn)
    return filled


def _not_empty(turn: Turn, can: Capabilities) -> Turn:
    may_be_empty = {"user": can.empty_questions, "assistant": can.empty_replies}
    if turn["content"] or "tool_calls" in turn or may_be_empty.get(turn["role"], True):
        return turn
    return turn | {"content": " "}


def _dumps(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
