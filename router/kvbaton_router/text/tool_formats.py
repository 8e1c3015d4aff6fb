"""How model families write tool calls. In each, a call is a JSON object with a name."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import msgspec

SHORT_ID_LENGTH = 9
_MAX_CALLS_TRIED = 256  # each try may read to the end of the text
_SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class ToolFormat:
    """The markers around a model's calls, and the key of their arguments."""

    opening: str  # with none, the calls are the whole reply
    closing: str = ""  # with none, the calls after an opening form a JSON list
    arguments_key: str = "arguments"
    short_ids: bool = False  # its template takes only ids of SHORT_ID_LENGTH letters or digits

    @property
    def sign(self) -> str:
        """What shows that a call may begin in the middle of other text."""
        return self.opening or '{"name"'


class Call(NamedTuple):
    name: str
    arguments: dict[str, object]


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("", arguments_key="parameters")
MISTRAL = ToolFormat("[TOOL_CALLS]", short_ids=True)
BY_NAME = {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL}  # as vLLM names them


def detect(template: str) -> ToolFormat | None:
    """Tells the format from the text of a chat template. None if it is not a known one."""
    # These later formats reuse the markers, but their calls are not JSON objects.
    if any(sign in template for sign in ("<function=", "<arg_key>", "[ARGS]")):
        return None
    for known in (HERMES, MISTRAL):
        if known.opening in template:
            return known
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None


def separate_calls(text: str, tool_format: ToolFormat, names: Container[str]) -> tuple[str, str]:
    """Returns the text without its whole calls to `names`, and those calls as they are written."""
    rest = calls = ""
    position = 0
    for match in islice(re.finditer(re.escape(tool_format.sign), text), _MAX_CALLS_TRIED):
        start = match.start()
        if start >= position and (end := _end_of_calls(text, start, tool_format, names)):
            rest += text[position:start].rstrip("\n")
            calls += text[start:end]
            position = end
    if calls and text[position:].isspace():
        return rest, calls
    return rest + text[position:], calls


def _end_of_calls(
    text: str, start: int, tool_format: ToolFormat, names: Container[str]
) -> int | None:
    """Where the call or the list of calls that opens at `start` ends, if it is whole."""
    try:
        value, end = json.JSONDecoder().raw_decode(
            text, _skip(text, start + len(tool_format.opening))
        )
    except (ValueError, RecursionError):
        return None
    calls = value if isinstance(value, list) and value else [value]
    if not all(_is_call(call, tool_format, names) for call in calls):
        return None
    closing = _skip(text, end)
    if tool_format.closing and text.startswith(tool_format.closing, closing):
        return closing + len(tool_format.closing)
    return end


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _is_call(value: object, tool_format: ToolFormat, names: Container[str]) -> bool:
    call = parse_call(value, tool_format)
    return call is not None and call.name in names


def parse_call(value: object, tool_format: ToolFormat) -> Call | None:
    """Returns None if this JSON value is not a call."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return None
    # Without a marker, only the arguments tell a call from an answer in JSON.
    default: dict[str, object] | None = {} if tool_format.opening else None
    arguments = value.get("arguments", value.get("parameters", default))
    if isinstance(arguments, str):
        arguments = decode_json(arguments)
    return Call(value["name"], arguments) if isinstance(arguments, dict) else None


def decode_json(text: str) -> object:
    """Returns None if the text is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
