"""Computes a loaded model's fingerprint, so that it stays the same from release to release.

Workers with different fingerprints cannot continue one another's streams, so a needless change
spoils a rolling upgrade. Whatever a later release adds is therefore folded into an existing string,
and only where it departs from what the first release did.
"""

import logging
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from kvbaton.executor import probes
from kvbaton.executor.decoder import Decoder
from kvbaton.kernels.interface import Backend
from kvbaton.models.graph import Graph
from kvbaton.models.rope import Rope
from kvbaton.protocol.fingerprint import digest

log = logging.getLogger(__name__)

# The settings that the first release had, in the order in which it hashed them. Never edit these.
# A new setting needs a default that gives the old arithmetic, and counts only where it differs.
_ARCHITECTURE_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "qkv_bias",
    "output_bias",
    "head_norms",
    "windows",
    "experts",
    "rms_norm_eps",
    "tie_word_embeddings",
)
_EXPERTS_SETTINGS = ("count", "chosen", "intermediate_size", "renormalize", "layers")
_ROPE_SETTINGS = (
    "rope_type",
    "rope_theta",
    "original_max_position_embeddings",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
)
# What the probes give in the first release. Never edit these either.
_RELEASED_PROBES = {
    "sampler": "e0cd06506be1565480a8b4d14badc866",
    "masks": "8319c7e3905c945afcde259042a29ae2",
}


def config_digest(graph: Graph) -> str:
    architecture = graph.architecture
    values = _values(architecture)
    values["head_norms"] = any(attention.query_norm for attention in graph.attentions)
    if architecture.experts:
        experts = architecture.experts
        values["experts"] = _hashed_settings(experts, _values(experts), _EXPERTS_SETTINGS)
    return digest(
        msgspec.json.encode(_hashed_settings(architecture, values, _ARCHITECTURE_SETTINGS))
    )


def rope_digest(rope: Rope, head_dim: int) -> str:
    """The first release's settings count through the frequencies that they give."""
    return fold(rope.digest(head_dim), _new_settings(rope, _ROPE_SETTINGS))


def probe_digest(decoder: Decoder, backend: Backend, vocab_size: int) -> str:
    """Covers whatever changes the tokens and has no setting. All ranks must call this."""
    logits = probes.probe_logits(decoder, backend, vocab_size)
    found = {"sampler": probes.probe_sampler(backend, vocab_size), "masks": probes.probe_masks()}
    departures = {name: value for name, value in found.items() if value != _RELEASED_PROBES[name]}
    if "masks" in departures:
        log.warning(
            "the installed llguidance allows other tokens than version 1.9.1 does, so this worker "
            "has another fingerprint than workers with that version, and will not pair with them"
        )
    return fold(logits, departures)


def fold(base: str, additions: Mapping[str, object]) -> str:
    """Adds identity to one of a fingerprint's digests. With nothing to add, that stays as it is."""
    if not additions:
        return base
    return digest(msgspec.json.encode([base, additions], order="sorted"))


def _values(settings: Struct) -> dict[str, object]:
    fields = msgspec.structs.fields(settings)
    return {field.encode_name: getattr(settings, field.name) for field in fields}


def _hashed_settings(
    settings: Struct, values: dict[str, object], frozen: tuple[str, ...]
) -> dict[str, object]:
    return {name: values[name] for name in frozen} | _new_settings(settings, frozen)


def _new_settings(settings: Struct, frozen: tuple[str, ...]) -> dict[str, object]:
    """Returns those outside the frozen list that differ from their defaults, sorted by name."""
    changed = {}
    for field in sorted(msgspec.structs.fields(settings), key=lambda each: each.encode_name):
        default = field.default
        if field.default_factory is not msgspec.NODEFAULT:
            default = field.default_factory()
        value = getattr(settings, field.name)
        if field.encode_name not in frozen and value != default:
            changed[field.encode_name] = value
    return changed
