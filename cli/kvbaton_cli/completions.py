"""A blocking, streaming client for /v1/completions, which notes when each token arrived."""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.client import HTTPResponse
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from kvbaton.errors import SetupError
from kvbaton.net.http_client import REQUEST_ERRORS, request
from kvbaton.net.sockets import join_address

_MAX_ERROR_BYTES = 1 << 16
_RETRIED_STATUSES = (429, 502, 503, 504)
_RETRY_PAUSE_S = 0.1


@dataclass
class Choice:
    """One choice of a reply. Two are equal if their contents are, whenever they arrived."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[tuple[float, dict[str, float]]] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    # When each of its chunks arrived, by time.monotonic().
    times: list[float] = field(default_factory=list, compare=False, repr=False)

    def gaps_s(self) -> list[float]:
        """The inter-token latencies."""
        return [later - earlier for earlier, later in pairwise(self.times)]


@dataclass
class Completion:
    """What came back for one request, whether it succeeded or failed."""

    choices: dict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    usage: dict[str, Any] = field(default_factory=dict)
    status: int = 0  # 0 if no response came
    retry_after: str | None = None
    error: str | None = None  # also for a stream that just breaks off
    sent_at: float = field(default_factory=time.monotonic)
    was_accepted: bool = False  # it got status 200, though a later attempt may have been refused
    cursor: str | None = None  # the id of a resumable stream's last event
    num_resumes: int = 0  # how often a request with that id was accepted


@dataclass(frozen=True)
class CompletionsClient:
    """Each request has a connection of its own, so any number of threads may share a client.

    With `resume_within_s` it asks for resumable streams. It resumes one that breaks, and gives up
    when no event has come for that long since the break.
    """

    host: str
    port: int
    api_key: str | None = None
    timeout_s: float = 600
    model: str | None = None
    path: str = "/v1"
    secure: bool = False
    resume_within_s: float = 0

    @classmethod
    def at(cls, url: str, api_key: str | None, model: str | None) -> "CompletionsClient":
        """A client for a base URL. Without `model` it asks the server. Raises SetupError."""
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must be like http://HOST:PORT/v1")
            secure = parts.scheme == "https"
            path = parts.path.rstrip("/") or "/v1"
            port = parts.port or (443 if secure else 80)
            client = cls(parts.hostname, port, api_key, path=path, secure=secure)
            return replace(client, model=model or client._first_model())
        except (*REQUEST_ERRORS, ValueError) as error:
            raise SetupError(f"cannot use the server at {url}: {error}") from error

    def _first_model(self) -> str:
        with self._send("GET", "/models") as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ValueError(f"it lists no model (status {response.status})") from None

    def _send(
        self,
        method: str,
        route: str,
        json_body: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> contextlib.AbstractContextManager[HTTPResponse]:
        return request(
            join_address(self.host, self.port),
            method,
            self.path + route,
            timeout_s=self.timeout_s,
            bearer=self.api_key or None,
            json_body=json_body,
            secure=self.secure,
            headers=headers,
        )

    def complete(
        self,
        body: dict[str, Any],
        on_chunk: Callable[[Completion], object] = lambda _: None,
        give_up: threading.Event | None = None,
    ) -> Completion:
        """Streams one request to its end. A failure is not raised, but put in the result's `error`.

        `on_chunk` sees the result so far after each chunk. It may raise OSError to break the
        connection, which gives the stream up unless this client resumes. Once `give_up` is set,
        a stream that breaks is not resumed.
        """
        result = Completion()
        body = body | {
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        if self.model:
            body["model"] = self.model
        json_body = json.dumps(body)
        deadline = None
        while True:
            cursor = result.cursor
            is_worth_retrying = self._attempt(json_body, result, on_chunk)
            if not (is_worth_retrying and self.resume_within_s):
                return result
            if give_up and give_up.is_set():
                return result
            if deadline is None and result.status in _RETRIED_STATUSES:  # it never began
                return result
            if result.choices and not result.cursor:  # this server cannot resume
                return result
            if deadline is None or result.cursor != cursor:
                deadline = time.monotonic() + self.resume_within_s
            elif time.monotonic() < deadline:
                time.sleep(_RETRY_PAUSE_S)
            else:
                return result

    def _attempt(
        self, json_body: str, result: Completion, on_chunk: Callable[[Completion], object]
    ) -> bool:
        """Adds what one connection brings to the result. Says whether another may bring more."""
        headers = {}
        if self.resume_within_s and result.cursor:
            headers["Last-Event-ID"] = result.cursor
        elif self.resume_within_s:
            headers["Kvbaton-Resumable"] = "true"
        result.error = None
        try:
            with self._send("POST", "/completions", json_body, headers) as response:
                result.status = response.status
                result.retry_after = response.getheader("Retry-After")
                if response.status != 200:
                    result.error = _read_error(response)
                    return response.status in _RETRIED_STATUSES
                result.was_accepted = True
                if result.cursor and not response.getheader("Kvbaton-Resumable"):
                    result.error = "the server ignored Last-Event-ID"
                    return True
                if result.cursor:
                    result.num_resumes += 1
                return _read_events(response, result, on_chunk)
        except (*REQUEST_ERRORS, ValueError, KeyError, TypeError) as error:
            result.error = f"{type(error).__name__}: {error}"
            return isinstance(error, REQUEST_ERRORS)


def _read_error(response: HTTPResponse) -> Any:
    text = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        return json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return f"status {response.status}: {text[:200]}"


def _read_events(
    response: HTTPResponse, result: Completion, on_chunk: Callable[[Completion], object]
) -> bool:
    """Says whether the stream broke off in a way that can be resumed."""
    event_id = None
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return False
        if not line.endswith(b"\n"):
            break
        if line.startswith(b"id: "):
            event_id = line.removeprefix(b"id: ").strip().decode()
        if not line.startswith(b"data: "):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            result.error = chunk["error"]["message"]
            return bool(chunk["error"].get("code") == "router_stopped")
        result.cursor = event_id
        result.usage = chunk.get("usage") or result.usage
        for delta in chunk["choices"]:
            _extend(result.choices[delta["index"]], delta)
            on_chunk(result)
    result.error = "the stream ended without [DONE]"
    return True


def _extend(choice: Choice, delta: dict[str, Any]) -> None:
    choice.times.append(time.monotonic())
    choice.tokens += delta.get("token_ids") or []
    choice.text += delta["text"]
    choice.finish_reason = delta.get("finish_reason")
    if logprobs := delta.get("logprobs"):
        choice.logprobs += zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
