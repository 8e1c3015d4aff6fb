"""What a tool format provides: a parser, a grammar writer, and what its templates need."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import msgspec

from kvbaton_router.text.grammars import Rules
from kvbaton_router.text.reader import Reading, ReplyReader, ToolSignature
from kvbaton_router.text.reasoning import FREE_THINK_TAGS, ReasoningFormat
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.call_ids import CallIds

Turn = dict[str, Any]
TurnStyle = Callable[[Turn], Turn]
Functions = Mapping[str, str]  # by each tool's name, the `json_value` of its arguments

_MAX_CALLS_TRIED = 256  # each try may read to the end of the text


class UnenforceableTool(Exception):
    """No grammar in this format can hold a call to the tool. The message is for the client."""


def as_given(turn: Turn) -> Turn:
    return turn


@dataclass(frozen=True)
class ToolFormat(ABC):
    """How one family of models writes tool calls. It holds no state, so any thread may use it.

    Whatever `write_calls` allows, `read_calls` must parse as calls that fit their schemas.
    """

    # A generation spec is plain data, and so holds only this.
    name: ClassVar[str]
    # What the calls begin with. With none, they are the whole reply.
    opening: ClassVar[str]
    # All markers, since the parser must see those that are special tokens.
    markers: ClassVar[tuple[str, ...]]
    # A token that stands in the middle of tags which are otherwise text.
    inner_token: ClassVar[str] = ""
    # Tokens that end a reply, whether or not the checkpoint says so.
    stop_tokens: ClassVar[tuple[str, ...]] = ()
    call_ids: ClassVar[CallIds] = CallIds()
    # The family's own, unless the template or a flag names another.
    reasoning_format: ClassVar[ReasoningFormat] = FREE_THINK_TAGS
    # The forms in which the family's templates may want a turn. Trials tell which one it is.
    turn_styles: ClassVar[tuple[TurnStyle, ...]] = (as_given,)
    # Shows the model how to call a tool. Only a format that has it suits a template without tools.
    example_call: ClassVar[str] = ""

    @abstractmethod
    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        """Parses the calls after `lead`, which is one of the `openings` with the blanks before it.

        It returns the text that has turned out not to be a call, with `lead` if nothing was one.
        """

    @abstractmethod
    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        """Returns an expression for what follows the first opening. Raises UnenforceableTool."""

    def write_opening(self, rules: Rules) -> str:
        return rules.marker(self.opening)

    def template_variables(self, given: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        """Puts a request's variables, with its `tools`, in the form that the template expects."""
        return given

    @property
    def openings(self) -> tuple[str, ...]:
        """`opening`, and then whatever else starts a call in an answer."""
        return (self.opening,)

    @property
    def sign(self) -> str:
        """What shows that a call may begin in the middle of the reasoning."""
        return self.opening

    def sees_call(self, reader: ReplyReader) -> Reading[bool]:
        """Whether the text after a `sign` may be a call. It takes nothing."""
        return (yield from reader.sees_any())

    def separate_calls(self, text: str, tools: Sequence[ToolSignature]) -> tuple[str, str]:
        """Returns the text without its whole calls to the tools, and those calls as written."""
        rest = calls = ""
        position = 0
        for match in islice(re.finditer(re.escape(self.sign), text), _MAX_CALLS_TRIED):
            start = match.start()
            if start >= position and (end := self._end_of_calls(text, start, tools)):
                rest += text[position:start].rstrip("\n")
                calls += text[start:end]
                position = end
        if calls and text[position:].isspace():
            return rest, calls
        return rest + text[position:], calls

    def _end_of_calls(self, text: str, start: int, tools: Sequence[ToolSignature]) -> int | None:
        """Where the calls that open at `start` end, if all of them are whole."""
        reader = ReplyReader(tools)
        reader.unread = text[start + len(self.opening) :]
        reader.final = True
        next(self.read_calls(reader, self.opening), None)
        deltas = reader.take_deltas()
        names = [delta.text for delta in deltas if delta.kind == "call"]
        arguments = [decode_json(delta.text) for delta in deltas if delta.kind == "arguments"]
        whole = [each for each in arguments if isinstance(each, dict)]
        if names and len(whole) == len(names) and all(name in reader.schemas for name in names):
            return len(text) - len(reader.unread)
        return None


def decode_json(text: str) -> object:
    """Returns None if the text is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None


def repeated(first: str, later: str, *, parallel: bool) -> str:
    """An expression for one call, or with `parallel` for any number of `later` ones after it."""
    return f"{first} ({later})*" if parallel else first


def joined(parts: Iterable[str]) -> str:
    """An expression for the parts in a row, of which some may be empty."""
    return " ".join(filter(None, parts))
