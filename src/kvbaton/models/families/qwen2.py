"""Qwen2 and 2.5: Llama's layers, with biases on queries, keys and values."""

from kvbaton.models.architecture import Architecture, ConfigReader, Windows
from kvbaton.models.families import llama
from kvbaton.models.family import Family
from kvbaton.models.fields import Count


def read_windows(config: ConfigReader) -> Windows:
    """The first `max_window_layers` layers see the whole context."""
    first_layer = config.get("max_window_layers", Count)
    return config.sliding_windows(first_layer=first_layer, follows_layer_types=True)


def read_architecture(config: ConfigReader) -> Architecture:
    return config.architecture(windows=read_windows(config), qkv_bias=True)


FAMILY = Family(
    class_name="Qwen2ForCausalLM",
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    read_architecture=read_architecture,
    forward=llama.forward,
)
