"""A response, which is a list of output items, and the events that build it."""

import hashlib

import msgspec

from kvbaton_router.api.dialects.interface import Progress
from kvbaton_router.api.dialects.openai.formatter import OpenAiFormatter
from kvbaton_router.api.dialects.responses.event_writer import EventWriter
from kvbaton_router.api.dialects.responses.output_items import (
    MessageOutput,
    OutputItem,
    OutputOptions,
    ReasoningOutput,
    Slot,
    new_call,
)
from kvbaton_router.api.dialects.responses.toolbox import Callee
from kvbaton_router.api.errors import ApiError, openai_error_body
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.output import Piece
from kvbaton_router.text.reader import Delta

# The one key of a spec's `repeated_fields` that is not a field of the response.
OUTPUT_OPTIONS = "_output"


def response_id_of(spec: GenerationSpec) -> str:
    return f"resp_{spec.id}"


def error_fields(error: ApiError) -> Json:
    """The specification wants an error event's fields at the top, and the SDKs within `error`."""
    fields = {"code": error.code, "message": str(error), "param": error.param}
    return fields | openai_error_body(error)


def failed_fields(error: ApiError) -> Json:
    return {"status": "failed", "error": {"code": "server_error", "message": str(error)}}


class ResponsesFormatter(OpenAiFormatter):
    """A response has one choice. Each section of it becomes an item, and only the last is open."""

    def __init__(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> None:
        super().__init__(spec, model, progress)
        self._items: list[OutputItem] = []
        self._num_calls = 0
        self._held_logprobs: list[msgspec.Raw] = []  # of tokens whose text has not come out yet
        self._events = EventWriter(is_streamed=spec.reply.stream)
        repeated: Json = msgspec.json.decode(spec.repeated_fields, type=dict[str, msgspec.Raw])
        self._output = msgspec.json.decode(repeated.pop(OUTPUT_OPTIONS), type=OutputOptions)
        self.reply_id = response_id_of(spec)
        self._response: Json = repeated | {
            "id": self.reply_id,
            "object": "response",
            "created_at": int(spec.created_at),
            **self._model_fields(),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    def opening(self) -> bytes:
        self._events.emit("response.created", response=self._response)
        self._events.emit("response.in_progress", response=self._response)
        return self._events.take()

    def add(self, index: int, piece: Piece) -> bytes:
        if self._has_logprobs:
            self._held_logprobs.append(self._token_logprobs(piece))
        for delta in piece.deltas:
            self._add_delta(delta)
        if piece.finish_reason:
            self._finish(is_complete=piece.finish_reason != "length")
        return self._events.take()

    def closing(self) -> bytes:
        self._events.emit(f"response.{self._response['status']}", response=self.whole())
        return self._events.take()

    def failure(self, error: ApiError) -> bytes:
        self._events.emit("error", **error_fields(error))
        self._events.emit("response.failed", response=self.whole() | failed_fields(error))
        return self._events.take()

    def amend(self, fields: Json) -> None:
        """Changes fields of the response, for `whole` and for the events that are yet to come."""
        self._response |= fields

    def whole(self) -> Json:
        usage = self._progress.usage()
        return self._response | {
            "output": [item.json() for item in self._items],
            "system_fingerprint": self._progress.system_fingerprint(),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _add_delta(self, delta: Delta) -> None:
        kind, text = delta
        if kind == "call":
            self._open_call(text)
            return
        logprobs = self._held_logprobs
        self._held_logprobs = []
        if kind == "reasoning" and not self._options.include_reasoning:
            return
        last = self._items[-1] if self._items else None
        if kind == "reasoning" and not isinstance(last, ReasoningOutput):
            self._open_item(ReasoningOutput(self._next_slot(), self._output))
        elif kind == "content" and not isinstance(last, MessageOutput):
            self._open_item(MessageOutput(self._next_slot()))
        self._items[-1].add(text, logprobs)

    def _finish(self, *, is_complete: bool) -> None:
        if not self._items:
            self._open_item(MessageOutput(self._next_slot()))
        self._items[-1].logprobs += self._held_logprobs
        status = "completed" if is_complete else "incomplete"
        self._items[-1].close(status)
        self._response["status"] = status
        if not is_complete:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def _open_call(self, function_name: str) -> None:
        call_id = self._call_id(0, len(self._items), function_name, self._num_calls)
        self._num_calls += 1
        callee = self._output.callees.get(function_name, Callee("function", function_name))
        self._open_item(new_call(self._next_slot(), call_id, callee))

    def _next_slot(self) -> Slot:
        output_index = len(self._items)
        digest = hashlib.sha256(f"{self._spec.id}-{output_index}".encode()).hexdigest()
        return Slot(output_index, digest[:32], self._events)

    def _open_item(self, item: OutputItem) -> None:
        if self._items:
            self._items[-1].close("completed")
        self._items.append(item)
        item.open()
