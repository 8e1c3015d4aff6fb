"""`quant_method` fp8, as DeepSeek, Qwen and AutoFP8 write it, and Meta's fbgemm_fp8."""

from kvbaton.models.fields import Settings, Size, field, refuse_other_values
from kvbaton.models.quantization.fields import choice, unconverted_modules
from kvbaton.models.quantization.rules import ALL, FP8_KV, LM_HEAD, Quantization, Rule
from kvbaton.models.quantization.scheme import FP8_PER_CHANNEL, FP8_PER_TENSOR, Scheme, fp8_blocks


def read(settings: Settings) -> Quantization:
    choice(settings, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    choice(settings, "scale_fmt", ["float", "ue8m0"], "float")
    choice(settings, "activation_scheme", ["dynamic", "static"], "dynamic")
    refuse_other_values(settings, {"expert_dtype": "fp8", "store_dtype": "fp8"})
    scheme = FP8_PER_TENSOR
    if "weight_block_size" in settings:
        rows, inputs = field(settings, "weight_block_size", tuple[Size, Size])
        scheme = fp8_blocks(rows, inputs)
    return Quantization(
        _rules(settings, scheme),
        has_fp8_activations=True,
        kv_scales_for=FP8_KV if settings.get("kv_cache_scheme") == "static" else None,
    )


def read_fbgemm(settings: Settings) -> Quantization:
    return Quantization(_rules(settings, FP8_PER_CHANNEL), has_fp8_activations=True)


def _rules(settings: Settings, scheme: Scheme) -> tuple[Rule, ...]:
    return Rule(unconverted_modules(settings), None), Rule(LM_HEAD, None), Rule(ALL, scheme)
