"""Small checkpoints whose every byte is fixed: no library's random numbers or defaults enter."""

import hashlib
import json

import numpy as np
import torch
from safetensors.torch import save_file

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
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


def save_fixed_model(folder, family="llama", sparse_layers=(0, 1), **settings):
    """`settings` go into config.json. `sparse_layers` are those with experts, if there are any."""
    config = {"architectures": [_ARCHITECTURES[family]], "model_type": family} | _CONFIG | settings
    tensors = {}
    for name, shape in _tensor_shapes(config, sparse_layers).items():
        values = fixed_values(name, *shape)
        values = (values * 32).floor() / 64 + 1 if "norm" in name else values / 4
        tensors[name] = values.to(getattr(torch, config["dtype"]))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_byte_tokenizer()))
    return folder


def _tensor_shapes(config, sparse_layers):
    family, width, head = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        "model.norm.weight": (width,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        own = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        for name, outputs in {"q": queries, "k": keys, "v": keys, "o": width}.items():
            own[f"self_attn.{name}_proj.weight"] = (outputs, queries if name == "o" else width)
            if config.get("attention_bias") or (family == "qwen2" and name != "o"):
                own[f"self_attn.{name}_proj.bias"] = (outputs,)
        if family.startswith("qwen3"):
            own |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
        own |= _mlp_shapes(config, is_sparse=layer in sparse_layers)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def _mlp_shapes(config, *, is_sparse):
    width, inner = config["hidden_size"], config["intermediate_size"]
    module, (gate, up, down) = "mlp", ("gate_proj", "up_proj", "down_proj")
    if config["model_type"] == "mixtral":
        module, (gate, up, down) = "block_sparse_moe", ("w1", "w3", "w2")
    shapes, prefixes = {}, [module]
    if is_sparse and (experts := config.get("num_local_experts")):
        shapes[f"{module}.gate.weight"] = (experts, width)
        prefixes = [f"{module}.experts.{expert}" for expert in range(experts)]
        inner = config.get("moe_intermediate_size", inner)
    for prefix in prefixes:
        shapes[f"{prefix}.{gate}.weight"] = shapes[f"{prefix}.{up}.weight"] = (inner, width)
        shapes[f"{prefix}.{down}.weight"] = (width, inner)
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
