"""Decides what of a stream to pass on, and when to ask for its rest. It does no I/O."""

import json
import logging
import math
import random
from dataclasses import dataclass
from typing import Any

import httpx2

from kvbaton_client.events import Event, EventReader, json_object
from kvbaton_client.positions import CURSOR_HEADER, Position

log = logging.getLogger("kvbaton_client")

_RETRIED_STATUSES = (408, 429, 502, 503, 504)
_LAST_EVENT_NAMES = (
    b"message_stop",
    b"response.completed",
    b"response.incomplete",
    b"response.failed",
    b"response.cancelled",
)
_FIRST_PAUSE_S = 0.25
_MAX_PAUSE_S = 8.0
_MAX_RETRY_AFTER_S = 60
_MAX_REFUSAL_BYTES = 1 << 16


@dataclass(frozen=True)
class Limits:
    max_attempts: int  # in a row that bring no new event
    max_silence_s: float

    def __post_init__(self) -> None:
        if self.max_attempts < 1 or not self.max_silence_s > 0:
            raise ValueError("max_attempts must be at least 1, and max_silence_s more than 0")


@dataclass(frozen=True)
class Attempt:
    pause_s: float  # before it is sent
    request: httpx2.Request


def _is_event_stream(response: httpx2.Response) -> bool:
    content_type: str = response.headers.get("Content-Type", "")
    return response.status_code == 200 and content_type.lower().startswith("text/event-stream")


def needs_resumption(first: httpx2.Response, position: Position) -> bool:
    """If not, the response is a refusal or another server's stream, and is left as it is."""
    if not _is_event_stream(first):
        return False
    # A caller that has sent a cursor of its own must not get a new reply in place of the rest.
    return position.is_followed_by(first) or CURSOR_HEADER in first.request.headers


class Resumption:
    """One stream, across all of its connections.

    For each connection, call `begin`, then `feed` until the body ends or `wants_more` is false, or
    `broke` if sending or reading fails. Then call `next_attempt`. When that gives None, pass on
    `last_words` and end. All that `feed` and `last_words` give is the unbroken stream, or else a
    part of it and then an error event.
    """

    def __init__(self, request: httpx2.Request, position: Position, limits: Limits) -> None:
        self.wants_more = True
        self._position = position
        self._limits = limits
        self._timeouts: dict[str, float | None] = dict(request.extensions.get("timeout", {}))
        callers_s = self._timeouts.get("read") or math.inf
        self._timeouts["read"] = min(callers_s, limits.max_silence_s)
        self._extensions = dict(request.extensions)
        self._num_attempts = 0
        self._is_complete = False
        # Of the latest connection
        self._reader = EventReader()
        self._refusal: httpx2.Response | None = None
        self._refusal_body = b""
        self._cause = ""

    def begin(self, response: httpx2.Response) -> None:
        self.wants_more = True
        self._reader = EventReader()
        self._refusal = None if _is_event_stream(response) else response
        self._refusal_body = b""
        self._cause = "the stream ended before its last event"
        if self._refusal is None and not self._position.is_followed_by(response):
            self._abandon_connection(f"the server ignored {CURSOR_HEADER}")
        # httpx2 looks the timeout up again when it starts to read the body.
        response.request.extensions["timeout"]["read"] = self._timeouts["read"]

    def feed(self, chunk: bytes) -> bytes:
        """Takes a piece of the decompressed body, and gives the whole events to pass on."""
        if self._refusal is not None:
            self._refusal_body += chunk
            self.wants_more = len(self._refusal_body) < _MAX_REFUSAL_BYTES
            return b""
        passed = []
        for event in self._reader.feed(chunk):
            if self.wants_more and self._should_pass(event):
                passed.append(event.encode())
        return b"".join(passed)

    def broke(self, error: Exception) -> None:
        self._cause = f"{type(error).__name__}: {error}".removesuffix(": ")

    def next_attempt(self) -> Attempt | None:
        """None if the stream is complete, or cannot be resumed."""
        if self._is_complete:
            return None
        if self._refusal is not None and self._refusal.status_code not in _RETRIED_STATUSES:
            return None
        request = self._position.request_for_rest()
        if request is None or self._num_attempts >= self._limits.max_attempts:
            return None
        request.extensions = self._extensions | {"timeout": dict(self._timeouts)}
        attempt = Attempt(self._pause_s(), request)
        log.info("resuming a stream in %.2f s: %s", attempt.pause_s, self._error()["message"])
        self._num_attempts += 1
        self._refusal = None
        return attempt

    def last_words(self) -> bytes:
        """Nothing, or an error event in a form that both SDKs raise for, in every dialect."""
        if self._is_complete:
            return b""
        error = self._error()
        error["message"] = f"the stream broke and could not be resumed: {error['message']}"
        data = error | {"type": "error", "error": error}
        return Event([b"event: error", b"data: " + json.dumps(data).encode()]).encode()

    def _should_pass(self, event: Event) -> bool:
        if self._is_complete:
            return True
        error = _error_in(event)
        if error is not None and error.get("code") == "router_stopped":
            self._abandon_connection("the router stopped")
            return False
        if error is not None:
            self._is_complete = True
            return True
        is_new = self._position.advance(event)
        self._is_complete = _is_last(event)
        if is_new:
            self._num_attempts = 0
        return is_new

    def _abandon_connection(self, cause: str) -> None:
        self.wants_more = False
        self._cause = cause

    def _pause_s(self) -> float:
        """The first attempt goes at once. Jitter then spreads the clients of a lost router."""
        if self._num_attempts == 0:
            return 0.0
        doublings = min(self._num_attempts - 1, 16)
        pause_s: float = min(_FIRST_PAUSE_S * 2**doublings, _MAX_PAUSE_S) * random.uniform(0.5, 1)
        retry_after = "" if self._refusal is None else self._refusal.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            return max(pause_s, min(int(retry_after), _MAX_RETRY_AFTER_S))
        return pause_s

    def _error(self) -> dict[str, Any]:
        """Why the latest connection failed, with the server's own code if it gave one."""
        error = {"type": "server_error", "message": self._cause, "code": None, "param": None}
        if self._refusal is not None:
            error["message"] = f"the server answered with status {self._refusal.status_code}"
            stated = json_object(self._refusal_body).get("error")
            if isinstance(stated, dict):
                error |= stated
        return error | {"code": error["code"] or "resume_failed"}


def _error_in(event: Event) -> dict[str, Any] | None:
    data = event.field(b"data")
    is_named_error = event.field(b"event") == b"error"
    if not is_named_error and b'"error"' not in data:  # spares nearly every event a second parse
        return None
    fields = json_object(data)
    error = fields.get("error")
    if isinstance(error, dict):
        return error
    return fields if is_named_error else None


def _is_last(event: Event) -> bool:
    return event.field(b"data") == b"[DONE]" or event.field(b"event") in _LAST_EVENT_NAMES
