"""Kimi K2's format, in which a call's id, such as `functions.weather:0`, names the tool."""

import json
import re
from collections.abc import Iterable
from typing import Any

from kvbaton_router.text.grammars import Rules
from kvbaton_router.text.reader import Reading, ReplyReader
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats import typescript
from kvbaton_router.text.tool_formats.call_ids import CallIds
from kvbaton_router.text.tool_formats.interface import Functions, Turn, repeated
from kvbaton_router.text.tool_formats.named_calls import NamedCalls, read_name, write_name

_CALL = "<|tool_call_begin|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_PREFIX = "functions."
_ID = re.compile(r"functions\.(?P<name>.+):(?P<number>[0-9]{1,9})")


class _NumberedIds(CallIds):
    """The model goes on from the ids that it sees, so one of another form derails its next call."""

    def new(self, digest: str, name: str, number: int) -> str:
        return f"{_PREFIX}{name}:{number}"

    def next_number(self, earlier_ids: Iterable[str]) -> int:
        number = 0
        for call_id in earlier_ids:
            number = _number_after(call_id, number)
        return number

    def for_template(self, turns: list[Turn]) -> list[Turn]:
        renamed = []
        number = 0
        new_ids: dict[str, list[str]] = {}  # of the latest calls, by the ids that they came with
        for turn in turns:
            if "tool_calls" in turn:
                new_ids = {}
                calls = []
                for call in turn["tool_calls"]:
                    new_id = self._in_own_form(call, number)
                    number = _number_after(call["id"], number)
                    new_ids.setdefault(call["id"], []).append(new_id)
                    calls.append(call | {"id": new_id})
                turn = turn | {"tool_calls": calls}
            elif unanswered := new_ids.get(turn.get("tool_call_id", "")):
                turn = turn | {"tool_call_id": unanswered.pop(0)}
            renamed.append(turn)
        return renamed

    def _in_own_form(self, call: Turn, number: int) -> str:
        name = call["function"]["name"]
        found = _ID.fullmatch(call["id"])
        return found[0] if found and found["name"] == name else self.new("", name, number)


def _number_after(call_id: str, number: int) -> int:
    """A client may have dropped early turns, so the numbers can be ahead of the count."""
    found = _ID.fullmatch(call_id)
    return max(number, int(found["number"]) if found else 0) + 1


class Kimi(NamedCalls):
    name = "kimi_k2"
    opening = "<|tool_calls_section_begin|>"
    closing = "<|tool_calls_section_end|>"
    call_closing = "<|tool_call_end|>"
    markers = (opening, closing, _CALL, _ARGUMENTS, call_closing)
    call_ids = _NumberedIds()

    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        if not (yield from reader.opens(_CALL)):
            return ""
        call_id = yield from read_name(reader)
        if not (yield from reader.opens(_ARGUMENTS)):
            return ""
        return re.sub(r":[0-9]+$", "", call_id.removeprefix(_PREFIX))

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        named = rules.one_of(
            f"{write_name(f'{_PREFIX}{name}:')} /[0-9]{{1,9}}/ {rules.marker(_ARGUMENTS)} {value}"
            for name, value in functions.items()
        )
        call = rules.rule(f"{rules.marker(_CALL)} {named} {rules.marker(self.call_closing)}")
        return f"{repeated(call, call, parallel=parallel)} {rules.marker(self.closing)}"

    def template_variables(self, given: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        """Does what the checkpoint's own tokenizer code does before it renders the template."""
        if not given.get("tools"):
            return given
        tools = json.loads(json.dumps(given["tools"], sort_keys=True))
        if "tools_ts_str" in template.variables:
            given = {"tools_ts_str": typescript.declare(tools)} | given
        return given | {"tools": tools}


KIMI = Kimi()
