"""What the parsers of a reply read from and write to, while its text arrives in pieces.

A parser is a generator, so that it reads from top to bottom as if it had all of the text. It yields
when it needs more. No method here decides on less text than could change its answer, so a parser
that uses only these gives the same result however the text is cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

BLANKS = " \t\r\n"

Kind = Literal["reasoning", "content", "call", "arguments"]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # it yields when it needs more text


class Delta(NamedTuple):
    kind: Kind
    text: str  # for the kind "call", the name of the tool


@dataclass
class JsonNesting:
    """Follows a JSON text character by character, to tell where an object or an array ends."""

    depth: int = 0
    in_string: bool = False
    _escaped: bool = False

    def add(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = char == "\\"
        elif char in "}]":
            self.depth -= 1
        elif char in "{[":
            self.depth += 1


class Scanner:
    """Reads a text of which more may come."""

    def __init__(self) -> None:
        self.unread = ""
        self.final = False  # no more text comes
        self._attempted: list[str] | None = None  # what the current `attempt` has taken

    def take(self, count: int) -> str:
        taken = self.unread[:count]
        self.unread = self.unread[count:]
        if self._attempted is not None:
            self._attempted.append(taken)
        return taken

    def take_all(self) -> str:
        return self.take(len(self.unread))

    def put_back(self, text: str) -> None:
        """`text` must be the end of what has been taken."""
        self.unread = text + self.unread
        if self._attempted is not None:
            self._attempted = ["".join(self._attempted).removesuffix(text)]

    def attempt(self, reading: Reading[str]) -> Reading[str]:
        """Runs a parser, and puts back all that it took if it returns "". Attempts do not nest."""
        self._attempted = []
        result = yield from reading
        if not result:
            self.put_back("".join(self._attempted))
        self._attempted = None
        return result

    def sees_any(self) -> Reading[bool]:
        while not (self.unread or self.final):
            yield
        return bool(self.unread)

    def sees(self, *markers: str) -> Reading[bool]:
        """Whether one of the markers comes next. It takes nothing, and passes over an empty one."""
        for marker in filter(None, markers):
            while marker[:-1].startswith(self.unread) and not self.final:
                yield
            if self.unread.startswith(marker):
                return True
        return False

    def sees_after(self, skipped_chars: str, *markers: str) -> Reading[bool]:
        """Like `sees`, but it looks past any of these characters."""
        skipped = yield from self.skip(skipped_chars)
        found = yield from self.sees(*markers)
        self.put_back(skipped)
        return found

    def skip(self, chars: str) -> Reading[str]:
        skipped = ""
        while (yield from self.sees_any()) and self.unread[0] in chars:
            skipped += self.take(len(self.unread) - len(self.unread.lstrip(chars)))
        return skipped

    def opens(self, marker: str) -> Reading[str]:
        """Takes blanks and the marker if they come next, and otherwise nothing."""
        blanks = yield from self.skip(BLANKS)
        if (yield from self.sees(marker)):
            return blanks + self.take(len(marker))
        self.put_back(blanks)
        return ""

    def take_while(self, char: re.Pattern[str], limit: int) -> Reading[str]:
        """Takes up to `limit` characters, as long as each matches."""
        text = ""
        while len(text) < limit and (yield from self.sees_any()) and char.match(self.unread[0]):
            text += self.take(1)
        return text

    def copy_until(
        self, emit: Callable[[str], None], markers: Sequence[str], blanks: str = ""
    ) -> Reading[str]:
        """Emits the text before the first marker, and holds back what may be the start of one.

        It takes and returns that marker with the `blanks` before it, or "" if the reply ends.
        A marker may contain another one only at its own end.
        """
        whole = re.compile("|".join(map(re.escape, markers)))
        starts = tuple(marker[:size] for marker in markers for size in range(1, len(marker)))
        while not (match := whole.search(self.unread)):
            text = self.unread
            if self.final:
                emit(self.take_all())
                return ""
            if text.endswith(starts):
                text = text[: -max(len(start) for start in starts if text.endswith(start))]
            emit(self.take(len(text.rstrip(blanks))))
            yield
        before = len(self.unread[: match.start()].rstrip(blanks))
        emit(self.take(before))
        return self.take(match.end() - before)

    def copy_json(self, emit: Callable[[str], None], *ends: str) -> Reading[None]:
        """Emits the JSON object or array that begins here.

        If it lacks a bracket, it stops before one of the `ends` that is outside its strings.
        """
        nesting = JsonNesting()
        while (yield from self.sees_any()):
            if not nesting.in_string and (yield from self.sees(*ends)):
                return
            char = self.take(1)
            emit(char)
            nesting.add(char)
            if nesting.depth == 0:
                return


class ToolSignature(NamedTuple):
    name: str
    parameters: bytes = b"{}"  # a JSON schema


class ReplyReader(Scanner):
    """A scanner of one reply, with the deltas that have been parsed from it and not yet taken."""

    def __init__(self, tools: Sequence[ToolSignature], *, parallel_calls: bool = True) -> None:
        super().__init__()
        self.schemas = dict(tools)  # of the tools that the reply may call, by name
        self.in_reasoning = False
        self.in_answer = False  # the reasoning that opens the reply is over
        self.in_call = False  # or in other markup, which no stop string may cut
        self._parallel_calls = parallel_calls
        self._num_calls = 0
        self._deltas: list[Delta] = []

    def begin_answer(self) -> Reading[None]:
        """Pauses once, so that the unread text can pass the stop strings before it is parsed."""
        if not self.in_answer:
            self.in_answer = True
            yield

    def begin_call(self, name: str) -> None:
        self._num_calls += 1
        self.in_call = True
        self._emit("call", name)

    def add_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def add_reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def add_content(self, text: str) -> None:
        self._emit("content", text)

    def take_deltas(self) -> list[Delta]:
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _emit(self, kind: Kind, text: str) -> None:
        is_later_call = kind in ("call", "arguments") and self._num_calls > 1
        if not text or (is_later_call and not self._parallel_calls):
            return
        if kind != "call" and self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        self._deltas.append(Delta(kind, text))
