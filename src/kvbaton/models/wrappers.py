"""Finds the text model in the config.json of a multimodal model."""

from kvbaton.models.fields import Settings, field, without_nulls

# The `model_type` of a text_config that names none, by its wrapper's.
_DEFAULT_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "kimi_k25": "deepseek_v3",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_GENERATING_CLASSES = ("ForConditionalGeneration", "ForCausalLM", "Model")


def is_wrapper(stored: Settings) -> bool:
    """Some text models keep a text_config beside their own settings, and are no wrappers."""
    return stored.get("text_config") is not None and "num_hidden_layers" not in stored


def text_settings(stored: Settings) -> Settings:
    """Returns the text model's settings, with those that its wrapper decides for it.

    Raises a ValueError for a wrapper that generates no text.
    """
    if not is_wrapper(stored):
        return stored
    wrapper = without_nulls(stored)
    class_names = field(wrapper, "architectures", list[str], [])
    if class_names and not any(name.endswith(_GENERATING_CLASSES) for name in class_names):
        raise ValueError(f"the architecture {', '.join(class_names)} is not supported")
    wrapper_type = field(wrapper, "model_type", str, "")
    text: Settings = field(wrapper, "text_config", Settings)
    text["model_type"] = text.get("model_type") or _DEFAULT_TEXT_TYPES.get(wrapper_type)
    if dtype := wrapper.get("dtype", wrapper.get("torch_dtype")):
        text["dtype"] = dtype
    # Releases of transformers differ in which of the two they ask. A stored head overrules both.
    if field(wrapper, "tie_word_embeddings", bool, False):
        text["tie_word_embeddings"] = True
    for name in ("quantization_config", "compression_config"):
        if name in wrapper:
            text[name] = wrapper[name]
    return text


def wrapped_names(module: str) -> tuple[str, str]:
    """Returns a text model's module as a wrapper names it, in transformers 4 and in 5."""
    return f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
