"""The items of a response's output, each with the events that build it."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from kvbaton_router.api.dialects.resent import pack_reasoning
from kvbaton_router.api.dialects.responses.built_ins import BUILT_INS
from kvbaton_router.api.dialects.responses.custom import InputReader
from kvbaton_router.api.dialects.responses.event_writer import EventWriter
from kvbaton_router.api.dialects.responses.toolbox import Callee
from kvbaton_router.api_types.fields import Json


class OutputOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a request says about the form of its output items."""

    callees: dict[str, Callee] = {}  # as `Toolbox.callees` returns them
    has_summary: bool = False
    has_encrypted_content: bool = False


class Slot(msgspec.Struct, frozen=True):
    """An item's place in its response."""

    output_index: int
    digest: str  # its id, without the prefix
    events: EventWriter


class OutputItem(ABC):
    """One section of the reply. It is opened, takes the section's text in pieces, and is closed."""

    def __init__(self, slot: Slot, id_prefix: str) -> None:
        self.logprobs: list[msgspec.Raw] = []  # only a message shows them
        self._slot = slot
        self._id = f"{id_prefix}_{slot.digest}"
        self._status = "in_progress"
        self._texts: list[str] = []

    @abstractmethod
    def json(self) -> Json: ...

    def open(self) -> None:
        self._emit_item("added", self.json())

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> None:
        self._texts.append(text)

    def close(self, status: str) -> None:
        self._status = status
        self._end_text()
        self._emit_item("done", self.json())

    @abstractmethod
    def _end_text(self) -> None:
        """Emits the events that come before the item's own last one."""

    @property
    def _text(self) -> str:
        return "".join(self._texts)

    @property
    def _is_open(self) -> bool:
        return self._status == "in_progress"

    def _head(self, item_type: str) -> Json:
        return {"id": self._id, "status": self._status, "type": item_type}

    def _emit_item(self, stage: str, item: Json) -> None:
        index = self._slot.output_index
        self._slot.events.emit(f"response.output_item.{stage}", output_index=index, item=item)

    def _emit(self, name: str, /, **fields: Any) -> None:
        index = self._slot.output_index
        self._slot.events.emit(f"response.{name}", item_id=self._id, output_index=index, **fields)


class MessageOutput(OutputItem):
    def __init__(self, slot: Slot) -> None:
        super().__init__(slot, "msg")

    def json(self) -> Json:
        content = [] if self._is_open else [self._part()]
        return self._head("message") | {"role": "assistant", "content": content}

    def open(self) -> None:
        super().open()
        self._emit("content_part.added", content_index=0, part=self._part())

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> None:
        super().add(text, logprobs)
        self.logprobs += logprobs
        self._emit("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _end_text(self) -> None:
        self._emit("output_text.done", content_index=0, text=self._text, logprobs=self.logprobs)
        self._emit("content_part.done", content_index=0, part=self._part())

    def _part(self) -> Json:
        part = {"type": "output_text", "text": self._text}
        return part | {"annotations": [], "logprobs": self.logprobs}


class ReasoningOutput(OutputItem):
    """Its summary is the reasoning itself. Codex and the AI SDK show nothing else of it."""

    def __init__(self, slot: Slot, options: OutputOptions) -> None:
        super().__init__(slot, "rs")
        self._options = options

    def json(self) -> Json:
        item: Json = self._head("reasoning") | {"summary": [], "content": []}
        if self._is_open:
            return item
        item["content"] = [self._part("reasoning_text")]
        if self._options.has_summary:
            item["summary"] = [self._part("summary_text")]
        if self._options.has_encrypted_content:
            item["encrypted_content"] = pack_reasoning(self._text)
        return item

    def open(self) -> None:
        super().open()
        self._emit("content_part.added", content_index=0, part=self._part("reasoning_text"))
        self._emit_summary("part.added", part=self._part("summary_text"))

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> None:
        super().add(text, logprobs)
        self._emit("reasoning_text.delta", content_index=0, delta=text)
        self._emit_summary("text.delta", delta=text)

    def _end_text(self) -> None:
        self._emit("reasoning_text.done", content_index=0, text=self._text)
        self._emit("content_part.done", content_index=0, part=self._part("reasoning_text"))
        self._emit_summary("text.done", text=self._text)
        self._emit_summary("part.done", part=self._part("summary_text"))

    def _part(self, part_type: str) -> Json:
        return {"type": part_type, "text": self._text}

    def _emit_summary(self, name: str, **fields: Any) -> None:
        if self._options.has_summary:
            self._emit(f"reasoning_summary_{name}", summary_index=0, **fields)


class _Call(OutputItem):
    def __init__(self, slot: Slot, id_prefix: str, call_id: str, callee: Callee) -> None:
        super().__init__(slot, id_prefix)
        self._call_id = call_id
        self._callee = callee

    def _named_head(self, item_type: str) -> Json:
        head = self._head(item_type) | {"call_id": self._call_id, "name": self._callee.name}
        return head | ({"namespace": self._callee.namespace} if self._callee.namespace else {})


class _FunctionCall(_Call):
    def json(self) -> Json:
        return self._named_head("function_call") | {"arguments": self._text}

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> None:
        super().add(text, logprobs)
        self._emit("function_call_arguments.delta", delta=text)

    def _end_text(self) -> None:
        self._emit("function_call_arguments.done", name=self._callee.name, arguments=self._text)


class _CustomCall(_Call):
    def __init__(self, slot: Slot, call_id: str, callee: Callee) -> None:
        super().__init__(slot, "ctc", call_id, callee)
        self._reader = InputReader()

    def json(self) -> Json:
        return self._named_head("custom_tool_call") | {"input": self._text}

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> None:
        self._add_input(self._reader.add(text))

    def _end_text(self) -> None:
        self._add_input(self._reader.finish())
        self._emit("custom_tool_call_input.done", input=self._text)

    def _add_input(self, text: str) -> None:
        if text:
            self._texts.append(text)
            self._emit("custom_tool_call_input.delta", delta=text)


class _BuiltInCall(_Call):
    """Its first event must hold its whole action, and so waits for the end of the arguments.

    Arguments that make no action, as when the reply is cut short, go out as a function's call.
    """

    def __init__(self, slot: Slot, call_id: str, callee: Callee) -> None:
        self._built_in = BUILT_INS[callee.type]
        super().__init__(slot, self._built_in.id_prefix, call_id, callee)

    def json(self) -> Json:
        try:
            fields = self._built_in.item_fields(self._text)
        except (ValueError, RecursionError):
            return self._named_head("function_call") | {"arguments": self._text}
        head = self._head(f"{self._callee.type}_call") | {"call_id": self._call_id}
        return head | {"status": "completed"} | fields

    def open(self) -> None:
        pass

    def _end_text(self) -> None:
        self._emit_item("added", self.json() | {"status": "in_progress"})


def new_call(slot: Slot, call_id: str, callee: Callee) -> OutputItem:
    if callee.is_built_in:
        return _BuiltInCall(slot, call_id, callee)
    if callee.type == "custom":
        return _CustomCall(slot, call_id, callee)
    return _FunctionCall(slot, "fc", call_id, callee)
