"""gpt-oss's format, in which a reply is a run of messages, each with a header and a body.

    <|channel|>analysis<|message|>I need the forecast.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|>

The header names a channel, and for a call a recipient. The analysis channel is the reasoning. The
final channel is content, and so is commentary with no recipient, which is a preamble to a call.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from kvbaton_router.text.grammars import Rules, literal
from kvbaton_router.text.reader import BLANKS, Kind, Reading, ReplyReader
from kvbaton_router.text.reasoning import CHANNELS
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.interface import Functions, ToolFormat, Turn
from kvbaton_router.text.tool_formats.named_calls import read_json_arguments, write_name

_START, _END = "<|start|>", "<|end|>"
_CHANNEL, _CONSTRAIN, _MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_CALL, _RETURN = "<|call|>", "<|return|>"
MARKERS = (_START, _END, _CHANNEL, _CONSTRAIN, _MESSAGE, _CALL, _RETURN)

_ENDS = (_END, _CALL, _RETURN)
_BOUNDARIES = (*_ENDS, _START, _CHANNEL)  # a model may begin a message without ending the last
_PREFIX = "functions."
_RECIPIENT = re.compile(r"(?:^|\s|assistant)to=([^\s<]+)")
_CHANNEL_NAME = re.compile(re.escape(_CHANNEL) + r"\s*(\w+)")
_MAX_HEADER_LENGTH = 512
# The model knows three levels, and cannot leave its reasoning out.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def read_messages(reader: ReplyReader, *, is_structured: bool) -> Reading[None]:
    """Reads the reply. It leaves a structured answer unread, since that may spell any marker."""
    writers = {"reasoning": _Lines(reader.add_reasoning), "content": _Lines(reader.add_content)}
    while (yield from reader.sees_any()):
        reader.in_call = True
        header = yield from reader.attempt(_read_header(reader))
        if header and not header.endswith(_MESSAGE):
            break  # the reply was cut short
        kind = _kind_of(header, reader)
        reader.in_reasoning = kind == "reasoning"
        reader.in_call = kind != "content"
        if kind != "reasoning":
            yield from reader.begin_answer()
        if kind == "content" and is_structured:
            return
        if kind == "call":
            yield from HARMONY.read_calls(reader, header)
        else:
            yield from _read_text(reader, writers[kind], has_header=bool(header))
        reader.in_reasoning = False
        reader.in_call = True
        for marker in _ENDS:
            yield from reader.opens(marker)
    yield from reader.begin_answer()


def _read_header(reader: ReplyReader) -> Reading[str]:
    """Returns the header with its `<|message|>`, or "" if the text has none."""
    yield from reader.skip(BLANKS)
    if not (yield from reader.sees(_START, _CHANNEL, _MESSAGE, "to=")):
        return ""
    header = ""
    while not header.endswith(_MESSAGE) and (yield from reader.sees_any()):
        if len(header) == _MAX_HEADER_LENGTH:
            return ""
        header += reader.take(1)
    return header


def _kind_of(header: str, reader: ReplyReader) -> Kind:
    recipient = _recipient_of(header)
    if recipient.startswith(_PREFIX) or recipient in reader.schemas:
        return "call" if reader.schemas and recipient != _PREFIX else "content"
    channel = _CHANNEL_NAME.search(header)
    if channel and channel[1] == "final":
        return "content"
    # Any other recipient is one of the tools that the model was trained with, such as `python`.
    return "reasoning" if recipient or (channel and channel[1] == "analysis") else "content"


def _recipient_of(header: str) -> str:
    found = _RECIPIENT.search(header)
    return found[1] if found else ""


class _Lines:
    """Writes the texts of several messages as one, with a line break between them."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._has_text = False
        self._gap = ""

    def begin_message(self) -> None:
        self._gap = "\n" if self._has_text else ""

    def write(self, text: str) -> None:
        if text:
            self._emit(self._gap + text)
            self._has_text = True
            self._gap = ""


