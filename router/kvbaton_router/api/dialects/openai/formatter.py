"""How all of OpenAI's replies write logprobs and the ids of tool calls."""

import hashlib
import struct

import msgspec

from kvbaton_router.api.dialects.interface import Formatter, Progress
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.output import Piece
from kvbaton_router.text.tool_formats.call_ids import CallIds

encode = msgspec.json.Encoder().encode


class OpenAiFormatter(Formatter):
    def __init__(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> None:
        self._spec = spec
        self._options = spec.reply
        self._has_logprobs = spec.logprobs.of_output is not None
        self._tokenizer = model.tokenizer
        self._progress = progress

    def _model_fields(self) -> Json:
        tier = self._spec.scheduling.service_tier
        return {"model": self._spec.model_name} | ({"service_tier": tier} if tier else {})

    def _spell(self, token: int) -> str:
        if self._options.tokens_as_ids:
            return f"token_id:{token}"
        data = self._tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _top_logprobs(self, piece: Piece) -> list[tuple[int, float]]:
        """Workers compute more than the output's, if the prompt is to have more."""
        return (piece.token.top or [])[: self._spec.logprobs.of_output]

    def _token_logprobs(self, piece: Piece) -> msgspec.Raw:
        def entry(token: int, logprob: float | None) -> Json:
            data = self._tokenizer.bytes_of(token)
            return {"token": self._spell(token), "logprob": logprob, "bytes": list(data)}

        top = [entry(token, logprob) for token, logprob in self._top_logprobs(piece)]
        own = entry(piece.token.token, piece.token.logprob)
        return msgspec.Raw(encode(own | {"top_logprobs": top}))

    def _call_id(self, index: int, position: int, name: str, number: int) -> str:
        """Follows from the seed and the prompt, so that a seeded request repeats in full.

        `position` is the call's place in the dialect's list, and `number` that among the calls.
        """
        prompt = self._spec.prompts[0]  # only a conversation has calls, and that is one prompt
        key = struct.pack("<2Q", index, position) + prompt.digest_with_seed
        digest = hashlib.sha256(key).hexdigest()
        layout = self._spec.layout
        call_ids = layout.tool_format.call_ids if layout.tool_format else CallIds()
        return call_ids.new(digest, name, layout.first_call_number + number)
