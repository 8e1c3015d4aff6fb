"""A custom tool takes one text. Models know only functions, so it becomes one with one argument."""

import json
import re

import msgspec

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
# One of these follows the quote that ends the text. Either may be cut short.
_NO_FURTHER_ARGUMENT = re.compile(r"[\s,}]*")
_FURTHER_ARGUMENT = re.compile(r'\s*,\s*"[^"]*+("\s*:|"?\s*\Z)')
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
    they end, since a model may rename the argument, or write the text with no JSON around it. So is
    all that follows the text's first unescaped quote, since a model may forget to escape one.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._in_text = False
        self._is_at_quote = False

    def add(self, arguments: str) -> str:
        """Returns the text that has become certain."""
        self._unread += arguments
        if self._is_at_quote:
            return ""
        if not self._in_text and (head := _HEAD.match(self._unread, 0, _MAX_HEAD_LENGTH)):
            self._in_text = True
            self._unread = self._unread[head.end() :]
        return self._take_text() if self._in_text else ""

    def finish(self) -> str:
        """Returns the rest of the text. An escape that was cut short is lost."""
        if self._is_at_quote:
            return _text_from_quote(self._unread)
        return "" if self._in_text else _text_in_other_form(self._unread)

    def _take_text(self) -> str:
        """A backslash that begins no escape of JSON stays as it is."""
        unread = self._unread
        pieces = []
        position = 0
        while special := _QUOTE_OR_BACKSLASH.search(unread, position):
            pieces.append(unread[position : special.start()])
            position = special.start()
            self._is_at_quote = special[0] == '"'
            if self._is_at_quote or _UNFINISHED_ESCAPE.fullmatch(unread, position):
                self._unread = unread[position:]
                return "".join(pieces)
            escape = _ESCAPE.match(unread, position)
            assert escape
            pieces.append(_unescaped(escape))
            position = escape.end()
        self._unread = ""
        return "".join(pieces) + unread[position:]


def _text_from_quote(rest: str) -> str:
    """`rest` begins with a quote. If that does not end the text, the one before the brace does."""
    if _NO_FURTHER_ARGUMENT.fullmatch(rest, 1) or _FURTHER_ARGUMENT.match(rest, 1):
        return ""
    before_last_quote, _, after_last_quote = rest.rpartition('"')
    is_closed = after_last_quote.lstrip().startswith("}")
    return _ESCAPE.sub(_unescaped, before_last_quote if is_closed else rest)


def _text_in_other_form(written: str) -> str:
    """The text is the argument `input`, or the only argument if that is a string, or everything."""
    if f'{{"{_ARGUMENT}":'.startswith("".join(written.split())):
        return ""  # the arguments were cut short before the text
    try:
        arguments = msgspec.json.decode(written, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return written
    values = {name: bytes(value).decode() for name, value in arguments.items()}
    if _ARGUMENT in values:
        return _without_quotes(values[_ARGUMENT], default=values[_ARGUMENT])
    if len(values) == 1:
        (value,) = values.values()
        return _without_quotes(value, default=written)
    return written if values else ""


def _without_quotes(value: str, default: str) -> str:
    """Returns the default if the JSON value is not a string."""
    text = decode_json(value)
    return text if isinstance(text, str) else default


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0] == "\\":
        return escape[0]
    return _SURROGATE.sub("\ufffd", json.loads(f'"{escape[0]}"'))
