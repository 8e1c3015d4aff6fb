"""Numbers and encodes the events of one response."""

from typing import Any

from kvbaton_router.api.dialects.openai.formatter import encode


class EventWriter:
    """Collects server-sent events until they are taken. If there is no stream, it drops them."""

    def __init__(self, *, is_streamed: bool, first_number: int = 0) -> None:
        self._is_streamed = is_streamed
        self._events: list[bytes] = []
        self._sequence_number = first_number

    def emit(self, event_type: str, /, **fields: Any) -> None:
        if self._is_streamed:
            data = encode({"type": event_type, "sequence_number": self._sequence_number, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (event_type.encode(), data))
            self._sequence_number += 1

    def take(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events
