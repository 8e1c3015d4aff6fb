"""/v1/responses: a list of output items, and the events that build it."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.formats.base import Format, encode
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.schema.common import Json
from kvbaton_router.schema.responses import ResponsesRequest
from kvbaton_router.served import ServedModel
from kvbaton_router.text.output import Piece
from kvbaton_router.text.sections import Delta

# By the kind of section: the prefix of its item's id, and the name in its events.
_NAMES = {
    "content": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "arguments": ("fc", "function_call_arguments"),
}


@dataclass
class _Item:
    kind: str
    id: str
    call: Json
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _NAMES[self.kind][1], "text": "".join(self.texts)}
        if self.kind == "content":
            return part | {"annotations": [], "logprobs": self.logprobs}
        return part

    def json(self) -> Json:
        head = {"id": self.id, "status": self.status}
        if self.call:
            return head | {"type": "function_call", **self.call, "arguments": "".join(self.texts)}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}


class ResponsesFormat(Format):
    def __init__(self, prepared: Prepared, model: ServedModel, source: Generation) -> None:
        super().__init__(prepared, model, source)
        assert isinstance(prepared.given, ResponsesRequest)
        self._items: list[_Item] = []
        self._logprobs: list[msgspec.Raw] = []  # of tokens whose text has not come out yet
        self._events: list[bytes] = []
        self._sent = 0
        self._response: Json = _settings(prepared.given, prepared) | {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    def opening(self) -> bytes:
        self._tell("response.created", response=self._response)
        self._tell("response.in_progress", response=self._response)
        return self._take()

    def add(self, index: int, piece: Piece) -> bytes:
        if self._request.alternatives is not None:
            self._logprobs.append(self._token_logprobs(piece))
        for delta in piece.deltas:
            self._add_delta(delta)
        if piece.finish_reason:
            if not self._items:
                self._open("content", {})
            self._items[-1].logprobs += self._logprobs
            cut = piece.finish_reason == "length"
            self._close("incomplete" if cut else "completed")
            self._response["status"] = self._items[-1].status
            self._response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        return self._take()

    def closing(self) -> bytes:
        self._tell(f"response.{self._response['status']}", response=self.whole())
        return self._take()

    def failure(self, error: ApiError) -> bytes:
        # The specification wants these fields at the top, and the SDKs raise only for `error`.
        self._tell("error", code=error.code, message=str(error), param=error.param, **error.body())
        cause = {"code": "server_error", "message": str(error)}
        self._tell("response.failed", response=self.whole() | {"status": "failed", "error": cause})
        return self._take()

    def whole(self) -> Json:
        counts = self._source.usage()
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": counts["completion_tokens_details"],
            "total_tokens": counts["total_tokens"],
        }
        return self._response | {
            "output": [item.json() for item in self._items],
            "system_fingerprint": self._source.system_fingerprint(),
            "usage": usage,
        }

    def _add_delta(self, delta: Delta) -> None:
        kind, text = delta
        if kind == "call":
            self._open("arguments", {"call_id": self._call_id(0, len(self._items)), "name": text})
            return
        if kind == "reasoning" and self._hides_reasoning:
            self._logprobs = []  # or they would join the message
            return
        if not self._items or self._items[-1].kind != kind:
            self._open(kind, {})
        item, logprobs, self._logprobs = self._items[-1], self._logprobs, []
        item.texts.append(text)
        item.logprobs += logprobs
        self._tell_of_text("delta", logprobs, delta=text)

    def _open(self, kind: str, call: Json) -> None:
        if self._items:
            self._close("completed")
        self._items.append(item := _Item(kind, f"{_NAMES[kind][0]}_{secrets.token_hex(16)}", call))
        self._tell(
            "response.output_item.added", output_index=len(self._items) - 1, item=item.json()
        )
        if not call:
            self._tell("response.content_part.added", **self._place(), part=item.part())

    def _close(self, status: str) -> None:
        item = self._items[-1]
        item.status, text = status, "".join(item.texts)
        if item.call:
            self._tell_of_text("done", [], name=item.call["name"], arguments=text)
        else:
            self._tell_of_text("done", item.logprobs, text=text)
            self._tell("response.content_part.done", **self._place(), part=item.part())
        self._tell("response.output_item.done", output_index=len(self._items) - 1, item=item.json())

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": len(self._items) - 1}
        return place if item.call else place | {"content_index": 0}

    def _tell_of_text(self, step: str, logprobs: list[msgspec.Raw], **fields: Any) -> None:
        kind = self._items[-1].kind
        fields |= {"logprobs": logprobs} if kind == "content" else {}
        self._tell(f"response.{_NAMES[kind][1]}.{step}", **self._place(), **fields)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self.streams:
            data = encode({"type": kind, "sequence_number": self._sent, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._sent += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _settings(request: ResponsesRequest, prepared: Prepared) -> Json:
    sampling, choice, text_format = (
        prepared.records[0].sampling,
        request.tool_choice,
        request.text.format,
    )
    named = choice.type in ("function", "allowed_tools")
    schema = (
        {"name": text_format.name, "schema": text_format.schema_}
        if text_format.type == "json_schema"
        else {}
    )
    return request.model_dump(
        include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tools"}
    ) | {
        "tool_choice": choice.model_dump(exclude_unset=True) if named else choice.type,
        "text": {"format": {"type": text_format.type} | schema},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "store": False,
    }
