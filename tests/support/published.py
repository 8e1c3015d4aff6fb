"""A small random checkpoint of each flagship, in the layout and weight format of its publisher."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import variants
from tests.support.flagships import FLAGSHIPS
from tests.support.quantizing import quantize, save_dequantized
from tests.support.tiny_model import save_model

_GROUP = 32
# Packed rows hold whole groups. FP8 blocks of this size are partial in latent attention.
_SIZES = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64}
_FP8_BLOCKS = {"layout": "fp8-block", "block_size": _GROUP}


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
        {"layout": "ct-int4", "group_size": _GROUP, "ignore": (r"^(?!.*\.experts\.)",)},
    ),
    "Mistral-Small-4": Form("Mistral-Small-4", variants.MISTRAL4, {"layout": "fp8-tensor"}),
    "GLM-4.5-FP8": Form(
        "GLM-4.5-FP8", variants.GLM4_MOE, {"layout": "ct-fp8-channel"}, has_mtp_layer=True
    ),
    "MiniMax-M2": Form("MiniMax-M2", variants.MINIMAX_M2, _FP8_BLOCKS),
    "gpt-oss": Form("gpt-oss-20b", variants.GPT_OSS, {"layout": "mxfp4"}),
    "gemma-3": Form("gemma-3-27b", variants.GEMMA3),
}


def save_published(folder, name):
    """Returns the checkpoint, and a plain one with the same weights, which transformers reads."""
    form = PUBLISHED[name]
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
        tensors = {f"language_model.{key}": each for key, each in tensors.items()}
        tensors["vision_tower.encoder.layers.0.mlp.fc1.weight"] = torch.ones(4, 4)
        tensors["multi_modal_projector.linear_1.weight"] = torch.ones(4, 4)
    save_file(tensors, published / "model.safetensors", {"format": "pt"})
    (published / "config.json").write_text(json.dumps(config))
    return published, plain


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
        del config["dtype"]
    extents = {
        name: written[name] for name in ("weight_block_size", "scale_fmt") if name in written
    }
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
