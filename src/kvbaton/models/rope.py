"""Rotary position embeddings: their settings in every spelling, and the frequencies they give."""

import logging
import math
from array import array
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvbaton.models.fields import Positive, Settings, Size, field, without_nulls
from kvbaton.protocol.fingerprint import digest

log = logging.getLogger(__name__)

_ORIGINAL = "original_max_position_embeddings"
_PLACES = ("rope_parameters", "rope_scaling")  # the later one wins
_COMMON = {"rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL}
_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate"}
    | {"attention_factor", "mscale", "mscale_all_dim"},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor"},
}
_UNSUPPORTED = {"llama_4_scaling_beta"}  # a model that has it was trained with other arithmetic
# These share the pairs among an image's three axes. A text token has one position on all three.
_FOR_IMAGES = {"mrope_section", "mrope_interleaved"}


class Rope(Struct, frozen=True):
    """The settings of a model's rotary embeddings, with Hugging Face's names."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Size
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0)] = 0.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    # longrope divides each pair's frequency by a number of its own, from one of these two lists.
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    uses_long_factor: bool = False  # not from config.json; see `for_context`

    @classmethod
    def plain(cls, theta: float) -> "Rope":
        """Returns the rope that stretches nothing, and so has no use for an original context."""
        return cls("default", theta, original_max_position_embeddings=1)

    @property
    def latent_scale(self) -> float:
        """Returns the factor that YaRN gives to the whole of latent attention's scores."""
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self.factor, 1.0))) ** 2

    @property
    def scale(self) -> float:
        """Returns the factor by which rotated queries and keys are multiplied."""
        if self.attention_factor:
            return self.attention_factor
        log_factor = math.log(max(self.factor, 1.0))
        if self.rope_type == "longrope":
            return math.sqrt(1 + log_factor / math.log(self.original_max_position_embeddings))
        if self.rope_type == "yarn":
            growth = 0.1 * log_factor
            if self.mscale and self.mscale_all_dim:
                return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
            return 1 + growth
        return 1.0

    def context(self, declared: int) -> int:
        """Qwen's instructions for YaRN leave max_position_embeddings at its unstretched value."""
        if self.rope_type != "yarn":
            return declared
        return max(declared, int(self.original_max_position_embeddings * self.factor))

    def for_context(self, context: int) -> "Rope":
        """Chooses between longrope's two lists, once for all sequences of a worker.

        transformers switches when a sequence outgrows the original context. Its earlier keys would
        then differ between a cache and a recompute, and a stream could change when it moves.
        """
        if self.rope_type != "longrope":
            return self
        is_long = context > self.original_max_position_embeddings
        return msgspec.structs.replace(self, uses_long_factor=is_long)

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many of a head's first values are rotated."""
        return int(head_dim * self.partial_rotary_factor)

    def check(self, head_dim: int) -> None:
        """Raises a ValueError if the settings do not suit heads of this size."""
        rotary_dim = self.rotary_dim(head_dim)
        if rotary_dim == 0 or rotary_dim % 2:
            raise ValueError(
                f"partial_rotary_factor leaves {rotary_dim} of a head's {head_dim} values to "
                "rotate, which is not a whole number of pairs"
            )
        num_pairs = rotary_dim // 2
        lengths = {len(self.short_factor), len(self.long_factor)}
        if self.rope_type == "longrope" and lengths != {num_pairs}:
            raise ValueError(
                f"the rope type 'longrope' needs a short_factor and a long_factor of {num_pairs} "
                "numbers each"
            )

    def frequencies(self, head_dim: int) -> list[float]:
        """Returns the angle by which each rotated pair of a head's values turns, per position."""
        rotary_dim = self.rotary_dim(head_dim)
        frequencies = []
        for pair in range(rotary_dim // 2):
            frequency = self.rope_theta ** (-2 * pair / rotary_dim)
            frequencies.append(self._stretched(pair, frequency, rotary_dim))
        return frequencies

    def digest(self, head_dim: int) -> str:
        """Hashes the float32 values that the kernels get, however the settings were spelt."""
        return digest(array("f", [*self.frequencies(head_dim), self.scale]).tobytes())

    def _stretched(self, pair: int, frequency: float, rotary_dim: int) -> float:
        if self.rope_type == "longrope":
            factors = self.long_factor if self.uses_long_factor else self.short_factor
            return frequency / factors[pair]
        unstretched = self._unstretched_share(pair, frequency, rotary_dim)
        unstretched = min(max(unstretched, 0.0), 1.0)
        return frequency * (unstretched + (1 - unstretched) / self.factor)

    def _unstretched_share(self, pair: int, frequency: float, rotary_dim: int) -> float:
        """A fast rotation stays as it is, and gets 1 or more. A slow one gets 0 or less."""
        # How often a rotation of frequency 1 turns within the original context.
        most_turns = self.original_max_position_embeddings / math.tau
        if self.rope_type == "llama3":
            low, high = self.low_freq_factor, self.high_freq_factor
            return (most_turns * frequency - low) / (high - low)
        if self.rope_type == "yarn":
            # The pairs that turn beta times within the original context.
            fast = rotary_dim / 2 * math.log(most_turns / self.beta_fast, self.rope_theta)
            slow = rotary_dim / 2 * math.log(most_turns / self.beta_slow, self.rope_theta)
            if self.truncate:
                fast = math.floor(fast)
                slow = math.ceil(slow)
            fast = max(fast, 0)
            slow = min(slow, rotary_dim - 1)
            return 1 - (pair - fast) / (slow - fast or 0.001)
        return 0.0


def read_rope(settings: Settings, declared_context: int, type_aliases: Mapping[str, str]) -> Rope:
    given = {name: value for name, value in _gather(settings).items() if name not in _FOR_IMAGES}
    kind = field(given, "rope_type", str)
    kind = type_aliases.get(kind, kind)
    given["rope_type"] = kind
    if kind not in _SETTINGS:
        raise ValueError(f"the rope type {kind!r} is not supported")
    for name in sorted(given.keys() - _COMMON - _SETTINGS[kind]):
        if name in _UNSUPPORTED or isinstance(given[name], dict):  # settings per layer type
            raise ValueError(f"{name} is not supported with the rope type {kind!r}")
        log.warning("ignoring %s with the rope type %r, as transformers does", name, kind)
        del given[name]

    if _ORIGINAL in settings:
        given[_ORIGINAL] = settings[_ORIGINAL]
    if kind == "longrope":
        given.setdefault(_ORIGINAL, declared_context)
        if field(given, _ORIGINAL, Size) == 1:  # its logarithm is a divisor
            raise ValueError(f"{_ORIGINAL} must exceed 1")
    if kind in ("yarn", "longrope") and _ORIGINAL in given:
        given.setdefault("factor", declared_context / field(given, _ORIGINAL, Size))
    if kind != "default" and "factor" not in given:
        raise ValueError(f"the rope type {kind!r} needs a factor")
    if kind == "dynamic":  # it stretches only past max_position_embeddings, where the context ends
        given |= {"rope_type": "default", "factor": 1.0}
    rope = msgspec.convert({_ORIGINAL: declared_context} | given, Rope, strict=False)
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise ValueError("high_freq_factor must exceed low_freq_factor")
    if rope.beta_fast < rope.beta_slow:
        raise ValueError("beta_fast must be at least beta_slow")
    return rope


def stated_rope(settings: Settings, *, default: Settings) -> tuple[Settings, Settings]:
    """Returns what rope_parameters and rope_scaling say, or else `default`, and all the rest."""
    stated: Settings = {}
    for name in _PLACES:
        stated |= _part(settings, name)
    others = {name: value for name, value in settings.items() if name not in _PLACES}
    return stated or dict(default), others


def _part(settings: Settings, name: str) -> Settings:
    part = without_nulls(field(settings, name, Settings, {}))
    if "type" in part:
        part.setdefault("rope_type", part.pop("type"))
    return part


def _gather(settings: Settings) -> Settings:
    """transformers 4 has rope_theta beside rope_scaling, and 5 has both in rope_parameters."""
    given = {
        "rope_theta": settings.get("rope_theta", 10000.0),
        "partial_rotary_factor": settings.get("partial_rotary_factor", 1.0),
    }
    for name in _PLACES:
        part = _part(settings, name)
        if "rope_type" not in part and given.get("rope_type", "default") == "default":
            _refuse_factor_without_type(part)
        given |= part
    for name in ("beta_fast", "beta_slow"):
        if given.get(name) == 0:  # stands for the default
            del given[name]
    return {"rope_type": "default"} | given


def _refuse_factor_without_type(part: Settings) -> None:
    """Its author meant to stretch the context, and no type would do it."""
    if part.get("factor", 1) != 1:
        raise ValueError("factor is not supported with the rope type 'default'; add a rope_type")
