"""How a stored response ends, and the events that need no formatter.

The last event of a background response repeats the whole response, and so is not stored.
"""

import msgspec

from kvbaton_router.api.dialects.responses.event_writer import EventWriter
from kvbaton_router.api.dialects.responses.formatter import error_fields, failed_fields
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.stored.items import output_item
from kvbaton_router.api_types.fields import Json
from kvbaton_router.store.types import CANCELLED, Outcome, StoredResponse


def outcome_of(whole: Json) -> Outcome:
    output = [output_item(item) for item in whole["output"]]
    return Outcome(status=whole["status"], body=msgspec.json.encode(whole), output=output)


def failure_of(first_body: bytes, error: ApiError) -> Outcome:
    """Its events hold the output so far, and the response itself has none."""
    return Outcome(status="failed", body=_amended(first_body, failed_fields(error)))


def body_of(stored: StoredResponse) -> bytes:
    if stored.status == CANCELLED:
        return _amended(stored.body, {"status": CANCELLED})
    return stored.body


def opening_events(first_body: bytes) -> list[bytes]:
    """They are the same as a formatter's."""
    fields = {"response": msgspec.Raw(first_body)}
    return [_event("response.created", 0, fields), _event("response.in_progress", 1, fields)]


def last_event(stored: StoredResponse, sequence_number: int) -> bytes:
    """The specification has no event for a cancellation, and a stream must not simply stop."""
    name = "incomplete" if stored.status == CANCELLED else stored.status
    return _event(f"response.{name}", sequence_number, {"response": msgspec.Raw(body_of(stored))})


def error_event(error: ApiError, sequence_number: int) -> bytes:
    return _event("error", sequence_number, error_fields(error))


def _event(event_type: str, sequence_number: int, fields: Json) -> bytes:
    writer = EventWriter(is_streamed=True, first_number=sequence_number)
    writer.emit(event_type, **fields)
    return writer.take()


def _amended(body: bytes, fields: Json) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(body, type=dict[str, msgspec.Raw]) | fields)
