"""Splits a reply into reasoning, content and tool calls, however its text arrives in pieces."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import msgspec

from kvbaton_router.text.tool_formats import ToolFormat, decode_json, parse_call, separate_calls

THINK = "<think>"
END_THINK = "</think>"
_BLANKS = " \t\r\n"
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)

Kind = Literal["reasoning", "content", "call", "arguments"]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # it yields when it needs more text


class Delta(NamedTuple):
    kind: Kind
    text: str  # for the kind "call", the name of the tool


@dataclass(frozen=True)
class ReplyLayout:
    """Which sections a reply may have, and how they are marked."""

    thinking: Literal["never", "maybe", "begun"] = "never"  # "begun" if the prompt has opened it
    tool_format: ToolFormat | None = None  # None if the reply has no calls
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True  # if false, calls after the first are dropped
    calls_after_text: bool = True
    blanks_before_thinking: bool = True  # reasoning may open after blanks
    drops_first_space: bool = False  # the reply starts a text, for a decoder that drops it there


class Sections:
    """Reads one reply as its reasoning, if it has any, and then its answer of content and calls.

    Text goes out as soon as its section is certain. A call inside the reasoning stays reasoning if
    `</think>` follows it, and is otherwise the reply's call.

    The parser is one generator, `_reply`, so that it reads from top to bottom as if it had all of
    the text. It yields when it needs more, and `feed` resumes it.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self.in_call = False
        self.in_answer = layout.thinking == "never"  # no more reasoning can come
        self.num_reasoning_pieces = 0
        self._layout = layout
        self._num_calls = 0
        self._in_reasoning = False
        self._only_content = False  # the parser has ended, and all further text is content
        self._unread = ""
        self._final = False
        self._deltas: list[Delta] = []
        self._reading = self._reply()

    def feed(self, text: str, *, final: bool) -> list[Delta]:
        """Returns what has become certain. With `final`, no text follows and none is held back."""
        if self._only_content:
            return [Delta("content", text)] if text else []
        if self.in_answer:
            return self._resume(text, final)
        deltas, answer = self.feed_reasoning(text, final=final)
        if self.in_answer:
            deltas += self.feed(answer, final=final)
        return deltas

    def feed_reasoning(self, text: str, *, final: bool) -> tuple[list[Delta], str]:
        """Like `feed`, before `in_answer`. It also returns the start of the answer, unparsed."""
        was_in_reasoning = self._in_reasoning
        deltas = self._resume(text, final)
        if was_in_reasoning or self._in_reasoning:
            self.num_reasoning_pieces += 1
        answer = self._take(len(self._unread)) if self.in_answer else ""
        return deltas, answer

    def _resume(self, text: str, final: bool) -> list[Delta]:
        self._unread += text
        self._final = final
        next(self._reading)
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _reply(self) -> Reading[None]:
        if not self.in_answer:
            if (yield from self._opens_reasoning()):
                self._in_reasoning = True
                yield from self._skip("\n")
                if (yield from self._reasoning()):
                    self._in_reasoning = False
                yield from self._skip_blank_lines()
            self.in_answer = True
            yield
        if tool_format := self._layout.tool_format:
            yield from self._text_and_calls(tool_format)
        self._emit("content", self._take(len(self._unread)))
        self._only_content = True
        yield

    def _opens_reasoning(self) -> Reading[bool]:
        if self._layout.thinking == "begun":
            return True
        if not (self._layout.blanks_before_thinking or (yield from self._sees(THINK))):
            return False
        return bool((yield from self._opens(THINK)))

    def _reasoning(self) -> Reading[bool]:
        """Reads the reasoning, and returns whether `</think>` closed it."""
        emit = partial(self._emit, "reasoning")
        tool_format = self._layout.tool_format
        if tool_format is None:
            return bool((yield from self._copy_until(emit, [END_THINK], "\n")))
        while lead := (yield from self._copy_until(emit, [END_THINK, tool_format.sign], "\n")):
            if lead.endswith(END_THINK):
                return True
            if not tool_format.opening or (yield from self._sees_object()):
                return (yield from self._reasoning_from_call(tool_format, lead))
            emit(lead)  # it only mentions the marker
        return False

    def _reasoning_from_call(self, tool_format: ToolFormat, lead: str) -> Reading[bool]:
        """Holds the rest of the reasoning back: only its end tells whether the call counts."""
        held = [lead]
        if (yield from self._copy_until(held.append, [END_THINK], "\n")):
            self._emit("reasoning", "".join(held))
            return True
        reasoning, self._unread = separate_calls(
            "".join(held), tool_format, self._layout.tool_names
        )
        self._emit("reasoning", reasoning)
        yield from self._text_and_calls(tool_format)
        return False

    def _text_and_calls(self, tool_format: ToolFormat) -> Reading[None]:
        emit = partial(self._emit, "content")
        if not tool_format.opening:
            emit((yield from self._calls(tool_format, "")))
        elif self._layout.calls_after_text:
            while lead := (yield from self._copy_until(emit, [tool_format.opening], _BLANKS)):
                emit((yield from self._calls(tool_format, lead)))
        else:
            while lead := (yield from self._opens(tool_format.opening)):
                emit((yield from self._calls(tool_format, lead)))

    def _calls(self, tool_format: ToolFormat, lead: str) -> Reading[str]:
        """Returns `lead` and the text that it has read, if they turn out not to be a call."""
        self.in_call = bool(tool_format.opening)
        rejected = yield from self._call_list(tool_format, lead)
        self.in_call = False
        return rejected

    def _call_list(self, tool_format: ToolFormat, lead: str) -> Reading[str]:
        called = False
        while True:
            lead += yield from self._skip(_BLANKS + "[,;")
            if not (yield from self._sees("{")):
                break
            if rejected := (yield from self._call(tool_format)):
                return lead + rejected
            lead = ""
            called = True
        if not called:
            return lead
        yield from self._skip(_BLANKS + "]}")
        if tool_format.closing and (yield from self._opens(tool_format.closing)):
            yield from self._skip(_BLANKS)
        return ""

    def _call(self, tool_format: ToolFormat) -> Reading[str]:
        """Reads one JSON object, and returns its text if that is not a call.

        The arguments go out as they come if the name came before them.
        """
        closing = tool_format.closing
        text = ""
        depth = 0
        in_string = escaped = False
        has_begun = in_arguments = False
        while (yield from self._sees_any()):
            if closing and not in_string and (yield from self._sees(closing)):
                break  # a brace is missing
            char = self._take(1)
            text += char
            if escaped:
                escaped = False
            elif char == '"':
                in_string = not in_string
            elif in_string:
                escaped = char == "\\"
            elif char in "}]":
                depth -= 1
            elif char in "{[":
                depth += 1
                if char == "{" and not has_begun and (head := _CALL_HEAD.fullmatch(text)):
                    has_begun = self._begin_call(tool_format, decode_json(head[1]))
                    in_arguments = has_begun
            if in_arguments:
                self._emit("arguments", char)
                in_arguments = depth > 1
            if depth == 0:
                break
        if has_begun or self._whole_call(tool_format, decode_json(text)):
            return ""
        return text

    def _whole_call(self, tool_format: ToolFormat, value: object) -> bool:
        """Emits a call that had to be read to its end first. Returns whether it is one."""
        call = parse_call(value, tool_format)
        if not (call and self._begin_call(tool_format, call.name)):
            return False
        self._emit("arguments", msgspec.json.encode(call.arguments).decode())
        return True

    def _begin_call(self, tool_format: ToolFormat, name: object) -> bool:
        """Returns whether this is a call. Without a marker, only a tool's name makes it one."""
        if not (isinstance(name, str) and name):
            return False
        if not tool_format.opening and name not in self._layout.tool_names:
            return False
        self._num_calls += 1
        self.in_call = True
        self._emit("call", name)
        return True

    def _emit(self, kind: Kind, text: str) -> None:
        is_later_call = kind in ("call", "arguments") and self._num_calls > 1
        if not text or (is_later_call and not self._layout.parallel_calls):
            return
        if kind != "call" and self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        self._deltas.append(Delta(kind, text))

    # These read the text. Each generator among them waits until it has enough to decide.

    def _take(self, count: int) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[count:]
        return taken

    def _sees_any(self) -> Reading[bool]:
        while not (self._unread or self._final):
            yield
        return bool(self._unread)

    def _sees(self, marker: str) -> Reading[bool]:
        while marker[:-1].startswith(self._unread) and not self._final:
            yield
        return self._unread.startswith(marker)

    def _skip(self, chars: str) -> Reading[str]:
        skipped = ""
        while (yield from self._sees_any()) and self._unread[0] in chars:
            skipped += self._take(len(self._unread) - len(self._unread.lstrip(chars)))
        return skipped

    def _skip_blank_lines(self) -> Reading[None]:
        """Leaves the indentation of the first line that has text."""
        blanks = yield from self._skip(_BLANKS)
        self._unread = blanks.rpartition("\n")[2] + self._unread

    def _opens(self, marker: str) -> Reading[str]:
        """Takes blanks and the marker if they come next, and otherwise nothing."""
        blanks = yield from self._skip(_BLANKS)
        if (yield from self._sees(marker)):
            return blanks + self._take(len(marker))
        self._unread = blanks + self._unread
        return ""

    def _sees_object(self) -> Reading[bool]:
        """Whether a JSON object, or a list of them, comes next. It takes nothing."""
        skipped = yield from self._skip(_BLANKS + "[")
        found = self._unread.startswith("{")
        self._unread = skipped + self._unread
        return found

    def _copy_until(
        self, emit: Callable[[str], None], markers: Sequence[str], blanks: str
    ) -> Reading[str]:
        """Emits the text before the first marker, and holds back what may be the start of one.

        It takes and returns that marker with the `blanks` before it, or "" if the reply ends.
        """
        whole = re.compile("|".join(map(re.escape, markers)))
        starts = tuple(marker[:size] for marker in markers for size in range(1, len(marker)))
        while not (match := whole.search(self._unread)):
            text = self._unread
            if self._final:
                emit(self._take(len(text)))
                return ""
            if text.endswith(starts):
                text = text[: -max(len(start) for start in starts if text.endswith(start))]
            emit(self._take(len(text.rstrip(blanks))))
            yield
        before = len(self._unread[: match.start()].rstrip(blanks))
        emit(self._take(before))
        return self._take(match.end() - before)
