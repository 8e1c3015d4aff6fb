"""What every route's reply is made of."""

import functools
import hashlib
import struct
from abc import ABC, abstractmethod

import msgspec

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.schema.chat import ChatRequest
from kvbaton_router.schema.common import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.output import Piece

encode = msgspec.json.Encoder().encode


class Format(ABC):
    """The methods that return bytes give a stream's events."""

    def __init__(self, prepared: Prepared, model: ServedModel, source: Generation) -> None:
        self.streams = prepared.request.stream
        self._request = prepared.request
        self._prepared = prepared
        self._model = model
        self._source = source
        request = prepared.request
        self._hides_reasoning = isinstance(request, ChatRequest) and not request.include_reasoning

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def add(self, index: int, piece: Piece) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Clients take a stream that merely ends for a success."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once every piece has been added."""

    def _spell(self, token: int) -> str:
        data = self._model.tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _token_logprobs(self, piece: Piece) -> msgspec.Raw:
        def entry(token: int, logprob: float | None) -> Json:
            data = self._model.tokenizer.bytes_of(token)
            return {"token": self._spell(token), "logprob": logprob, "bytes": list(data)}

        top = [entry(*other) for other in piece.token.top or []]
        own = entry(piece.token.token, piece.token.logprob)
        return msgspec.Raw(encode(own | {"top_logprobs": top}))

    def _call_id(self, index: int, number: int) -> str:
        """From the record, so that a seed fixes the whole reply and each prompt has its own ids."""
        key = struct.pack("<2Q", index, number) + self._digest_of_request
        digest, tools = hashlib.sha256(key).hexdigest(), self._model.tool_format
        return digest[:9] if tools and tools.short_ids else f"call_{digest[:24]}"

    @functools.cached_property
    def _digest_of_request(self) -> bytes:
        """The choices of a conversation share its prompt and its seed."""
        record = self._prepared.records[0]
        seed_and_prompt = [record.sampling.seed % 2**64, record.tokens[: record.prompt_len]]
        return hashlib.sha256(encode(seed_and_prompt)).digest()
