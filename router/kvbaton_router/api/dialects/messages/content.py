"""The content blocks of a reply, while the model writes them."""

import io
from abc import ABC, abstractmethod

import msgspec
import pydantic_core

from kvbaton_router.api.dialects.messages.signatures import sign
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text.tool_formats.interface import decode_json


class ReplyBlock(ABC):
    """One block, which gives both the deltas of a stream and its own form in a whole reply.

    A client that adds the deltas to `start` gets `whole`. A block that holds its text back gives
    empty deltas meanwhile, since some clients give up on a stream that has pings but no events.
    """

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")

    @abstractmethod
    def start(self) -> Json:
        """Returns the block while it is empty."""

    def add(self, text: str) -> Json:
        """Returns the delta for more of the block's text."""
        self._text.write(text)
        return self._delta(text)

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    def end(self, *, is_cut_off: bool) -> Json | None:
        """Returns the last delta, if there is one. A token limit may have cut the block off."""
        return None

    @abstractmethod
    def whole(self) -> Json:
        """The block must have ended."""


class Text(ReplyBlock):
    def start(self) -> Json:
        return {"type": "text", "text": ""}

    def _delta(self, text: str) -> Json:
        return {"type": "text_delta", "text": text}

    def whole(self) -> Json:
        return {"type": "text", "text": self._text.getvalue()}


class Thinking(ReplyBlock):
    def __init__(self, *, is_omitted: bool) -> None:
        super().__init__()
        self._is_omitted = is_omitted
        self._signature = ""

    def start(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def _delta(self, text: str) -> Json:
        return {"type": "thinking_delta", "thinking": "" if self._is_omitted else text}

    def end(self, *, is_cut_off: bool) -> Json:
        self._signature = sign(self._text.getvalue(), is_omitted=self._is_omitted)
        return {"type": "signature_delta", "signature": self._signature}

    def whole(self) -> Json:
        thinking = "" if self._is_omitted else self._text.getvalue()
        return {"type": "thinking", "thinking": thinking, "signature": self._signature}


class ToolCall(ReplyBlock):
    """Its input must be an object, and Anthropic's Python SDK raises on deltas that are not JSON.

    So unless the call `is_eager`, its input is held back until it has ended. Input that is not a
    JSON object then becomes {"unparsed": TEXT}, with which no tool can run on half its arguments.
    """

    def __init__(self, call_id: str, name: str, *, is_eager: bool) -> None:
        super().__init__()
        self._id = call_id
        self._name = name
        self._is_eager = is_eager
        self._input: Json | msgspec.Raw = {}

    def start(self) -> Json:
        return {"type": "tool_use", "id": self._id, "name": self._name, "input": {}}

    def _delta(self, text: str) -> Json:
        return _input_delta(text if self._is_eager else "")

    def end(self, *, is_cut_off: bool) -> Json | None:
        text = self._text.getvalue()
        if not text.strip():
            return None
        if isinstance(decode_json(text), dict):
            self._input = msgspec.Raw(text.encode())
        elif is_cut_off and (finished := _finished_arguments(text)) is not None:
            self._input = finished
        else:
            self._input = {"unparsed": text}
            text = msgspec.json.encode(self._input).decode()
        return None if self._is_eager else _input_delta(text)

    def whole(self) -> Json:
        return self.start() | {"input": self._input}


def _input_delta(text: str) -> Json:
    return {"type": "input_json_delta", "partial_json": text}


def _finished_arguments(text: str) -> Json | None:
    """Reads the start of an object as Anthropic's Python SDK does. Returns None if it is none."""
    try:
        value = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
