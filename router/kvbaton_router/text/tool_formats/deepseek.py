"""DeepSeek's formats. Their templates show no tools, and most take arguments only as text."""

import json

from kvbaton_router.text.grammars import Rules, literal
from kvbaton_router.text.reader import Reading, ReplyReader
from kvbaton_router.text.tool_formats.interface import Functions, Turn, as_given, repeated
from kvbaton_router.text.tool_formats.named_calls import (
    NamedCalls,
    read_json_arguments,
    read_name,
    write_name,
)

# The bars are full-width ones, and the words are joined by U+2581.
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_FENCE = "```"


def _with_arguments_as_text(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def _with_null_content(turn: Turn) -> Turn:
    """The first V3 template shows the calls only of a turn whose content is null."""
    return _with_arguments_as_text(turn) | {"content": None} if "tool_calls" in turn else turn


class _DeepSeek(NamedCalls):
    opening = _CALLS
    closing = _END_CALLS
    call_closing = _END_CALL
    markers = (_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR)
    turn_styles = (as_given, _with_arguments_as_text, _with_null_content)

    def _write_block(self, rules: Rules, inner: str, *, parallel: bool) -> str:
        call = rules.rule(f"{rules.marker(_CALL)} {inner} {rules.marker(_END_CALL)}")
        calls = repeated(call, f'"\\n"? {call}', parallel=parallel)
        return f"{calls} {rules.marker(_END_CALLS)}"


class DeepSeekV3(_DeepSeek):
    """V3 and R1 write `function`, the separator, the name, and the arguments in a code fence."""

    name = "deepseek_v3"
    example_call = (
        f"{_CALLS}{_CALL}function{_SEPARATOR}<its name>\n"
        f"{_FENCE}json\n<its arguments as a JSON object>\n{_FENCE}{_END_CALL}{_END_CALLS}"
    )

    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        for marker in (_CALL, "function", _SEPARATOR):
            if not (yield from reader.opens(marker)):
                return ""
        name = yield from read_name(reader)
        if not (yield from reader.sees_any()):
            return ""  # the name may have been cut short
        if not (yield from reader.opens(f"{_FENCE}json")):
            yield from reader.opens(_FENCE)
        return name

    def _read_arguments(self, reader: ReplyReader, name: str) -> Reading[None]:
        yield from read_json_arguments(reader, _FENCE, _END_CALL, _END_CALLS)
        yield from reader.opens(_FENCE)

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        fence, end_fence = literal(f"\n{_FENCE}json\n"), literal(f"\n{_FENCE}")
        named = rules.one_of(
            f"{write_name(name)} {fence} {arguments}" for name, arguments in functions.items()
        )
        inner = f'"function" {rules.marker(_SEPARATOR)} {named} {end_fence}'
        return self._write_block(rules, inner, parallel=parallel)


class DeepSeekV31(_DeepSeek):
    """V3.1 writes the name, the separator and the arguments."""

    name = "deepseek_v31"
    example_call = (
        f"{_CALLS}{_CALL}<its name>{_SEPARATOR}<its arguments as a JSON object>"
        f"{_END_CALL}{_END_CALLS}"
    )

    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        if not (yield from reader.opens(_CALL)):
            return ""
        name = yield from read_name(reader)
        return name if (yield from reader.opens(_SEPARATOR)) else ""

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        named = rules.one_of(
            f"{write_name(name)} {rules.marker(_SEPARATOR)} {arguments}"
            for name, arguments in functions.items()
        )
        return self._write_block(rules, named, parallel=parallel)


DEEPSEEK_V3 = DeepSeekV3()
DEEPSEEK_V31 = DeepSeekV31()
