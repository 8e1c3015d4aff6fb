"""A small random checkpoint of each flagship, in the layout and weight format of its publisher."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import variants
from tests.support.families import nemotron, qwen_hybrids, sparse
from tests.support.flagships import FLAGSHIPS, SIDE_FILES
from tests.support.quantizing import quantize, save_dequantized
from tests.support.tiny_model import save_model

_GROUP = 32
# Packed rows hold whole groups. FP8 blocks of this size are partial in latent attention.
_SIZES = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64}
_FP8_BLOCKS = {"layout": "fp8-block", "block_size": _GROUP}
_EXTENTS = ("weight_block_size", "scale_fmt", "group_size")  # a small model has its own
_NVFP4 = {"layout": "modelopt-nvfp4", "kv_scales": "tensor"}
_MIXED = {"layout": "modelopt-mixed", "kv_scales": "tensor"}
_ONLY_EXPERTS = {"ignore": (r"^(?!.*\.experts\.)",)}

# Where a publisher lists modules by their layers' numbers, the small model has the same first
# layers. A delta net's keys and a Mamba-2's gates begin in the middle of blocks and groups.
_DELTA_NET = {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 48}
_QWEN_LAYERS = {
    **_DELTA_NET,
    "num_hidden_layers": 4,
    "layer_types": [qwen_hybrids.LINEAR] * 3 + [qwen_hybrids.FULL],
    "tie_word_embeddings": False,
}
_QWEN3_5_MOE = qwen_hybrids.QWEN3_5_MOE | _DELTA_NET
_MAMBA = {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 48}
_GLM_LAYERS = {
    "num_hidden_layers": 4,
    "indexer_types": ["full", "full", "full", "shared"],
    "mlp_layer_types": ["dense", "dense", "dense", "sparse"],
}


class Form(NamedTuple):
    flagship: str
    settings: dict  # of `save_model`
    quantization: dict | None = None  # arguments of `quantize`
    has_mtp_layer: bool = False


PUBLISHED = {
    "DeepSeek-V3": Form("DeepSeek-V3", variants.DEEPSEEK_V3, _FP8_BLOCKS, has_mtp_layer=True),
    "DeepSeek-V3.1": Form(
        "DeepSeek-V3", variants.DEEPSEEK_V3, _FP8_BLOCKS | {"layout": "fp8-block-ue8m0"}
    ),
    "Kimi-K2": Form("Kimi-K2", variants.MOONLIGHT | {"q_lora_rank": 36}, _FP8_BLOCKS),
    "Kimi-K2.5": Form(
        "Kimi-K2.5",
        variants.DEEPSEEK_V3,
        {"layout": "ct-int4", "group_size": _GROUP, **_ONLY_EXPERTS},
    ),
    "Mistral-Small-4": Form("Mistral-Small-4", variants.MISTRAL4, {"layout": "fp8-tensor"}),
    "GLM-4.5-FP8": Form(
        "GLM-4.5-FP8", variants.GLM4_MOE, {"layout": "ct-fp8-channel"}, has_mtp_layer=True
    ),
    "MiniMax-M2": Form("MiniMax-M2", variants.MINIMAX_M2, _FP8_BLOCKS),
    "gpt-oss": Form("gpt-oss-20b", variants.GPT_OSS, {"layout": "mxfp4"}),
    "gemma-3": Form("gemma-3-27b", variants.GEMMA3),
    "Qwen3.6-NVFP4": Form(
        "Qwen3.6-27B-NVFP4", qwen_hybrids.QWEN3_5 | _QWEN_LAYERS, _MIXED | {"lm_head": True}
    ),
    "Qwen3.5-MoE-FP8": Form("Qwen3.5-397B-A17B-FP8", _QWEN3_5_MOE, _FP8_BLOCKS),
    "Qwen3-Next-FP8": Form("Qwen3-Next-80B-A3B-FP8", qwen_hybrids.QWEN3_NEXT, _FP8_BLOCKS),
    "Nemotron-3-Super-NVFP4": Form(
        "Nemotron-3-Super-NVFP4",
        nemotron.LATENT_EXPERTS
        | _MAMBA
        | {"hybrid_override_pattern": "MEM*", "moe_latent_size": 48, "use_conv_bias": True},
        _MIXED | {"in_fp8": r"\.(in|out)_proj|shared", "ignore": (r"\.[qkvo]_proj", "latent")},
    ),
    "DeepSeek-V3.2": Form(
        "DeepSeek-V3.2",
        sparse.DEEPSEEK_V32,
        _FP8_BLOCKS | {"layout": "fp8-block-ue8m0"},
        has_mtp_layer=True,
    ),
    "GLM-5.2-FP8": Form("GLM-5.2-FP8", sparse.GLM_MOE_DSA, _FP8_BLOCKS, has_mtp_layer=True),
}
# Further formats of those families. Their kernels are the same, so only their loading is tested.
ALSO_PUBLISHED = {
    "Qwen3.5-MoE-GPTQ": Form(
        "Qwen3.5-35B-A3B-GPTQ-Int4",
        _QWEN3_5_MOE,
        {"layout": "gptq", "group_size": _GROUP, **_ONLY_EXPERTS},
    ),
    "Qwen3.5-MoE-NVFP4": Form(
        "Qwen3.5-397B-A17B-NVFP4", _QWEN3_5_MOE | _QWEN_LAYERS, _NVFP4 | _ONLY_EXPERTS
    ),
    "Nemotron-3-Nano-NVFP4": Form(
        "Nemotron-3-Nano-NVFP4",
        nemotron.NEMOTRON_H | _MAMBA | {"hybrid_override_pattern": "MEMEM*"},
        _NVFP4 | {"ignore": (r"layers\.[45]\.",)},
    ),
    "GLM-5.2-NVFP4": Form(
        "GLM-5.2-NVFP4", sparse.GLM_MOE_DSA | _GLM_LAYERS, _NVFP4 | _ONLY_EXPERTS
    ),
}


def save_published(folder, name):
    """Returns the checkpoint, and a plain one with the same weights, which transformers reads."""
    form = (PUBLISHED | ALSO_PUBLISHED)[name]
    source = save_model(folder / "source", **form.settings | _SIZES)
    published = folder / "published"
    if form.quantization:
        weights = quantize(source, published, **form.quantization)
        plain = save_dequantized(source, folder / "plain", weights)
    else:
        plain = source
        save_model(published, **form.settings | _SIZES)

    flagship = FLAGSHIPS[form.flagship]
    tensors = {
        key: each.clone() for key, each in load_file(published / "model.safetensors").items()
    }
    config = _config_like(flagship, json.loads((published / "config.json").read_text()))
    if form.has_mtp_layer:
        tensors |= _mtp_layer(tensors, config["num_hidden_layers"])
    if form.flagship == "Mistral-Small-4":
        tensors = {_in_mistrals_words(key): each for key, each in tensors.items()}
    if "text_config" in flagship:
        tensors = _in_wrapper(tensors, flagship["model_type"])
    if form.flagship.startswith(("Qwen3", "Nemotron-3-Super")):  # these name their MTP layers
        tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(4)
    save_file(tensors, published / "model.safetensors", {"format": "pt"})
    (published / "config.json").write_text(json.dumps(config))
    if form.flagship in SIDE_FILES:
        side_file = _side_file_like(SIDE_FILES[form.flagship], tensors)
        (published / "hf_quant_config.json").write_text(json.dumps(side_file))
    return published, plain


def _in_wrapper(tensors, model_type):
    """Qwen3.5 has the names of transformers 5, and the older wrappers those of transformers 4."""
    if model_type.startswith("qwen3_5"):
        others = ["model.visual.blocks.0.attn.qkv.weight"]
        start, prefix = r"^model\.", "model.language_model."
    else:
        others = ["vision_tower.encoder.layers.0.mlp.fc1.weight"]
        others.append("multi_modal_projector.linear_1.weight")
        start, prefix = "^", "language_model."
    text = {re.sub(start, prefix, key): each for key, each in tensors.items()}
    return text | {key: torch.ones(4, 4) for key in others}


def _side_file_like(real, tensors):
    """Leaves out the thousands of experts that the small model lacks."""
    settings = dict(real["quantization"])
    if layers := settings.get("quantized_layers"):
        present = (name for name in layers if f"{name}.weight" in tensors)
        settings["quantized_layers"] = {name: layers[name] for name in present}
    return {"quantization": settings}


def _config_like(flagship, small):
    """Gives the small model the flagship's names, wrapper and quantization_config."""
    real_text = flagship.get("text_config", flagship)
    written = small.pop("quantization_config", {})
    text = small | {"model_type": real_text["model_type"]}
    config = text
    if "text_config" in flagship:
        names = {name: flagship[name] for name in ("architectures", "model_type")}
        config = names | {"dtype": text.pop("dtype"), "eos_token_id": 1, "text_config": text}
    if not {"dtype", "torch_dtype"} & flagship.keys():
        dtype = config.pop("dtype")
        if "dtype" in real_text:
            text["dtype"] = dtype
    extents = {name: written[name] for name in _EXTENTS if name in written}
    for ours, theirs in ((config, flagship), (text, real_text)):
        if "quantization_config" in theirs:
            ours["quantization_config"] = theirs["quantization_config"] | extents
    return config


def _mtp_layer(tensors, index):
    """It is a decoder layer, quantised like the others, with some tensors of its own."""
    last, own = f"model.layers.{index - 1}.", f"model.layers.{index}."
    layer = {key.replace(last, own): each.clone() for key, each in tensors.items() if last in key}
    for module in ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.head"):
        layer[f"{own}{module}.weight"] = torch.ones(4)
    return layer


def _in_mistrals_words(name):
    name = re.sub(r"\.weight_scale$", ".weight_scale_inv", name)
    return name.replace(".input_scale", ".activation_scale")
