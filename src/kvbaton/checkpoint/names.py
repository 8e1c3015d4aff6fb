"""The several ways in which checkpoints and adapters spell the name of one tensor or module."""

import re

_MIXTRAL_WORDS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# What may come before the decoder's own modules, also in a multimodal wrapper.
_PREFIX = re.compile(r"^(?:(?:model|language_model|text_model|backbone)\.)+")
_VISION_MODULES = {
    *("vision_tower", "vision_model", "visual"),
    *("multi_modal_projector", "mm_projector", "connector", "image_newline"),
}


def key_of(name: str) -> str:
    """Returns the same key for every spelling of a name."""
    words = _PREFIX.sub("", name).split(".")
    return ".".join(_MIXTRAL_WORDS.get(word, word) for word in words)


def is_in_vision_tower(key: str) -> bool:
    return key.partition(".")[0] in _VISION_MODULES
