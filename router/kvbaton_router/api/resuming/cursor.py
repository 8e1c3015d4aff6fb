"""A cursor: all that a router needs besides the request's body to continue a stream.

Cursors pass between releases during a rollout, and are stored with background responses. So these
structs may only gain fields at their ends, with defaults.
"""

import dataclasses
import hashlib
import struct
import zlib
from typing import Any

import msgspec
from msgspec import Struct

from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Json

_DIGEST_BYTES = 8  # they catch mistakes. It is the signature that stops a forger
_TOKEN_AT_PLACE = struct.Struct("<3I")


class Resolved(Struct, frozen=True, array_like=True):
    """What the stream's first router took from chance, its clock, the fleet and its adapters."""

    spec_id: bytes
    now: float
    random_seed: int
    worker_max_lens: tuple[int, ...]
    body_digest: bytes
    spec_digest: bytes  # of the spec that the request gave
    adapter_digest: str = ""

    @classmethod
    def of(cls, context: RequestContext, spec: GenerationSpec, body_digest: bytes) -> "Resolved":
        return cls(
            spec_id=bytes.fromhex(context.spec_id),
            now=context.now,
            random_seed=context.random_seed,
            worker_max_lens=context.worker_max_lens,
            body_digest=body_digest,
            spec_digest=digest_of_spec(spec),
            adapter_digest=spec.adapter.digest if spec.adapter else "",
        )

    def apply_to(self, context: RequestContext) -> RequestContext:
        return dataclasses.replace(
            context,
            spec_id=self.spec_id.hex(),
            now=self.now,
            random_seed=self.random_seed,
            worker_max_lens=self.worker_max_lens,
        )


class ChoicePosition(Struct, array_like=True):
    num_pieces: int = 0  # that the formatter has had. The other fields are set with the first
    fingerprint: int = 0  # an index of `Position.fingerprints`
    cached_tokens: int = 0


class Position(Struct, array_like=True):
    """How far a stream has come. Its last piece may have events beyond `num_events`."""

    choices: list[ChoicePosition]
    num_events: int = 0
    checksum: int = 0  # of the tokens of those pieces, in whatever order the choices took turns
    fingerprints: list[str] = []  # each is a `Fingerprint.short`

    @classmethod
    def at_start(cls, num_choices: int) -> "Position":
        return cls([ChoicePosition() for _ in range(num_choices)])

    def pin(self, index: int, fingerprint: str, cached_tokens: int) -> None:
        """Notes what a choice's first token has fixed."""
        if fingerprint not in self.fingerprints:
            self.fingerprints.append(fingerprint)
        self.choices[index].fingerprint = self.fingerprints.index(fingerprint)
        self.choices[index].cached_tokens = cached_tokens

    def add_piece(self, index: int, token: int) -> None:
        choice = self.choices[index]
        term = zlib.crc32(_TOKEN_AT_PLACE.pack(index, choice.num_pieces, token))
        self.checksum = (self.checksum + term) % 2**32
        choice.num_pieces += 1


class Cursor(Struct, frozen=True):
    resolved: Resolved
    position: Position


def digest_of_body(path: str, body: Json) -> bytes:
    """It is the same however the JSON is spaced, escaped or ordered."""
    return _digest([path, body])


def digest_of_spec(spec: GenerationSpec) -> bytes:
    """Covers what decides a stream's tokens and events, and nothing that only orders work."""
    parts = {
        "model": spec.model_name,
        "adapter": spec.adapter.digest if spec.adapter else None,
        "prompts": [_without_defaults(prompt) for prompt in spec.prompts],
        "choices": spec.choices_per_prompt,
        "sampling": spec.sampling,
        "logprobs": _without_defaults(spec.logprobs),
        "stop": spec.stop,
        "layout": _without_defaults(spec.layout),
        "echo_only": spec.echo_only,
        "reply": _without_defaults(spec.reply),
    }
    return _digest(parts)


def _digest(value: Any) -> bytes:
    encoded = msgspec.json.encode(value, order="deterministic")
    return hashlib.sha256(encoded).digest()[:_DIGEST_BYTES]


def _without_defaults(value: Any) -> Any:
    """A release that adds a field must give the same digest for a request that does not use it."""
    if not dataclasses.is_dataclass(value):
        return value
    changed = {}
    for field in dataclasses.fields(value):
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if getattr(value, field.name) != default:
            changed[field.name] = _without_defaults(getattr(value, field.name))
    return changed
