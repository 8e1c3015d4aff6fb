"""Small checkpoints whose every byte is fixed: no library's random numbers or defaults enter."""

import hashlib
import json

import numpy as np
import torch
from safetensors.torch import save_file

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.kernels.ops import Matrix
from kvbaton.models.config import ModelConfig
from kvbaton.models.families import FAMILIES
from kvbaton.models.graph import weight_of
from kvbaton.models.symbols import ConvWeight

_CONFIG = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}


def fixed_values(name, *shape):
    """Multiples of 1/128 from -1 to 1, which every float type holds exactly."""
    data = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return torch.from_numpy(np.frombuffer(data, np.int8).astype(np.float32) / 128).view(shape)


def save_fixed_model(folder, family="llama", **settings):
    """`settings` go into config.json. The tensors are those that the family's graph names."""
    names = {"architectures": [FAMILIES[family].class_name], "model_type": family}
    config = names | _CONFIG | settings
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, shape in tensor_shapes(ModelConfig.read(Checkpoint(folder)).graph).items():
        values = fixed_values(name, *shape)
        values = (values * 32).floor() / 64 + 1 if "norm" in name else values / 4
        tensors[name] = values.to(getattr(torch, config["dtype"]))
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(_byte_tokenizer()))
    return folder


def tensor_shapes(graph):
    shapes = {}
    for parameter in graph.parameters:
        for part in weight_of(parameter).parts:
            shapes[part.name] = (part.tensor_rows,)
            if isinstance(parameter, Matrix):
                shapes[part.name] += (part.tensor_columns(parameter.num_inputs),)
            elif isinstance(parameter, ConvWeight):
                size = parameter.conv_size
                shapes[part.name] = (part.tensor_rows // size, 1, size)
    return shapes


def _byte_tokenizer():
    """BOS, EOS, and a token for each byte in GPT-2's spelling."""
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 324)]
    special = ["<s>", "</s>"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocab = {token: i for i, token in enumerate([*special, *map(chr, alphabet)])}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **flags} for token in special
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
