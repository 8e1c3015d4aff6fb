"""`quant_method` compressed-tensors, as LLM Compressor writes it."""

from typing import NamedTuple

from kvbaton.kernels.formats import Encoding
from kvbaton.models.fields import Settings, Size, field
from kvbaton.models.quantization.fields import (
    choice,
    group_size,
    integer_encoding,
    refuse_if_set,
    section,
)
from kvbaton.models.quantization.rules import (
    ALL,
    Modules,
    Quantization,
    Rule,
    matching,
    within,
)
from kvbaton.models.quantization.scheme import MXFP8, Layout, Scheme, mxfp4, nvfp4

_UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_FP4_FORMATS = {
    "nvfp4-pack-quantized": nvfp4(Layout.PACKED_FP4),
    "mxfp4-pack-quantized": mxfp4(Layout.PACKED_FP4),
}
_FORMATS = (*_UNPACKED_FORMATS, "pack-quantized", *_FP4_FORMATS)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_EMBEDDING = within(["embed_tokens", "embeddings"])


class _Group(NamedTuple):
    targets: list[str]
    scheme: Scheme | None
    has_fp8_activations: bool


def read(settings: Settings) -> Quantization:
    refuse_if_set(settings, "transform_config", "moe_sparsity_config")
    try:  # sparse weights that are stored with their zeros are like any others
        choice(section(settings, "sparsity_config"), "format", ["dense"], "dense")
    except ValueError as error:
        raise ValueError(f"sparsity_config: {error}") from error

    groups = []
    config_groups = section(settings, "config_groups")
    for name in config_groups:
        try:
            groups.append(_read_group(section(config_groups, name), settings))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    ignored = _named(field(settings, "ignore", list[str], []))
    return Quantization(
        (Rule(ignored, None), *_rules(groups)),
        has_fp8_activations=any(group.has_fp8_activations for group in groups),
        kv_scales_for=_kv_scales_for(section(settings, "kv_cache_scheme")),
    )


def _rules(groups: list[_Group]) -> list[Rule]:
    """A module's name decides first, then the patterns in alphabetical order, then its class."""
    schemes = {target: group.scheme for group in groups for target in group.targets}
    rules = [
        Rule(Modules(frozenset(group.targets)), group.scheme)
        for group in reversed(groups)  # of two groups with the same target, the later one has it
    ]
    for target in sorted(schemes):
        if target.startswith("re:"):
            rules.append(Rule(_named([target]), schemes[target]))
    rules.append(Rule(_EMBEDDING, schemes.get("Embedding")))
    rules.append(Rule(ALL, schemes.get("Linear")))
    return rules


def _named(targets: list[str]) -> Modules:
    expressions = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
    return Modules(frozenset(targets), matching(expressions).patterns)


def _read_group(group: Settings, whole: Settings) -> _Group:
    targets = field(group, "targets", list[str])
    weights = section(group, "weights")
    if not weights:
        return _Group(targets, None, has_fp8_activations=False)
    storage = choice(group if "format" in group else whole, "format", _FORMATS, None)
    scheme = _read_scheme(weights, storage)
    return _Group(targets, scheme, _number_type(section(group, "input_activations")) == "FP8")


def _read_scheme(weights: Settings, storage: str) -> Scheme:
    rows_per_scale, size = _read_scale_extent(weights)
    is_symmetric = field(weights, "symmetric", bool, True)
    # The order "weight", or "static", was used only to round the weights, and leaves no trace.
    needs_g_idx = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    number_type = _number_type(weights)
    if number_type.startswith("INT") and storage not in _FP4_FORMATS:
        return Scheme(
            Layout.PACKED_INT if storage == "pack-quantized" else Layout.UNPACKED,
            integer_encoding(weights, "num_bits", 8),
            size,
            rows_per_scale,
            has_zero_points=not is_symmetric,
            needs_g_idx=needs_g_idx,
        )
    if not is_symmetric:
        raise ValueError(f"symmetric = false is not supported for {number_type} weights")
    if number_type == "FP8" and storage == "mxfp8-quantized" and size == MXFP8.group_size:
        return MXFP8
    if number_type == "FP8" and storage in _UNPACKED_FORMATS:
        return Scheme(Layout.UNPACKED, Encoding.E4M3, size, rows_per_scale, needs_g_idx=needs_g_idx)
    if number_type == "FP4" and storage in _FP4_FORMATS:
        scheme = _FP4_FORMATS[storage]
        if size != scheme.group_size:
            raise ValueError(f"group_size must be {scheme.group_size} for {scheme.label}")
        return scheme
    raise ValueError(f"{number_type} weights are not supported in the format {storage}")


def _read_scale_extent(weights: Settings) -> tuple[int | None, int | None]:
    """Returns how many rows and how many inputs share a scale. None means all."""
    size = group_size(weights, -1)
    implied = "tensor"
    if "group_size" in weights:
        implied = "group" if size else "channel"
    match choice(weights, "strategy", _STRATEGIES, implied):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "block":
            block = weights.get("block_structure")
            if isinstance(block, str):  # such as "128x128"
                sides = [int(side) if side.isdecimal() else side for side in block.split("x")]
                weights = weights | {"block_structure": sides}
            rows, inputs = field(weights, "block_structure", tuple[Size, Size])
            return rows, inputs
        case _:
            return 1, field(weights, "group_size", Size)


def _number_type(arguments: Settings) -> str:
    """Returns a name such as FP8 or INT4."""
    kind = choice(arguments, "type", ["int", "float"], "int")
    bits = field(arguments, "num_bits", int, 8)
    return f"FP{bits}" if kind == "float" else f"INT{bits}"


def _kv_scales_for(scheme: Settings) -> str | None:
    if not scheme or scheme.get("dynamic") is True:
        return None
    number_type = _number_type(scheme)
    return number_type if field(scheme, "symmetric", bool, True) else f"asymmetric {number_type}"
