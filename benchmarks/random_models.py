"""Checkpoints in the shapes of well-known models, with random weights: nothing to download.

`python -m benchmarks.random_models FOLDER [NAME ...]` writes those of FEW_LAYERS. All take 35 GB.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import string
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from benchmarks.quantizers import (
    FP8_LAYOUTS,
    MXFP4_LAYOUT,
    to_fp8_blocks,
    to_fp8_channels,
    to_mxfp4_experts,
)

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
_DEEPSEEK: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_GLM_5: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 32768,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 16,  # of 256, which take 19 GB in each layer
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
# A few real-sized layers of large models, for `published_checkpoint`. With their own vocabulary,
# the head would take as long as the layers.
FEW_LAYERS: dict[str, dict[str, Any]] = {
    "DeepSeek-V3-2-layers": _DEEPSEEK
    | {
        "vocab_size": 32768,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 2,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "n_routed_experts": 32,  # of 256, which take 11 GB in each layer
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 163840,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 40.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
    "Moonlight-16B-A3B-4-layers": _DEEPSEEK
    | {
        "vocab_size": 32768,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1408,
        "routed_scaling_factor": 2.446,
        "max_position_embeddings": 8192,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
    },
    "gpt-oss-20b-4-layers": {  # gpt-oss-120b has the same layers with 128 experts
        "model_type": "gpt_oss",
        "vocab_size": 32768,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
    },
    "Qwen3.5-35B-A3B-4-layers": {  # three gated delta nets, and one layer of attention
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 32768,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 32,  # of 256
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "Nemotron-3-Nano-4-layers": {
        "model_type": "nemotron_h",
        "vocab_size": 32768,
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEM*",  # Mamba-2, experts, Mamba-2 and attention
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "n_routed_experts": 32,  # of 128
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262144,
    },
    "Nemotron-3-Nano-4B-3-layers": {  # it has no experts, which vLLM lacks for Nemotron on a CPU
        "model_type": "nemotron_h",
        "vocab_size": 32768,
        "hidden_size": 3136,
        "intermediate_size": 12544,
        "hybrid_override_pattern": "M*-",
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 96,
        "mamba_head_dim": 80,
        "ssm_state_size": 128,
        "n_groups": 8,
        "max_position_embeddings": 262144,
    },
    "GLM-5-1-layer": _GLM_5 | {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "GLM-5-3-layers": _GLM_5
    | {
        "num_hidden_layers": 3,
        "mlp_layer_types": ["dense", "dense", "sparse"],
        "indexer_types": ["full", "full", "shared"],  # as GLM-5.2 shares them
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
_CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
_SHRUNK_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size")


def checkpoint(name: str, parent: Path, device: str = "cuda", **changes: Any) -> Path:
    """Made on `device`, unless `parent` has it already. `changes` are made to the shape."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder, shape = parent / name, (SHAPES | FEW_LAYERS | {"tiny": _TINY})[name] | changes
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


def tiny_checkpoint(parent: Path, **changes: Any) -> Path:
    """Returns a model that takes almost no time, and has a chat template."""
    folder = checkpoint("tiny", parent, "cpu", **changes)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _CHAT_TEMPLATE}))
    return folder


def add_layers_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `layers_of` reads."""
    parser.add_argument("--layers", type=Path, help="a folder that keeps the random checkpoints")
    parser.add_argument(
        "--shrink", action="store_true", help="use narrow layers, whose figures mean nothing"
    )


@contextlib.contextmanager
def layers_of(name: str, given: argparse.Namespace) -> Iterator[Path]:
    """Gives one of FEW_LAYERS in 16 bits. Only a real-sized one is kept, in `--layers`."""
    with tempfile.TemporaryDirectory() as scratch:
        if given.shrink:
            widths = {key: 128 for key in _SHRUNK_WIDTHS if key in FEW_LAYERS[name]}
            yield checkpoint(name, Path(scratch), "cpu", **widths)
        else:
            yield checkpoint(name, given.layers or Path(scratch), "cpu")


def published_checkpoint(name: str, parent: Path, device: str = "cuda", **changes: Any) -> Path:
    """Returns one of FEW_LAYERS in its publisher's format. `checkpoint` has its 16-bit source."""
    source = checkpoint(name, parent, device, **changes)
    if name.startswith(("DeepSeek", "Qwen3.5", "GLM-5")):
        return fp8_checkpoint(source, "fp8-block", device)
    if name.startswith("gpt-oss"):
        return _quantized(source, "mxfp4", MXFP4_LAYOUT, to_mxfp4_experts, device)
    return source


def fp8_checkpoint(source: Path, layout: str, device: str = "cuda") -> Path:
    """Quantises a checkpoint's projections into a folder beside it, unless that exists already."""
    quantize = to_fp8_blocks if layout == "fp8-block" else to_fp8_channels
    return _quantized(source, layout, FP8_LAYOUTS[layout], quantize, device)


def _quantized(
    source: Path,
    layout: str,
    quantization_config: dict[str, Any],
    quantize: Callable[[dict[str, Tensor]], None],
    device: str,
) -> Path:
    folder = source.with_name(f"{source.name}-{layout}")
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(exist_ok=True)
    weight_map: dict[str, str] = {}
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path, device)
        quantize(tensors)
        save_file(tensors, folder / path.name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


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


if __name__ == "__main__":
    for each in sys.argv[2:] or FEW_LAYERS:
        print(published_checkpoint(each, Path(sys.argv[1]), "cpu"))
