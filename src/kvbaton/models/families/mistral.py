"""Mistral: Llama's layers, with a sliding window."""

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.families import llama
from kvbaton.models.family import Family

SIZES = llama.FAMILY.defaults | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}


def read_architecture(config: ConfigReader) -> Architecture:
    return config.architecture(windows=config.sliding_windows(follows_layer_types=True))


FAMILY = Family(
    class_name="MistralForCausalLM",
    defaults=SIZES | {"sliding_window": 4096},
    fixed={"attention_bias": False},
    ignored=("use_sliding_window",),
    read_architecture=read_architecture,
    forward=llama.forward,
)
