"""Cuts a stream of bytes into whole server-sent events."""

import codecs
import json
from dataclasses import dataclass
from typing import Any

import httpx2

MAX_EVENT_BYTES = 256 << 20


def json_object(text: bytes) -> dict[str, Any]:
    """The JSON object in the text, or an empty one if the text holds anything else."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Event:
    lines: list[bytes]  # without their endings

    def field(self, name: bytes) -> bytes:
        """The field's value, which is empty if the event lacks the field."""
        prefix = name + b":"
        values = [
            line.removeprefix(prefix).removeprefix(b" ")
            for line in self.lines
            if line.startswith(prefix)
        ]
        return b"\n".join(values)

    def encode(self) -> bytes:
        return b"\n".join(self.lines) + b"\n\n"


class EventReader:
    """Reads the body of one connection. Lines may end with LF, CRLF or CR.

    It holds an event back until its blank line has come, so a break never passes on half of one.
    It drops comments, and blocks without data, which the openai SDK fails on after an id.
    """

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._partial_line = bytearray()
        self._num_held_bytes = 0
        self._ended_with_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes. Raises DecodingError past MAX_EVENT_BYTES."""
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        events = []
        for piece in chunk.splitlines(keepends=True):
            self._partial_line += piece.rstrip(b"\r\n")
            self._num_held_bytes += len(piece)
            if self._num_held_bytes > MAX_EVENT_BYTES:
                raise httpx2.DecodingError(f"an event has more than {MAX_EVENT_BYTES} bytes")
            if piece.endswith((b"\r", b"\n")) and (event := self._end_line()):
                events.append(event)
        return events

    def _end_line(self) -> Event | None:
        line = bytes(self._partial_line).removeprefix(codecs.BOM_UTF8)
        self._partial_line.clear()
        if line:
            if not line.startswith(b":"):
                self._lines.append(line)
            return None
        event = Event(self._lines)
        self._lines = []
        self._num_held_bytes = 0
        return event if event.field(b"data") else None
