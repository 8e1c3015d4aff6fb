"""`quant_method` awq, as AutoAWQ and GPTQModel write it."""

from kvbaton.kernels.formats import Encoding
from kvbaton.models.fields import Settings, field, refuse_other_values
from kvbaton.models.quantization.fields import choice, group_size, unconverted_modules
from kvbaton.models.quantization.rules import ALL, LM_HEAD, Quantization, Rule
from kvbaton.models.quantization.scheme import Layout, Scheme

_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def read(settings: Settings) -> Quantization:
    settings = {_OLDER_NAMES.get(name, name): value for name, value in settings.items()}
    refuse_other_values(settings, {"bits": 4, "pack_dtype": "int32"})
    for name in ("version", "format", "checkpoint_format"):
        choice(settings, name, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend = 'llm-awq' is not supported, since it has a packing of its own")
    scheme = Scheme(
        Layout.AWQ,
        Encoding.UINT4,
        group_size(settings, 128),
        scale_dtype="float16",
        has_zero_points=field(settings, "zero_point", bool, True),
    )
    unconverted = Rule(unconverted_modules(settings), None)
    return Quantization((unconverted, Rule(LM_HEAD, None), Rule(ALL, scheme)))
