"""The formats in which a call is one JSON object, with the tool's name and its arguments."""

import json
import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import msgspec

from kvbaton_router.text.grammars import Rules, literal
from kvbaton_router.text.reader import BLANKS, JsonNesting, Reading, ReplyReader, ToolSignature
from kvbaton_router.text.reasoning import FREE_THINK_TAGS, THINK_TAGS
from kvbaton_router.text.tool_formats.call_ids import ShortIds
from kvbaton_router.text.tool_formats.interface import Functions, ToolFormat, decode_json, repeated

_SPACE = re.compile(r"[ \t\r\n]*")
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Call(NamedTuple):
    name: str
    arguments: dict[str, object]


class JsonCalls(ToolFormat):
    """It parses one object or a list of them, whichever the format asks for."""

    closing: ClassVar[str] = ""
    arguments_key: ClassVar[str] = "arguments"
    reasoning_format = THINK_TAGS

    @property
    def sign(self) -> str:
        return self.opening or '{"name"'

    def sees_call(self, reader: ReplyReader) -> Reading[bool]:
        return not self.opening or (yield from reader.sees_after(BLANKS + "[", "{"))

    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        called = False
        while True:
            lead += yield from reader.skip(BLANKS + "[,;")
            if not (yield from reader.sees("{")):
                break
            if rejected := (yield from self._read_call(reader)):
                return lead + rejected
            lead = ""
            called = True
        if not called:
            return lead
        yield from reader.skip(BLANKS + "]}")
        if self.closing and (yield from reader.opens(self.closing)):
            yield from reader.skip(BLANKS)
        return ""

    def _read_call(self, reader: ReplyReader) -> Reading[str]:
        """Reads one JSON object, and returns its text if that is not a call.

        The arguments go out as they come if the name came before them.
        """
        text = ""
        nesting = JsonNesting()
        has_begun = in_arguments = False
        while (yield from reader.sees_any()):
            if not nesting.in_string and (yield from reader.sees(self.closing)):
                break  # a brace is missing
            char = reader.take(1)
            text += char
            nesting.add(char)
            may_open_arguments = char == "{" and not (has_begun or nesting.in_string)
            if may_open_arguments and (head := _CALL_HEAD.fullmatch(text)):
                has_begun = self._begin_call(reader, decode_json(head[1]))
                in_arguments = has_begun
            if in_arguments:
                reader.add_arguments(char)
                in_arguments = nesting.depth > 1
            if nesting.depth == 0:
                break
        if has_begun or self._add_whole_call(reader, decode_json(text)):
            return ""
        return text

    def _add_whole_call(self, reader: ReplyReader, value: object) -> bool:
        """Emits a call that had to be read to its end first. Returns whether it is one."""
        call = self._as_call(value)
        if not (call and self._begin_call(reader, call.name)):
            return False
        reader.add_arguments(msgspec.json.encode(call.arguments).decode())
        return True

    def _begin_call(self, reader: ReplyReader, name: object) -> bool:
        """Returns whether this is a call. Without a marker, only a tool's name makes it one."""
        if not (isinstance(name, str) and name):
            return False
        if not self.opening and name not in reader.schemas:
            return False
        reader.begin_call(name)
        return True

    def _as_call(self, value: object) -> _Call | None:
        if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
            return None
        # Without a marker, only the arguments tell a call from an answer in JSON.
        default: dict[str, object] | None = {} if self.opening else None
        arguments = value.get("arguments", value.get("parameters", default))
        if isinstance(arguments, str):
            arguments = decode_json(arguments)
        return _Call(value["name"], arguments) if isinstance(arguments, dict) else None

    def _end_of_calls(self, text: str, start: int, tools: Sequence[ToolSignature]) -> int | None:
        try:
            value, end = json.JSONDecoder().raw_decode(text, _skip(text, start + len(self.opening)))
        except (ValueError, RecursionError):
            return None
        names = {tool.name for tool in tools}
        calls = map(self._as_call, value if isinstance(value, list) and value else [value])
        if not all(call and call.name in names for call in calls):
            return None
        closing = _skip(text, end)
        if self.closing and text.startswith(self.closing, closing):
            return closing + len(self.closing)
        return end

    def _write_object(self, rules: Rules, functions: Functions) -> str:
        # The lexemes are those of a JSON grammar, so the lexer can follow a call and an answer.
        key = literal(literal(self.arguments_key))
        named = rules.one_of(
            f"{literal(literal(name))} /, ?/ {key} /: ?/ {arguments}"
            for name, arguments in functions.items()
        )
        return rules.rule(f'"{{" "\\"name\\"" /: ?/ {named} "}}"')

    def _write_list(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        call = self._write_object(rules, functions)
        calls = repeated(call, f'", " {call}', parallel=parallel)
        return f'"[" {calls} "]"'


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


class Hermes(JsonCalls):
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`"""

    name = "hermes"
    opening = "<tool_call>"
    closing = "</tool_call>"
    markers = (opening, closing)
    example_call = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        call = f'"\\n" {self._write_object(rules, functions)} "\\n" {rules.marker(self.closing)}'
        return repeated(call, f'"\\n" {self.write_opening(rules)} {call}', parallel=parallel)


class Llama3(JsonCalls):
    """`{"name": "f", "parameters": {}}` as the whole reply."""

    name = "llama3_json"
    opening = ""
    markers = ()
    arguments_key = "parameters"

    def write_opening(self, rules: Rules) -> str:
        tag = "<|python_tag|>"
        return f"{rules.marker(tag)}?" if rules.is_token(tag) else ""

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        return self._write_object(rules, functions)  # Llama's template takes one call in a turn


class MistralList(JsonCalls):
    """`[TOOL_CALLS][{"name": "f", "arguments": {}}]`, up to Mistral Nemo."""

    name = "mistral"
    opening = "[TOOL_CALLS]"
    markers = (opening,)
    call_ids = ShortIds()

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        return f'" "? {self._write_list(rules, functions, parallel=parallel)}'


class NemotronList(JsonCalls):
    """`<TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>`, of Nemotron Nano v2."""

    name = "nemotron_json"
    opening = "<TOOLCALL>"
    closing = "</TOOLCALL>"
    markers = (opening, closing)
    reasoning_format = FREE_THINK_TAGS

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        calls = self._write_list(rules, functions, parallel=parallel)
        return f'{calls} {rules.marker(self.closing)} "\\n"?'


HERMES = Hermes()
LLAMA3 = Llama3()
MISTRAL = MistralList()
NEMOTRON = NemotronList()
