"""Splits a reply into reasoning, content and tool calls, however its text is cut into pieces."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import msgspec

from kvbaton_router.text.tool_formats import ToolFormat, decode_json, parse_call, separate_calls

THINK, END_THINK = "<think>", "</think>"
_BLANKS = " \t\r\n"
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)

Kind = Literal["reasoning", "content", "call", "arguments"]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # it yields when it needs more text


class Delta(NamedTuple):
    kind: Kind
    text: str  # of a call, its name


@dataclass(frozen=True)
class Layout:
    """What a reply may hold."""

    thinking: Literal["never", "maybe", "begun"] = "never"
    tools: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    parallel: bool = True
    mixed: bool = True  # calls may follow text
    blanks_before_thinking: bool = True  # reasoning may open after blanks
    drops_first_space: bool = False  # the reply starts a text, for a decoder that drops it there


class Sections:
    """Reads a reply as its reasoning, if it has any, and then its answer of content and calls.

    Text goes out as soon as its section is certain. A call inside the reasoning is a draft if the
    reasoning closes after it, and otherwise the reply's call.
    """

    def __init__(self, layout: Layout) -> None:
        self.calls = 0
        self.calling = False
        self.answering = layout.thinking == "never"  # no more reasoning can come
        self.reasoning_pieces = 0
        self._layout = layout
        self._thinking = self._only_content = False
        self._text = ""
        self._final = False
        self._deltas: list[Delta] = []
        self._reading = self._reply()

    def feed(self, text: str, *, final: bool) -> list[Delta]:
        if self._only_content:
            return [Delta("content", text)] if text else []
        if not self.answering:
            deltas, answer = self.feed_reasoning(text, final=final)
            return deltas + self.feed(answer, final=final) if self.answering else deltas
        self._text += text
        self._final = final
        next(self._reading)
        deltas, self._deltas = self._deltas, []
        return deltas

    def feed_reasoning(self, text: str, *, final: bool) -> tuple[list[Delta], str]:
        """Like `feed` until `answering`, but it returns the start of the answer unread."""
        self._text += text
        self._final, was_thinking = final, self._thinking
        next(self._reading)
        self.reasoning_pieces += was_thinking or self._thinking
        deltas, self._deltas = self._deltas, []
        return deltas, self._take(len(self._text)) if self.answering else ""

    def _reply(self) -> Reading[None]:
        if not self.answering:
            if (yield from self._opens_reasoning()):
                self._thinking = True
                yield from self._skip("\n")
                if (yield from self._reasoning()):
                    self._thinking = False
                yield from self._skip_blank_lines()
            self.answering = True
            yield
        if tools := self._layout.tools:
            yield from self._text_and_calls(tools)
        self._emit("content", self._take(len(self._text)))
        self._only_content = True
        yield

    def _opens_reasoning(self) -> Reading[bool]:
        if self._layout.thinking == "begun":
            return True
        if not (self._layout.blanks_before_thinking or (yield from self._sees(THINK))):
            return False
        return bool((yield from self._opens(THINK)))

    def _reasoning(self) -> Reading[bool]:
        """Returns whether it was closed."""
        emit, tools = partial(self._emit, "reasoning"), self._layout.tools
        if tools is None:
            return bool((yield from self._copy_until(emit, [END_THINK], "\n")))
        while lead := (yield from self._copy_until(emit, [END_THINK, tools.sign], "\n")):
            if lead.endswith(END_THINK):
                return True
            if not tools.opening or (yield from self._sees_object()):
                return (yield from self._reasoning_from_call(tools, lead))
            emit(lead)  # it only mentions the marker
        return False

    def _reasoning_from_call(self, tools: ToolFormat, lead: str) -> Reading[bool]:
        """Holds the rest of the reasoning back, since only its end tells a draft from a call."""
        held = [lead]
        if (yield from self._copy_until(held.append, [END_THINK], "\n")):
            self._emit("reasoning", "".join(held))
            return True
        reasoning, self._text = separate_calls("".join(held), tools, self._layout.names)
        self._emit("reasoning", reasoning)
        yield from self._text_and_calls(tools)
        return False

    def _text_and_calls(self, tools: ToolFormat) -> Reading[None]:
        emit = partial(self._emit, "content")
        if not tools.opening:
            emit((yield from self._calls(tools, "")))
        elif self._layout.mixed:
            while lead := (yield from self._copy_until(emit, [tools.opening], _BLANKS)):
                emit((yield from self._calls(tools, lead)))
        else:
            while lead := (yield from self._opens(tools.opening)):
                emit((yield from self._calls(tools, lead)))

    def _calls(self, tools: ToolFormat, lead: str) -> Reading[str]:
        """Returns the text that it has read if that turns out not to be a call."""
        self.calling = bool(tools.opening)
        rejected = yield from self._call_list(tools, lead)
        self.calling = False
        return rejected

    def _call_list(self, tools: ToolFormat, lead: str) -> Reading[str]:
        called = False
        while True:
            lead += yield from self._skip(_BLANKS + "[,;")
            if not (yield from self._sees("{")):
                break
            if rejected := (yield from self._call(tools)):
                return lead + rejected
            lead, called = "", True
        if not called:
            return lead
        yield from self._skip(_BLANKS + "]}")
        if tools.closing and (yield from self._opens(tools.closing)):
            yield from self._skip(_BLANKS)
        return ""

    def _call(self, tools: ToolFormat) -> Reading[str]:
        """Reads one JSON object. Arguments go out as they come if the name came before them."""
        text, depth, quoted, escaped, named, streaming = "", 0, False, False, False, False
        while (yield from self._sees_any()):
            if tools.closing and not quoted and (yield from self._sees(tools.closing)):
                break  # a brace is missing
            text += (char := self._take(1))
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                quoted, depth = char == '"', depth + (char in "{[") - (char in "}]")
                if char == "{" and not named and (head := _CALL_HEAD.fullmatch(text)):
                    named = streaming = self._begin_call(tools, decode_json(head[1]))
            if streaming:
                self._emit("arguments", char)
                streaming = depth > 1
            if not depth:
                break
        return "" if named or self._whole_call(tools, decode_json(text)) else text

    def _whole_call(self, tools: ToolFormat, call: object) -> bool:
        parts = parse_call(call, tools)
        if not (parts and self._begin_call(tools, parts[0])):
            return False
        self._emit("arguments", msgspec.json.encode(parts[1]).decode())
        return True

    def _begin_call(self, tools: ToolFormat, name: object) -> bool:
        if not (isinstance(name, str) and name and (tools.opening or name in self._layout.names)):
            return False
        self.calls, self.calling = self.calls + 1, True
        self._emit("call", name)
        return True

    def _emit(self, kind: Kind, text: str) -> None:
        surplus = kind in ("call", "arguments") and self.calls > 1 and not self._layout.parallel
        if not text or surplus:
            return
        if kind != "call" and self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        self._deltas.append(Delta(kind, text))

    # Reading

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _sees_any(self) -> Reading[bool]:
        while not (self._text or self._final):
            yield
        return bool(self._text)

    def _sees(self, marker: str) -> Reading[bool]:
        while marker[:-1].startswith(self._text) and not self._final:
            yield
        return self._text.startswith(marker)

    def _skip(self, chars: str) -> Reading[str]:
        skipped = ""
        while (yield from self._sees_any()) and self._text[0] in chars:
            skipped += self._take(len(self._text) - len(self._text.lstrip(chars)))
        return skipped

    def _skip_blank_lines(self) -> Reading[None]:
        """Leaves the indentation of the first line that has text."""
        blanks = yield from self._skip(_BLANKS)
        self._text = blanks.rpartition("\n")[2] + self._text

    def _opens(self, marker: str) -> Reading[str]:
        """Takes blanks and the marker if they come next, and otherwise nothing."""
        blanks = yield from self._skip(_BLANKS)
        if (yield from self._sees(marker)):
            return blanks + self._take(len(marker))
        self._text = blanks + self._text
        return ""

    def _sees_object(self) -> Reading[bool]:
        """Whether a JSON object, or a list of them, comes next. It takes nothing."""
        skipped = yield from self._skip(_BLANKS + "[")
        found = self._text.startswith("{")
        self._text = skipped + self._text
        return found

    def _copy_until(
        self, emit: Callable[[str], None], markers: Sequence[str], blanks: str
    ) -> Reading[str]:
        """Returns the first marker with the `blanks` before it, or nothing if the reply ends."""
        whole = re.compile("|".join(map(re.escape, markers)))
        starts = tuple(marker[:size] for marker in markers for size in range(1, len(marker)))
        while not (match := whole.search(text := self._text)):
            if self._final:
                emit(self._take(len(text)))
                return ""
            if text.endswith(starts):
                text = text[: -max(len(start) for start in starts if text.endswith(start))]
            emit(self._take(len(text.rstrip(blanks))))
            yield
        before = len(text[: match.start()].rstrip(blanks))
        emit(self._take(before))
        return self._take(match.end() - before)