def _read_text(reader: ReplyReader, lines: _Lines, *, has_header: bool) -> Reading[None]:
    if has_header:
        lines.begin_message()
    elif (yield from reader.sees(_START, _CHANNEL)):
        lines.write(reader.take(1))  # it began no header, so it must not end this text either
    boundary = yield from reader.copy_until(lines.write, _BOUNDARIES)
    reader.put_back(boundary)


def start(rules: Rules) -> str:
    return f'{rules.marker(_START)} "assistant"'


def write_messages(
    rules: Rules, answer: str | None, functions: Functions, *, must_call: bool
) -> str:
    """Returns an expression for any reasoning, and then one call or the answer."""
    channel, message = rules.marker(_CHANNEL), rules.marker(_MESSAGE)
    others = [marker for marker in MARKERS if marker != _END]
    text_to_next = rules.rule(f"{message} {rules.through(_END, *others)} {start(rules)}")
    endings = []
    if functions:
        endings.append(HARMONY.write_calls(rules, functions, parallel=False))
    if not must_call:
        content = answer or rules.without(*MARKERS)
        endings.append(f'{channel} "final" {_write_content_type(rules)} {message} {content}')
    preamble = "" if must_call or answer else f'({channel} "commentary" {text_to_next})?'
    return f'({channel} "analysis" {text_to_next})? {preamble} {rules.one_of(endings)}'


def _write_content_type(rules: Rules) -> str:
    return f'(" json" | " "? {rules.marker(_CONSTRAIN)} "json")?'


def _with_thinking(turn: Turn) -> Turn:
    """The template reads `thinking`, and refuses it beside the content of a turn with calls."""
    if turn["role"] != "assistant":
        return turn
    thinking = turn.get("thinking") or turn.get("reasoning_content") or ""
    content = turn["content"]
    if "tool_calls" in turn:  # the template would show such content as analysis too
        thinking = "\n".join(str(text) for text in (thinking, content) if text)
        content = ""
    # It also refuses a text that spells a header.
    turn = turn | {"content": content.replace(_CHANNEL, "")}
    return turn | {"thinking": str(thinking).replace(_CHANNEL, "")} if thinking else turn


def _printable(tool: dict[str, Any]) -> dict[str, Any]:
    """The template joins a description, and the default of a choice, to its text as they are."""
    function = {"description": ""} | tool["function"]
    properties = function.get("parameters", {}).get("properties")
    if isinstance(properties, dict):
        properties = {name: _with_default_as_text(each) for name, each in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


class Harmony(ToolFormat):
    """A call is one message, whose header is its `lead`. The reply ends with it."""

    name = "openai"
    opening = _CHANNEL
    markers = MARKERS
    stop_tokens = (_CALL, _RETURN)
    reasoning_format = CHANNELS
    turn_styles = (_with_thinking,)

    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        reader.begin_call(_recipient_of(lead).removeprefix(_PREFIX))
        yield from read_json_arguments(reader, *_BOUNDARIES)
        return ""

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        """The model writes the recipient after the channel, and its template writes it before."""
        channel = f'{rules.marker(_CHANNEL)} "commentary"'
        rest = f"{_write_content_type(rules)} {rules.marker(_MESSAGE)}"
        calls = []
        for name, arguments in functions.items():
            recipient = f"{literal(f' to={_PREFIX}')} {write_name(name)}"
            calls.append(f"({channel} {recipient} | {recipient} {channel}) {rest} {arguments}")
        return rules.one_of(calls)

    def template_variables(self, given: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        variables = dict(given)
        if effort := _NEAREST_EFFORT.get(str(given.get("reasoning_effort"))):
            variables["reasoning_effort"] = effort
        if given.get("tools"):
            variables["tools"] = list(map(_printable, given["tools"]))
        return variables


HARMONY = Harmony()
