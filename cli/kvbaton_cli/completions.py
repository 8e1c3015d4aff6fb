"""A blocking, streaming client for /v1/completions, which notes when each token arrived."""

import contextlib
import json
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


@dataclass(frozen=True)
class CompletionsClient:
    """Each request has a connection of its own, so any number of threads may share a client."""

    host: str
    port: int
    api_key: str | None = None
    timeout_s: float = 600
    model: str | None = None
    path: str = "/v1"
    secure: bool = False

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
        self, method: str, route: str, json_body: str | None = None
    ) -> contextlib.AbstractContextManager[HTTPResponse]:
        return request(
            join_address(self.host, self.port),
            method,
            self.path + route,
            timeout_s=self.timeout_s,
            bearer=self.api_key or None,
            json_body=json_body,
            secure=self.secure,
        )

    def complete(
        self, body: dict[str, Any], on_chunk: Callable[[Completion], object] = lambda _: None
    ) -> Completion:
        """Streams one request to its end. A failure is not raised, but put in the result's `error`.

        `on_chunk` sees the result so far after each chunk. It may raise OSError to give up.
        """
        result = Completion()
        body = body | {
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        if self.model:
            body["model"] = self.model
        try:
            with self._send("POST", "/completions", json.dumps(body)) as response:
                result.status = response.status
                result.retry_after = response.getheader("Retry-After")
                if response.status == 200:
                    _read_events(response, result, on_chunk)
                else:
                    result.error = _read_error(response)
        except (*REQUEST_ERRORS, ValueError, KeyError, TypeError) as error:
            result.error = f"{type(error).__name__}: {error}"
        return result


def _read_error(response: HTTPResponse) -> Any:
    text = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        return json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return f"status {response.status}: {text[:200]}"


def _read_events(
    response: HTTPResponse, result: Completion, on_chunk: Callable[[Completion], object]
) -> None:
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if not line.startswith(b"data: "):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            result.error = chunk["error"]["message"]
            return
        result.usage = chunk.get("usage") or result.usage
        for delta in chunk["choices"]:
            _extend(result.choices[delta["index"]], delta)
            on_chunk(result)
    result.error = "the stream ended without [DONE]"


def _extend(choice: Choice, delta: dict[str, Any]) -> None:
    choice.times.append(time.monotonic())
    choice.tokens += delta.get("token_ids") or []
    choice.text += delta["text"]
    choice.finish_reason = delta.get("finish_reason")
    if logprobs := delta.get("logprobs"):
        choice.logprobs += zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
