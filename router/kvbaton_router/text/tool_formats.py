"""How model families write tool calls. In each, a call is a JSON object with a name."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import islice

import msgspec

SHORT_ID_LENGTH = 9
# Each try may read to the end of the text.
_MAX_CALLS_TRIED = 256
_SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class ToolFormat:
    opening: str  # with none, the calls are the whole reply
    closing: str = ""  # with none, the calls after an opening form a JSON list
    arguments_key: str = "arguments"
    short_ids: bool = False  # its template takes only ids of SHORT_ID_LENGTH letters or digits

    @property
    def sign(self) -> str:
        """What shows that a call may begin in the middle of other text."""
        return self.opening or '{"name"'


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("", arguments_key="parameters")
MISTRAL = ToolFormat("[TOOL_CALLS]", short_ids=True)
BY_NAME = {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL}  # as vLLM names them


def detect(template: str) -> ToolFormat | None:
    # These later formats reuse the markers, but their calls are not JSON objects.
    if any(sign in template for sign in ("<function=", "<arg_key>", "[ARGS]")):
        return None
    for known in (HERMES, MISTRAL):
        if known.opening in template:
            return known
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None


def separate_calls(text: str, tools: ToolFormat, names: Container[str]) -> tuple[str, str]:
    """Returns the text without its whole calls to `names`, and those calls as they are written."""
    rest, calls, position = "", "", 0
    for match in islice(re.finditer(re.escape(tools.sign), text), _MAX_CALLS_TRIED):
        start = match.start()
        if start >= position and (end := _end_of_calls(text, start, tools, names)):
            rest += text[position:start].rstrip("\n")
            calls += text[start:end]
            position = end
    if calls and text[position:].isspace():
        return rest, calls
    return rest + text[position:], calls


def _end_of_calls(text: str, start: int, tools: ToolFormat, names: Container[str]) -> int | None:
    """Where the call or the list of calls that opens at `start` ends, if it is whole."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, _skip(text, start + len(tools.opening)))
    except (ValueError, RecursionError):
        return None
    calls = value if isinstance(value, list) and value else [value]
    if not all(_is_call(call, tools, names) for call in calls):
        return None
    closing = _skip(text, end)
    if tools.closing and text.startswith(tools.closing, closing):
        return closing + len(tools.closing)
    return end


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _is_call(call: object, tools: ToolFormat, names: Container[str]) -> bool:
    parts = parse_call(call, tools)
    return parts is not None and parts[0] in names


def parse_call(call: object, tools: ToolFormat) -> tuple[str, dict[str, object]] | None:
    """The name and the arguments, if this JSON value is a call."""
    if not (isinstance(call, dict) and isinstance(name := call.get("name"), str)):
        return None
    # Without a marker, only the arguments tell a call from an answer in JSON.
    arguments = call.get("arguments", call.get("parameters", {} if tools.opening else None))
    arguments = decode_json(arguments) if isinstance(arguments, str) else arguments
    return (name, arguments) if isinstance(arguments, dict) else None


def decode_json(text: str) -> object:
    """None if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
