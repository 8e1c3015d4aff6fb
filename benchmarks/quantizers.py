"""Quantises the tensors of a random checkpoint, in the layouts that large models are published in.

Each function changes a file's tensors in place. They run on a GPU too, where the tests' writers
would take too long.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.kernels.formats import E2M1_VALUES

# Publishers leave an indexer's `weights_proj` in 16 bits, and a delta net's small projections too.
_PROJECTION = re.compile(r".*\.((?!weights_)\w+_proj(_with_mqa|_qkv|_z)?|wq_b|wk)\.weight")
_MXFP4_GROUP = 32
_E8M0_BIAS = 127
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
        "modules_to_not_convert": ["in_proj_a", "in_proj_b"],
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
MXFP4_LAYOUT: dict[str, Any] = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def to_fp8_blocks(tensors: dict[str, Tensor]) -> None:
    for name in _projections(tensors):
        num_rows, num_inputs = tensors[name].shape
        padding = [0, -num_inputs % _FP8_BLOCK, 0, -num_rows % _FP8_BLOCK]
        padded = functional.pad(tensors[name].float(), padding)
        blocks = padded.unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
        scales = blocks.abs().amax((1, 3)) / _FP8_MAX
        codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
        tensors[name] = codes.view(padded.shape)[:num_rows, :num_inputs].contiguous()
        tensors[f"{name}_scale_inv"] = scales


def to_fp8_channels(tensors: dict[str, Tensor]) -> None:
    """compressed-tensors keeps scales in the model's own type."""
    for name in _projections(tensors):
        weight = tensors[name].float()
        scales = (weight.abs().amax(1, keepdim=True) / _FP8_MAX).bfloat16()
        tensors[name] = (weight / scales).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scales


def to_mxfp4_experts(tensors: dict[str, Tensor]) -> None:
    """gpt-oss's 16-bit experts are [expert, input, output], and its blocks have outputs first."""
    for name in [name for name in tensors if name.endswith((".gate_up_proj", ".down_proj"))]:
        blocks, scales = zip(*(_to_mxfp4(expert.T) for expert in tensors.pop(name)), strict=True)
        tensors[f"{name}_blocks"] = torch.stack(blocks)
        tensors[f"{name}_scales"] = torch.stack(scales)


def _projections(tensors: dict[str, Tensor]) -> list[str]:
    return list(filter(_PROJECTION.fullmatch, tensors))


def _to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = torch.tensor(E2M1_VALUES[:8], device=weight.device)
    groups = weight.float().contiguous().unflatten(1, (-1, _MXFP4_GROUP))
    exponents = (groups.abs().amax(2) / magnitudes[-1]).log2().ceil().clamp(min=-_E8M0_BIAS)
    scaled = groups / exponents.exp2()[:, :, None]
    nearest = torch.bucketize(scaled.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    codes = torch.where(scaled < 0, nearest + 8, nearest).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + _E8M0_BIAS).to(torch.uint8)
