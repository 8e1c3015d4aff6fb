"""NVIDIA's Model Optimizer, which writes the same settings to config.json and to a side file."""

import dataclasses
import re
from collections import defaultdict

from kvbaton.models.fields import Settings, Size, field, refuse_other_values
from kvbaton.models.quantization.fields import choice, from_wildcards, section
from kvbaton.models.quantization.rules import ALL, Modules, Quantization, Rule, within
from kvbaton.models.quantization.scheme import (
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    MXFP8,
    Layout,
    Scheme,
    fp8_blocks,
    nvfp4,
)

_SCHEMES = {
    "fp8": FP8_PER_TENSOR,
    "fp8_per_channel_per_token": FP8_PER_CHANNEL,
    "fp8_pb_wo": fp8_blocks(128, 128),
    "mxfp8": MXFP8,
    "nvfp4": nvfp4(Layout.MODELOPT_FP4),
    "w4a16_nvfp4": nvfp4(Layout.MODELOPT_FP4),
}
_WITH_FP8_ACTIVATIONS = {"fp8", "fp8_per_channel_per_token", "mxfp8"}
_MIXED = "mixed_precision"
SIDE_FILE = "hf_quant_config.json"


def with_layers_of(settings: Settings, side_file: Settings) -> Settings:
    """Older releases list the layers of a mixed checkpoint only in the side file."""
    layers = section(side_file, "quantization").get("quantized_layers")
    if not layers:
        return settings
    return {"quantized_layers": layers} | settings


def read(settings: Settings) -> Quantization:
    settings = section(settings, "quantization") or settings
    kv_cache = _kv_cache_type(settings)
    # These two types have the scales of an FP8 cache. ModelOpt also declares them for a cache that
    # it did not calibrate, and then stores none, so they promise nothing.
    kv_scales_for = None if kv_cache in ("FP8", "NVFP4") else kv_cache
    if kv_cache and "quant_algo" not in settings:
        return Quantization((), kv_scales_for=kv_scales_for)

    rules = [Rule(_excluded_modules(settings), None)]
    if choice(settings, "quant_algo", [*_SCHEMES, _MIXED], None) == _MIXED:
        layers = field(settings, "quantized_layers", Settings)
        settings_by_layer = {name: section(layers, name) for name in layers}
        rules += _mixed_rules(settings_by_layer)
        algorithms = {_algorithm(each) for each in settings_by_layer.values()}
    else:
        rules.append(Rule(ALL, _read_scheme(settings)))
        algorithms = {_algorithm(settings)}
    has_fp8_activations = not algorithms.isdisjoint(_WITH_FP8_ACTIVATIONS)
    return Quantization(tuple(rules), has_fp8_activations, kv_scales_for)


def _algorithm(settings: Settings) -> str:
    return choice(settings, "quant_algo", _SCHEMES, None)


def _read_scheme(settings: Settings) -> Scheme:
    algorithm = _algorithm(settings)
    if algorithm == "fp8_pb_wo":
        size = field(settings, "group_size", Size, 128)
        return fp8_blocks(size, size)
    scheme = _SCHEMES[algorithm]
    if scheme.group_size:
        refuse_other_values(settings, {"group_size": scheme.group_size})
    return scheme


def _mixed_rules(settings_by_layer: dict[str, Settings]) -> list[Rule]:
    """A name is that of a module, or of all the experts of a layer."""
    names_by_scheme = defaultdict(list)
    for name, settings in settings_by_layer.items():
        names_by_scheme[_read_scheme(settings)].append(name)
    rules = []
    for scheme, names in names_by_scheme.items():
        experts = within(re.escape(name) for name in names if name.endswith(".experts"))
        rules.append(Rule(dataclasses.replace(experts, names=frozenset(names)), scheme))
    return rules


def _excluded_modules(settings: Settings) -> Modules:
    """The first releases wrote no list, and left only the head unquantised."""
    key = "exclude_modules" if "exclude_modules" in settings else "ignore"
    # A last `*` stands for the modules inside, so `model.layers.1*` does not mean layer 10.
    entries = [entry.removesuffix("*") for entry in field(settings, key, list[str], ["lm_head"])]
    return within(map(from_wildcards, entries))


def _kv_cache_type(settings: Settings) -> str | None:
    declared = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(declared, dict):
        is_fp8 = (declared.get("type"), declared.get("num_bits")) == ("float", 8)
        return "FP8" if is_fp8 else str(declared)
    if declared == "static":  # as AutoFP8 says it
        return "FP8"
    if not declared or str(declared).lower() == "none":
        return None
    return str(declared).upper()
