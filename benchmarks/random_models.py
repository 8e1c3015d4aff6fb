"""Checkpoints in the shapes of well-known models, with random weights: nothing to download."""

import itertools
import json
import shutil
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "Qwen3-30B-A3B-8-layers": {  # of 48, which would take minutes to write
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
# For benchmarks in which only the requests matter.
_TINY: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 30000,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}
_FP8_BLOCK = 128
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
# Each layout's `quantization_config`: DeepSeek's, and compressed-tensors' FP8_DYNAMIC.
FP8_LAYOUTS: dict[str, dict[str, Any]] = {
    "fp8-block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK],
    },
    "fp8-channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", r"re:.*\.mlp\.gate$"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def checkpoint(name: str, parent: Path, device: str = "cuda", **changes: Any) -> Path:
    """Made on `device`, unless `parent` has it already. `changes` are made to the shape."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder, shape = parent / name, (SHAPES | {"tiny": _TINY})[name] | changes
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        with torch.device(device):
            config = AutoConfig.for_model(**shape, eos_token_id=0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        model.save_pretrained(folder, max_shard_size="2GB")
        del model
        torch.cuda.empty_cache()
        (folder / "tokenizer_config.json").write_text(json.dumps({}))
        _tokenizer(shape["vocab_size"]).save(str(folder / "tokenizer.json"))
    return folder


def fp8_checkpoint(source: Path, layout: str, device: str = "cuda") -> Path:
    """Quantises a checkpoint's projections into a folder beside it, unless that exists already."""
    folder = source.with_name(f"{source.name}-{layout}")
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(exist_ok=True)
    weight_map: dict[str, str] = {}
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path, device)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name].float()
            if layout == "fp8-block":
                tensors[name], tensors[f"{name}_scale_inv"] = _to_fp8_blocks(weight)
            else:
                tensors[name], tensors[f"{name}_scale"] = _to_fp8_channels(weight)
        save_file(tensors, folder / path.name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = FP8_LAYOUTS[layout]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _to_fp8_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes and scales. Both sides of the matrix must be whole blocks."""
    blocks = weight.unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
    scales = blocks.abs().amax((1, 3)) / _FP8_MAX
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return codes.view(weight.shape), scales


def _to_fp8_channels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes and scales. compressed-tensors keeps scales in the model's own type."""
    scales = (weight.abs().amax(1, keepdim=True) / _FP8_MAX).bfloat16()
    return (weight / scales).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scales


def _tokenizer(size: int) -> Tokenizer:
    """Every byte, so that a grammar can use it, and then short words."""
    words = (
        "".join(w) for n in (2, 3, 4) for w in itertools.product(string.ascii_lowercase, repeat=n)
    )
    vocab = itertools.chain(["</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(vocab, range(size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer
