"""The settings that decide a model's arithmetic, and how a family reads them from config.json."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvbaton.models.fields import Count, Settings, Size, field
from kvbaton.models.rope import Rope

Windows = tuple[int | None, ...]  # by layer: how many keys a token sees, or None for all
# The `layer_types` of a hybrid model's two ways to mix tokens.
ATTENTION, RECURRENT = "full_attention", "linear_attention"


class Experts(Struct, frozen=True):
    """The second name of a field is the one under which the fingerprint hashes it.

    `ExpertsOp` defines the routing. It raises a ValueError if a token cannot choose `top_k`.
    """

    num_experts: int = msgspec.field(name="count")
    top_k: int = msgspec.field(name="chosen")
    intermediate_size: int
    renormalize: bool
    layers: tuple[int, ...]  # the others have an ordinary MLP
    sigmoid: bool = False
    num_groups: int = 1
    top_groups: int = 1
    scaling: float = 1.0
    shared_size: int = 0  # the intermediate size of the experts that every token uses, together

    def __post_init__(self) -> None:
        group_size, remainder = divmod(self.num_experts, self.num_groups)
        if remainder or (self.num_groups > 1 and group_size < 2):
            raise ValueError(
                f"n_group must divide the {self.num_experts} experts into groups of at least two"
            )
        if self.top_groups > self.num_groups:
            raise ValueError("topk_group exceeds n_group")
        num_candidates = self.top_groups * group_size
        if self.top_k > num_candidates:
            raise ValueError(f"num_experts_per_tok exceeds the {num_candidates} experts on offer")


class Latent(Struct, frozen=True, omit_defaults=True):
    """The settings of multi-head latent attention (MLA)."""

    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool
    q_lora_rank: Size | None = None  # with None, queries come straight from the residual stream
    # The rest are not read from config.json under these names.
    scale: float = 1.0  # of the scores
    llama_4_scaling_beta: float = 0.0
    positions_per_scale: int = 1
    num_position_scales: int = 0  # as many as the context needs

    def position_scales(self) -> tuple[float, ...]:
        """Returns a further factor of the scores for each run of `positions_per_scale` queries."""
        runs = range(self.num_position_scales)
        return tuple(1 + self.llama_4_scaling_beta * math.log(1 + run) for run in runs)


class FamilySettings(Struct, frozen=True, omit_defaults=True):
    """A family subclasses this for the settings that only it has, named as in config.json.

    Those that differ from their defaults enter the fingerprint, by name and in the fields' order.
    """


class Architecture(Struct, frozen=True):
    """A model's sizes and settings, except rope, with Hugging Face's names where it has them.

    Every field enters the fingerprint, and is read from the config.json of every family. So a
    setting that only some families have belongs in their FamilySettings. Give any other new field a
    default that means the old arithmetic, and it counts only for the models in which it differs.
    """

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    qkv_bias: bool
    output_bias: bool
    windows: Windows
    experts: Experts | None
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    family_settings: FamilySettings | None = None
    latent: Latent | None = None  # with it there is one KV head, and `head_dim` is what rope turns
    num_state_heads: int = 0  # of each recurrent layer; see StateLayout


class ConfigReader:
    """One config.json, with its family's defaults filled in, as the family's file reads it.

    Every method raises a ValueError that names the setting at fault.
    """

    def __init__(self, settings: Settings, class_name: str, rope: Rope, context: int) -> None:
        self._settings = settings
        self._class_name = class_name
        self.rope = rope
        self.context = context
        self.num_layers: int = self.get("num_hidden_layers", Size)

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        return field(self._settings, name, kind, default)

    def architecture(
        self,
        *,
        windows: Windows,
        qkv_bias: bool = False,
        output_bias: bool = False,
        experts: Experts | None = None,
        family_settings: type[FamilySettings] | None = None,
        latent: Latent | None = None,
        num_state_heads: int = 0,
    ) -> Architecture:
        """Reads the sizes that all families have, and adds what this one has decided."""
        num_heads = self.get("num_attention_heads", Size)
        implied = {
            "num_key_value_heads": num_heads,
            "head_dim": self.get("hidden_size", Size) // num_heads,
        }
        decided: Settings = {
            "windows": windows,
            "qkv_bias": qkv_bias,
            "output_bias": output_bias,
            "experts": experts,
            "family_settings": None,
            "latent": latent,
            "num_state_heads": num_state_heads,
        }
        if latent:
            decided |= {"num_key_value_heads": 1, "head_dim": latent.qk_rope_head_dim}
        architecture = msgspec.convert(implied | self._settings | decided, Architecture)
        if num_heads % architecture.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if architecture.head_dim % 2:
            raise ValueError("head_dim must be even")
        if family_settings:
            own = msgspec.convert(self._settings, family_settings)
            return msgspec.structs.replace(architecture, family_settings=own)
        return architecture

    def latent(self) -> Latent:
        read = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        given = {name: self._settings.get(name) for name in (*read, "rope_interleave")}
        latent = msgspec.convert(given, Latent)
        if latent.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim must be even")
        query_dim = latent.qk_nope_head_dim + latent.qk_rope_head_dim
        return msgspec.structs.replace(latent, scale=self.rope.latent_scale / math.sqrt(query_dim))

    def latent_architecture(self, latent: Latent, experts: Experts | None) -> Architecture:
        bias = self.get("attention_bias", bool, False)
        return self.architecture(
            windows=self.no_windows(),
            qkv_bias=bias,
            output_bias=bias,
            experts=experts,
            latent=latent,
        )

    def hybrid_architecture(
        self,
        layer_types: Sequence[str],
        *,
        num_state_heads: int,
        family_settings: type[FamilySettings],
        qkv_bias: bool = False,
        output_bias: bool = False,
        experts: Experts | None = None,
    ) -> Architecture:
        """Is for a model with both recurrent layers and attention.

        Its states are kept in blocks of the KV pool, so it cannot do without attention.
        """
        if len(layer_types) != self.num_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if ATTENTION not in layer_types:
            raise ValueError(f"a model with no {ATTENTION} in its layer_types is not supported")
        self._refuse_window()
        return self.architecture(
            windows=(None,) * self.num_layers,
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            experts=experts,
            family_settings=family_settings,
            num_state_heads=num_state_heads if RECURRENT in layer_types else 0,
        )

    def no_windows(self) -> Windows:
        """Refuses a sliding window, for a family that has none."""
        self._refuse_window()
        return self.sliding_windows()

    def sliding_windows(
        self, *, first_layer: int = 0, follows_layer_types: bool = False
    ) -> Windows:
        """`sliding_window` applies from `first_layer` on, unless `layer_types` may overrule it."""
        window = self._sliding_window()
        slides = [window is not None and layer >= first_layer for layer in range(self.num_layers)]
        if "layer_types" in self._settings:
            by_layer_types = self._slides_by_layer_types(window)
            if by_layer_types != slides and not follows_layer_types:
                raise ValueError(f"layer_types is not supported for {self._class_name}")
            slides = by_layer_types
        return tuple(self._effective(window) if each else None for each in slides)

    def experts(self) -> Experts | None:
        """Returns None if no layer has any."""
        num_experts = self.get("num_local_experts", Count)
        top_k = self.get("num_experts_per_tok", Size)
        dense_layers = self.get("mlp_only_layers", list[int], [])
        period = self.get("decoder_sparse_step", Size, 1)
        candidates = range(period - 1, self.num_layers, period)
        layers = tuple(layer for layer in candidates if layer not in dense_layers)
        if not num_experts or not layers:
            return None
        size = self.get("moe_intermediate_size", Size, self.get("intermediate_size", Size))
        return Experts(num_experts, top_k, size, self.get("norm_topk_prob", bool), layers)

    def _refuse_window(self) -> None:
        if self._effective(self._sliding_window()):
            raise ValueError(f"sliding_window is not supported for {self._class_name}")

    def _sliding_window(self) -> int | None:
        if "sliding_window" not in self._settings or not self.get("use_sliding_window", bool, True):
            return None
        window: int = self.get("sliding_window", Size)
        return window

    def _effective(self, window: int | None) -> int | None:
        """A window as long as the context hides nothing."""
        return window if window is not None and window < self.context else None

    def _slides_by_layer_types(self, window: int | None) -> list[bool]:
        kinds = self.get("layer_types", list[Literal["full_attention", "sliding_attention"]])
        if len(kinds) != self.num_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if "sliding_attention" in kinds and window is None:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        return [kind == "sliding_attention" for kind in kinds]
