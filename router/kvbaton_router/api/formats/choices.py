"""Completions and chat completions. A chunk has one piece, and a plain reply has all."""

import io
import secrets
import time
from abc import abstractmethod
from collections import defaultdict

import msgspec

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.formats.base import Format, encode
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.schema.common import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.output import Piece

_DONE = b"data: [DONE]\n\n"


class _Choice:
    """Joined and encoded as its pieces come: all of a large reply at once would take seconds."""

    def __init__(self) -> None:
        self.texts: dict[str, io.StringIO] = defaultdict(lambda: io.StringIO(newline=""))
        self.calls: list[Json] = []
        self.token_ids: list[int] = []
        self.logprobs: dict[str, bytearray] = defaultdict(bytearray)  # each a list's elements
        self.finish_reason: str | None = None


def _event(data: Json) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


class ChoicesFormat(Format):
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, prepared: Prepared, model: ServedModel, source: Generation) -> None:
        super().__init__(prepared, model, source)
        self._begun: set[int] = set()
        self._unsent: dict[int, _Choice] = defaultdict(_Choice)
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        request, options = self._request, self._request.stream_options
        bare = request.alternatives is None and not options.continuous_usage_stats
        self._plain = self.streams and bare
        self._tail: Json = {"usage": None} if options.include_usage else {}

    def add(self, index: int, piece: Piece) -> bytes:
        midway = index in self._begun and not (piece.finish_reason or piece.echoed)
        if self._plain and midway and (text := self._plain_text(piece)):
            return self._plain_chunk(index, text, piece.token.token)
        if index not in self._begun and index not in self._unsent:
            self._head["system_fingerprint"] = self._source.system_fingerprint()
        choice = self._unsent[index]
        choice.finish_reason = piece.finish_reason
        if self._request.return_token_ids and not piece.echoed:
            choice.token_ids.append(piece.token.token)
        if self._request.alternatives is not None:
            for name, element in self._logprobs(piece).items():
                choice.logprobs[name] += encode(element) + b","
        self._add_text(index, choice, piece)
        if not self.streams:
            return b""
        chunk = self._take_unsent()
        if (options := self._request.stream_options).include_usage:
            chunk["usage"] = self._source.usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _plain_chunk(self, index: int, text: Json, token: int) -> bytes:
        """Nearly every chunk is mere text, which needs nothing gathered."""
        made = {"index": index, "logprobs": None, "finish_reason": None, **text}
        if self._request.return_token_ids:
            made["token_ids"] = [token]
        return _event({**self._head, "choices": [made], **self._tail})

    def closing(self) -> bytes:
        return (_event(self.whole()) if self._request.stream_options.include_usage else b"") + _DONE

    def failure(self, error: ApiError) -> bytes:
        return _event(error.body()) + _DONE

    def whole(self) -> Json:
        return self._take_unsent() | {"usage": self._source.usage()}

    def _take_unsent(self) -> Json:
        reply: Json = {**self._head, "choices": []}
        for index in sorted(self._unsent):
            choice, first = self._unsent.pop(index), index not in self._begun
            self._begun.add(index)
            logprobs = {k: msgspec.Raw(b"[" + v[:-1] + b"]") for k, v in choice.logprobs.items()}
            made: Json = {"index": index, "logprobs": logprobs or None}
            made = self._complete(made | {"finish_reason": choice.finish_reason}, choice, first)
            if self._request.return_token_ids:
                made["token_ids"] = choice.token_ids
                if first:
                    holder = self._prompt_holder(reply, made)
                    holder["prompt_token_ids"] = self._source.prompt_ids(index)
            reply["choices"].append(made)
        return reply

    @abstractmethod
    def _plain_text(self, piece: Piece) -> Json | None:
        """A chunk's field for the piece, if that is mere text."""

    @abstractmethod
    def _add_text(self, index: int, choice: _Choice, piece: Piece) -> None: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json:
        """Its element of each list."""

    @abstractmethod
    def _complete(self, made: Json, choice: _Choice, first: bool) -> Json: ...

    @abstractmethod
    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        """Where vLLM puts the prompt's ids."""


class CompletionFormat(ChoicesFormat):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def _plain_text(self, piece: Piece) -> Json | None:
        return {"text": piece.text}

    def _add_text(self, index: int, choice: _Choice, piece: Piece) -> None:
        choice.texts["text"].write(piece.text)

    def _logprobs(self, piece: Piece) -> Json:
        token, logprob = piece.token.token, piece.token.logprob
        top: Json = {}
        for other, value in [*(piece.token.top or []), (token, logprob)]:
            top.setdefault(self._spell(other), value)
        return {
            "tokens": self._spell(token),
            "token_logprobs": logprob,
            "top_logprobs": None if logprob is None else top,  # as for a prompt's first token
            "text_offset": piece.offset,
        }

    def _complete(self, made: Json, choice: _Choice, first: bool) -> Json:
        return made | {"text": choice.texts["text"].getvalue()}

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, prepared: Prepared, model: ServedModel, source: Generation) -> None:
        super().__init__(prepared, model, source)
        self._calls = [0] * len(prepared.records)

    def _plain_text(self, piece: Piece) -> Json | None:
        if len(piece.deltas) == 1 and piece.deltas[0].kind == "content":
            return {"delta": {"content": piece.deltas[0].text}}
        return None

    def _add_text(self, index: int, choice: _Choice, piece: Piece) -> None:
        for kind, text in piece.deltas:
            number = self._calls[index]
            if kind == "call":
                self._calls[index] += 1
                place = {"index": number} if self.streams else {}
                head = {"id": self._call_id(index, number), "type": "function"}
                choice.calls.append(place | head | {"function": {"name": text, "arguments": ""}})
            elif kind == "arguments":
                if not choice.calls:  # it began in an earlier chunk
                    choice.calls.append({"index": number - 1, "function": {"arguments": ""}})
                choice.calls[-1]["function"]["arguments"] += text
            elif kind == "content" or not self._hides_reasoning:
                choice.texts[kind].write(text)
        if self._calls[index] and piece.finish_reason == "stop":
            choice.finish_reason = "tool_calls"

    def _logprobs(self, piece: Piece) -> Json:
        return {"content": self._token_logprobs(piece)}

    def _complete(self, made: Json, choice: _Choice, first: bool) -> Json:
        message: Json = {kind: text.getvalue() for kind, text in choice.texts.items()}
        if "reasoning" in message:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"]
        if choice.calls:
            message["tool_calls"] = choice.calls
        if made["logprobs"]:
            made["logprobs"]["refusal"] = None
        role = {"role": "assistant"} if first else {}
        if self.streams:
            return made | {"delta": role | (message or {"content": ""})}
        empty = {"content": None if choice.calls else "", "refusal": None}
        return made | {"message": role | empty | message}

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply
