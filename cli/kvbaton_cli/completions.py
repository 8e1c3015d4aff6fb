"""A streaming client for /v1/completions that notes when each token came. One thread a stream."""

import contextlib
import http.client
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from kvbaton.errors import SetupError


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[tuple[float, dict[str, float]]] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    times: list[float] = field(default_factory=list, compare=False, repr=False)

    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times)]


@dataclass
class Completion:
    choices: dict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    usage: dict[str, Any] = field(default_factory=dict)
    status: int = 0
    retry_after: str | None = None
    error: str | None = None  # also for a stream that just breaks off
    sent_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class CompletionsClient:
    host: str
    port: int
    api_key: str | None = None
    timeout_s: float = 600
    model: str | None = None
    path: str = "/v1"
    secure: bool = False

    @classmethod
    def at(cls, url: str, api_key: str | None, model: str | None) -> "CompletionsClient":
        """With no `model`, it asks the server."""
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must be like http://HOST:PORT/v1")
            secure, path = parts.scheme == "https", parts.path.rstrip("/") or "/v1"
            port = parts.port or (443 if secure else 80)
            client = cls(parts.hostname, port, api_key, path=path, secure=secure)
            return replace(client, model=model or client._first_model())
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise SetupError(f"cannot use the server at {url}: {error}") from error

    def _first_model(self) -> str:
        with self._send("GET", "/models") as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ValueError(f"it lists no model (status {response.status})") from None

    @contextlib.contextmanager
    def _send(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        headers: dict[str, str | bytes] = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}".encode()
        kind = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        with contextlib.closing(kind(self.host, self.port, timeout=self.timeout_s)) as connection:
            connection.request(method, self.path + route, body, headers)
            with connection.getresponse() as response:
                yield response

    def complete(
        self, body: dict[str, Any], on_chunk: Callable[[Completion], object] = lambda _: None
    ) -> Completion:
        result = Completion()
        body = body | {
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        body |= {"model": self.model} if self.model else {}
        try:
            with self._send("POST", "/completions", json.dumps(body)) as response:
                _read(response, result, on_chunk)
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
            result.error = f"{type(error).__name__}: {error}"
        return result


def _read(
    response: http.client.HTTPResponse,
    result: Completion,
    on_chunk: Callable[[Completion], object],
) -> None:
    result.status, result.retry_after = response.status, response.getheader("Retry-After")
    if response.status != 200:
        text = response.read(1 << 16).decode(errors="replace")
        result.error = f"status {response.status}: {text[:200]}"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            result.error = json.loads(text)["error"]["message"]
        return
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if not line.startswith(b"data: "):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            result.error = chunk["error"]["message"]
            return
        result.usage = chunk.get("usage") or result.usage
        for part in chunk["choices"]:
            choice = result.choices[part["index"]]
            choice.times.append(time.monotonic())
            choice.tokens += part.get("token_ids") or []
            choice.text += part["text"]
            choice.finish_reason = part.get("finish_reason")
            if logprobs := part.get("logprobs"):
                pairs = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
                choice.logprobs += pairs
            on_chunk(result)
    result.error = "the stream ended without [DONE]"
