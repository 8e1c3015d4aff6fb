"""The one reading of a checkpoint's config.json. What is not supported is refused by name."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.families import Family, find_family
from kvbaton.models.fields import Count, Settings, Size, field, refuse_other_values, without_nulls
from kvbaton.models.rope import Rope, read_rope

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# Settings that change the arithmetic, each with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "is_causal": True,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "use_mrope": False,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "per_layer_config": {},
    "quantization_config": None,
}
# For these null means "none" or "derive it", which need not be the family's default.
_NULLABLE = ("sliding_window", "num_key_value_heads")
# For these null is a mistake, which the family's default would hide.
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)


class Experts(Struct, frozen=True):
    count: int
    chosen: int  # by each token
    intermediate_size: int
    renormalize: bool
    layers: tuple[int, ...]  # the others have an ordinary MLP


class Architecture(Struct, frozen=True):
    """All that decides the arithmetic, except rope. With Hugging Face's names where it has one."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    windows: tuple[int | None, ...]  # by layer
    experts: Experts | None
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False

    @property
    def parameters(self) -> int:
        width, q_size = self.hidden_size, self.num_attention_heads * self.head_dim
        qkv_size = q_size + 2 * self.num_key_value_heads * self.head_dim
        attention = (width + self.qkv_bias) * qkv_size + (q_size + self.output_bias) * width
        norms = 2 * width + 2 * self.head_dim * self.head_norms
        mlps = sum(self._mlp_rows(layer) for layer in range(self.num_hidden_layers))
        embeddings = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.num_hidden_layers * (attention + norms) + (mlps + embeddings + 1) * width

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim

    @property
    def products_per_token(self) -> int:
        """Multiplications in the layers' matrices."""
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        mlps = 0
        for experts in map(self.experts_in, range(self.num_hidden_layers)):
            mlps += 3 * (
                experts.chosen * experts.intermediate_size if experts else self.intermediate_size
            )
        return (self.num_hidden_layers * heads + mlps) * self.hidden_size

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def _mlp_rows(self, layer: int) -> int:
        if experts := self.experts_in(layer):
            return experts.count * (3 * experts.intermediate_size + 1)
        return 3 * self.intermediate_size


class ModelConfig(Struct, frozen=True):
    family: Family
    architecture: Architecture
    rope: Rope
    context: Size
    dtype: str

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ModelConfig":
        stored = checkpoint.json("config.json", required=True)
        try:
            family = find_family(without_nulls(stored))
            raw = _with_defaults(stored, family)
            refuse_other_values(raw, _FIXED | family.fixed)
            declared = field(raw, "max_position_embeddings", Size)
            rope = read_rope(raw, declared)
            context = rope.context(declared)
            dtype = field(raw, "dtype", str, field(raw, "torch_dtype", str, "float32"))
            if dtype == "float64":  # no kernel computes in it
                dtype = "float32"
            return cls(family, _read_shape(raw, family, context), rope, context, dtype)
        except ValueError as error:
            raise SetupError(f"{checkpoint.folder / 'config.json'}: {error}") from error

    def max_len(self, wanted: int | None) -> int:
        if wanted and wanted > self.context:
            raise SetupError(f"--max-model-len {wanted} exceeds the model's {self.context} tokens")
        return wanted or self.context


def _with_defaults(stored: Settings, family: Family) -> Settings:
    given = without_nulls(stored)
    given |= {name: stored[name] for name in (*_NULLABLE, *_SIZES) if name in stored}
    for name in family.ignored:
        given.pop(name, None)
    if given.get("hidden_act") == "swish":  # another name for the same function
        given["hidden_act"] = "silu"
    if "num_experts" in given:
        count = given["num_experts"]
        if given.setdefault("num_local_experts", count) != count:
            raise ValueError("num_experts and num_local_experts differ")
    return without_nulls(family.defaults | given)


def _read_shape(raw: Settings, family: Family, context: int) -> Architecture:
    heads, layers = field(raw, "num_attention_heads", Size), field(raw, "num_hidden_layers", Size)
    bias = field(raw, "attention_bias", bool, False)
    implied = {"num_key_value_heads": heads, "head_dim": field(raw, "hidden_size", Size) // heads}
    derived = {
        "qkv_bias": bias or family.qkv_bias,
        "output_bias": bias and not family.qkv_bias,
        "head_norms": family.head_norms,
        "windows": _read_windows(raw, family, layers, context),
        "experts": _read_experts(raw, layers) if family.experts else None,
    }
    shape = msgspec.convert(implied | raw | derived, Architecture)
    if heads % shape.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    if shape.head_dim % 2:
        raise ValueError("head_dim must be even")
    return shape


def _read_windows(raw: Settings, family: Family, layers: int, context: int) -> list[int | None]:
    window = None
    if "sliding_window" in raw and field(raw, "use_sliding_window", bool, True):
        window = field(raw, "sliding_window", Size)
    if family.windowed == "none" and window and window < context:
        raise ValueError(f"sliding_window is not supported for {family.architecture}")
    first = field(raw, "max_window_layers", Count) if family.windowed == "late" else 0
    sliding = [bool(window) and layer >= first for layer in range(layers)]

    if "layer_types" in raw:
        kinds = field(raw, "layer_types", list[Literal["full_attention", "sliding_attention"]])
        implied, sliding = sliding, [kind == "sliding_attention" for kind in kinds]
        if len(sliding) != layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if any(sliding) and not window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        if sliding != implied and not family.layer_types:
            raise ValueError(f"layer_types is not supported for {family.architecture}")
    # A window as long as the context hides nothing.
    return [window if slides and window and window < context else None for slides in sliding]


def _read_experts(raw: Settings, layers: int) -> Experts | None:
    count, chosen = field(raw, "num_local_experts", Count), field(raw, "num_experts_per_tok", Size)
    dense = field(raw, "mlp_only_layers", list[int], [])
    step = field(raw, "decoder_sparse_step", Size, 1)
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    if not count or not sparse:
        return None
    if chosen > count:
        raise ValueError(f"num_experts_per_tok exceeds the {count} experts")
    size = field(raw, "moe_intermediate_size", Size, field(raw, "intermediate_size", Size))
    return Experts(count, chosen, size, field(raw, "norm_topk_prob", bool), sparse)
