"""A custom tool takes one text. Models know only functions, so it becomes one with one argument."""

import json
import re

from kvbaton_router.api.dialects.responses.tools import CustomTool, InputGrammar
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text.json_schema.misreadings import in_rust_syntax
from kvbaton_router.text.tool_formats.interface import decode_json

_ARGUMENT = "input"

# An escape, a class, a group that only sets flags, or any other character.
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]|\(\?[a-zA-Z-]+\)|.", re.DOTALL)
_LOOK_AROUND_OR_REFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9]")
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z")

_HEAD = re.compile(rf'\s*\{{\s*"{_ARGUMENT}"\s*:\s*"')
_MAX_HEAD_LENGTH = 256
_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_ESCAPE = re.compile(
    rf'{_HIGH_SURROGATE}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]|\\'
)
_UNFINISHED_ESCAPE = re.compile(rf"({_HIGH_SURROGATE})?(\\(u{_HEX}{{0,3}})?)?")
_QUOTE_OR_BACKSLASH = re.compile(r'["\\]')
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_function(tool: CustomTool) -> Json:
    """Returns the function without its name. A regex is enforced, and a Lark grammar only shown.

    A grammar describes the text itself, while most models write it with the escapes of JSON.
    """
    text: Json = {"type": "string", "description": "The whole input of the tool, as plain text."}
    descriptions = [tool.description]
    grammar = tool.format if isinstance(tool.format, InputGrammar) else None
    if grammar and grammar.syntax == "lark":
        descriptions.append(f"The input must follow this Lark grammar:\n{grammar.definition}")
    elif grammar:
        # Not every template shows a pattern.
        descriptions.append(f"The input must match this regex:\n{grammar.definition}")
        text["pattern"] = _whole_text_pattern(grammar.definition, tool.name)
    return {
        "description": "\n\n".join(filter(None, descriptions)),
        "parameters": {"type": "object", "properties": {_ARGUMENT: text}, "required": [_ARGUMENT]},
        "strict": "pattern" in text,
    }


def regex_length(tool: CustomTool) -> int:
    if isinstance(tool.format, InputGrammar) and tool.format.syntax == "regex":
        return len(tool.format.definition)
    return 0


def as_arguments(text: str) -> Json:
    return {_ARGUMENT: text}


def _whole_text_pattern(regex: str, tool_name: str) -> str:
    """A schema's pattern may match anywhere, and may have anchors only at its own ends."""
    fault = f"the regex of {tool_name!r} cannot be enforced"
    parts: list[str] = []
    depth = 0
    may_anchor = True  # only flags have come in this alternative
    for found in _REGEX_PART.finditer(regex):
        part = found[0]
        depth += {"(": 1, ")": -1}.get(part, 0)
        if depth < 0 or part in ("[", "\\"):
            raise bad_request("tools", f"{fault}: it is malformed")
        if _LOOK_AROUND_OR_REFERENCE.match(regex, found.start()):
            raise bad_request("tools", f"{fault}: it has a look-around or a back-reference")
        if part.startswith("[") and part != in_rust_syntax(part):
            raise bad_request("tools", f"{fault}: a class is nested or has an operation on sets")
        is_last = depth == 0 and regex[found.end() : found.end() + 1] in ("", "|")
        if not ((may_anchor and part in _STARTS) or (is_last and part in _ENDS)):
            parts.append(part)
        may_anchor = (depth == 0 and part == "|") or (may_anchor and part.startswith("(?"))
    if depth:
        raise bad_request("tools", f"{fault}: it is malformed")
    return f"^(?:{''.join(parts)})$"


class InputReader:
    """Takes the text out of a call's arguments while they arrive, however they are cut.

    Arguments that begin as `{"input": "` give their text as it comes. Any others are held until
    they end, since a model may rename the argument, or write the text with no JSON around it.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._in_text = False
        self._has_ended = False

    def add(self, arguments: str) -> str:
        """Returns the text that has become certain."""
        if self._has_ended:
            return ""
        self._unread += arguments
        if not self._in_text and (head := _HEAD.match(self._unread, 0, _MAX_HEAD_LENGTH)):
            self._in_text = True
            self._unread = self._unread[head.end() :]
        return self._take_text() if self._in_text else ""

    def finish(self) -> str:
        """Returns the rest of the text. An escape that was cut short is lost."""
        if self._in_text:
            return ""
        arguments = decode_json(self._unread)
        if not isinstance(arguments, dict):
            return self._unread
        values = [arguments[_ARGUMENT]] if _ARGUMENT in arguments else list(arguments.values())
        if not values:
            return ""
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread

    def _take_text(self) -> str:
        """A backslash that begins no escape of JSON stays as it is."""
        unread = self._unread
        pieces = []
        position = 0
        while special := _QUOTE_OR_BACKSLASH.search(unread, position):
            pieces.append(unread[position : special.start()])
            position = special.start()
            self._has_ended = special[0] == '"'
            if self._has_ended or _UNFINISHED_ESCAPE.fullmatch(unread, position):
                self._unread = unread[position:]
                return "".join(pieces)
            escape = _ESCAPE.match(unread, position)
            assert escape
            pieces.append(_unescaped(escape[0]))
            position = escape.end()
        self._unread = ""
        return "".join(pieces) + unread[position:]


def _unescaped(escape: str) -> str:
    if escape == "\\":
        return escape
    return _SURROGATE.sub("\ufffd", json.loads(f'"{escape}"'))
