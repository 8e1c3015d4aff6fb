"""`quant_method` gptq, as AutoGPTQ, GPTQModel and optimum write it."""

import re

from kvbaton.models.fields import Settings, field, refuse_other_values
from kvbaton.models.quantization.fields import (
    choice,
    group_size,
    integer_encoding,
    refuse_if_set,
    section,
)
from kvbaton.models.quantization.rules import (
    ALL,
    LM_HEAD,
    Modules,
    Quantization,
    Rule,
    matching,
    within,
)
from kvbaton.models.quantization.scheme import Layout, Scheme

_LAYOUTS = {"gptq": Layout.GPTQ, "gptq_v2": Layout.GPTQ_V2}


def read(settings: Settings) -> Quantization:
    scheme = _read_scheme(settings)
    rules = [] if field(settings, "lm_head", bool, False) else [Rule(LM_HEAD, None)]
    rules += _dynamic_rules(settings)
    rules.append(Rule(LM_HEAD, scheme))
    rules.append(Rule(_listed_modules(settings), scheme))
    return Quantization(tuple(rules))


def _listed_modules(settings: Settings) -> Modules:
    """The list names the modules of each step of quantising. Without it, all are quantised."""
    names: list[str] = []
    for step in field(settings, "modules_in_block_to_quantize", list[list[str] | str], []):
        names += [step] if isinstance(step, str) else step
    return within(map(re.escape, names)) if names else ALL


def _dynamic_rules(settings: Settings) -> list[Rule]:
    """A pattern after `-:` leaves modules unquantised. Any other gives them its own settings."""
    dynamic: Settings = field(settings, "dynamic", Settings, {})
    rules = []
    for pattern in dynamic:
        if pattern.startswith("-:"):
            rules.append(Rule(matching([pattern.removeprefix("-:")]), None))
            continue
        try:
            overrides = section(dynamic, pattern) if dynamic[pattern] else {}
            scheme = _read_scheme(settings | overrides)
        except ValueError as error:
            raise ValueError(f"dynamic rule {pattern!r}: {error}") from error
        rules.append(Rule(matching([pattern.removeprefix("+:")]), scheme))
    return rules


def _read_scheme(settings: Settings) -> Scheme:
    refuse_if_set(settings, "is_marlin_format", "adapter", "rotation")
    refuse_other_values(settings, {"pack_dtype": "int32"})
    format_key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    size = group_size(settings, 128)
    return Scheme(
        _LAYOUTS[choice(settings, format_key, _LAYOUTS, "gptq")],
        integer_encoding(settings, "bits"),
        size,
        scale_dtype="float16",
        # Stored zero points are right for either kind, so they count unless `sym` rules them out.
        has_zero_points=not field(settings, "sym", bool, False),
        needs_g_idx=size is not None and field(settings, "desc_act", bool, False),
    )
