"""Quantises a 16-bit checkpoint into each publisher's layout, by rounding to the nearest code.

Nothing here uses kvbaton's readers, so the weights that `quantize` returns are an oracle for them.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantizing.compressed import CompressedTensors, Mixed
from tests.support.quantizing.floats import Fbgemm, Fp8, MixedModelOpt, ModelOpt, Mxfp4Experts
from tests.support.quantizing.integers import Awq, Gptq
from tests.support.quantizing.writer import Options

_WRITERS = {
    "fp8-block": partial(Fp8, scales="block"),
    "fp8-block-ue8m0": partial(Fp8, scales="ue8m0"),
    "fp8-tensor": partial(Fp8, scales="tensor"),
    "fbgemm-fp8": Fbgemm,
    "ct-fp8-tensor": partial(CompressedTensors, preset="FP8"),
    "ct-fp8-channel": partial(CompressedTensors, preset="FP8_DYNAMIC"),
    "ct-fp8-block": partial(CompressedTensors, preset="FP8_BLOCK"),
    "ct-mxfp8": partial(CompressedTensors, preset="MXFP8"),
    "ct-int8": partial(CompressedTensors, preset="W8A8"),
    "ct-int8-asym": partial(CompressedTensors, preset="W8A8", symmetric=False),
    "ct-int8-packed": partial(CompressedTensors, preset="W8A16"),
    "ct-int4": partial(CompressedTensors, preset="W4A16"),
    "ct-int4-channel": partial(CompressedTensors, preset="W4A16", strategy="channel"),
    "ct-int4-asym": partial(CompressedTensors, preset="W4A16_ASYM"),
    "ct-int4-actorder": partial(CompressedTensors, preset="W4A16", actorder=True),
    "ct-nvfp4": partial(CompressedTensors, preset="NVFP4"),
    "ct-mxfp4": partial(CompressedTensors, preset="MXFP4A16"),
    "ct-mixed": Mixed,
    "modelopt-fp8": partial(ModelOpt, algorithm="FP8"),
    "modelopt-fp8-channel": partial(ModelOpt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": partial(ModelOpt, algorithm="FP8_PB_WO"),
    "modelopt-nvfp4": partial(ModelOpt, algorithm="NVFP4"),
    "modelopt-mixed": MixedModelOpt,
    "mxfp4": Mxfp4Experts,
    "awq": Awq,
    "gptq": Gptq,
    "gptq-asym": partial(Gptq, sym=False),
    "gptq-v2-asym": partial(Gptq, sym=False, checkpoint_format="gptq_v2"),
    "gptq-channel": partial(Gptq, per_channel=True),
    "gptq-desc-act": partial(Gptq, desc_act=True),
    "gptq-int8": partial(Gptq, bits=8),
    "gptq-int8-asym": partial(Gptq, bits=8, sym=False),
}
LAYOUTS = tuple(_WRITERS)
DENSE_LAYOUTS = tuple(name for name in LAYOUTS if name != "mxfp4")  # that one needs experts

# Publishers leave out routers, an indexer's `weights_proj`, and a delta net's small projections.
_MATRIX = re.compile(
    r".*\.layers\..*\.((?!weights_)\w+_proj(_with_mqa|_qkvz?|_z)?|w[123]|wq_b|wk)\.weight"
)
_ATTENTION = re.compile(r"(?P<module>.*\.layers\.(?P<layer>\d+)\.\w+)\.o_proj\.weight")
_FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
_EMBEDDING = "model.embed_tokens"


def quantize(source_folder, out_folder, layout, **options):
    """Writes a whole checkpoint, and returns its weights as float32, under the source's names.

    `options` are the fields of Options. `save_dequantized` makes the result a checkpoint too.
    """
    source_folder, out_folder = Path(source_folder), Path(out_folder)
    options = Options(**options)
    writer = _WRITERS[layout](options)
    config = json.loads((source_folder / "config.json").read_text())
    source = {}
    for path in sorted(source_folder.glob("*.safetensors")):
        source |= load_file(path)
    if options.lm_head:
        source.setdefault("lm_head.weight", source[f"{_EMBEDDING}.weight"].clone())

    stored, dequantized = {}, {}
    ignored = [] if options.lm_head else ["lm_head"]
    for name, tensor in source.items():
        module = name.removesuffix(".weight")
        if _FUSED_EXPERTS.fullmatch(name):
            is_transposed = config["model_type"] == "gpt_oss"
            tensors, dequantized[name] = _quantize_fused(writer, name, tensor, is_transposed)
            stored |= tensors
            continue
        if _is_wanted(name, options) and writer.takes(module):
            tensors, dequantized[name] = writer.quantize(module, tensor)
            stored |= {f"{module}.{kind}": each for kind, each in tensors.items()}
            continue
        stored[name], dequantized[name] = tensor, tensor.float()
        if tensor.ndim == 2 and module not in (_EMBEDDING, "lm_head"):
            ignored.append(module)
    if options.kv_scales:
        stored |= _stored_kv_scales(source, config, options.kv_scales, writer.kv_scale_name)

    _copy_small_files(source_folder, out_folder)
    stored = {name: each.contiguous() for name, each in writer.finish(stored).items()}
    save_file(stored, out_folder / "model.safetensors", {"format": "pt"})
    settings = writer.config(ignored)
    if options.side_file:
        (out_folder / writer.side_file).write_text(
            json.dumps(writer.side_config(ignored), indent=2)
        )
    else:
        config["quantization_config"] = settings
    (out_folder / "config.json").write_text(json.dumps(config, indent=2))
    return dequantized


def save_dequantized(source_folder, out_folder, weights):
    """Saves what `quantize` returned as a float32 checkpoint, for transformers or kvbaton."""
    source_folder, out_folder = Path(source_folder), Path(out_folder)
    _copy_small_files(source_folder, out_folder)
    config = json.loads((source_folder / "config.json").read_text())
    config.pop("torch_dtype", None)
    config["dtype"] = "float32"
    if "lm_head.weight" in weights:
        config["tie_word_embeddings"] = False
    (out_folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = {name: each.contiguous() for name, each in weights.items()}
    save_file(weights, out_folder / "model.safetensors", {"format": "pt"})
    return out_folder


def kv_scales_of(layer, num_kv_heads, strategy):
    """Returns the [keys or values, KV head] that the option `kv_scales` stores for a layer.

    They are not calibrated, but differ from each other, and cover values of up to about 100.
    """
    heads = torch.arange(num_kv_heads) if strategy == "head" else torch.zeros(num_kv_heads)
    return (torch.tensor([[15.0], [19.0]]) + layer % 8 + 2 * heads) / 64


def _quantize_fused(writer, name, matrices, is_transposed):
    """Each expert's matrix is quantised by itself. gpt-oss stores them as [input, output]."""
    endings = {
        "weight": "",
        "weight_scale": "_scale_inv",
        "weight_scale_inv": "_scale_inv",
        "input_scale": "_activation_scale",
        "blocks": "_blocks",
        "scales": "_scales",
    }
    matrices = matrices.mT.contiguous() if is_transposed else matrices
    results = [writer.quantize(name, each) for each in matrices]
    tensors = {}
    for kind in results[0][0]:
        stacked = torch.stack([of_expert[kind] for of_expert, _ in results])
        tensors[name + endings[kind]] = (
            stacked[:, None, None] if kind == "weight_scale" else stacked
        )
    values = torch.stack([values for _, values in results])
    return tensors, values.mT if is_transposed else values


def _is_wanted(name, options):
    module = name.removesuffix(".weight")
    if any(re.search(pattern, module) for pattern in options.ignore):
        return False
    optional = {"lm_head": options.lm_head, _EMBEDDING: options.embedding}
    return optional.get(module, bool(_MATRIX.fullmatch(name)))


def _stored_kv_scales(source, config, strategy, name_pattern):
    tensors = {}
    for attention in filter(None, map(_ATTENTION.fullmatch, source)):
        scales = kv_scales_of(int(attention["layer"]), config["num_key_value_heads"], strategy)
        for letter, values in zip("kv", scales, strict=True):
            name = f"{attention['module']}.{name_pattern.format(letter)}"
            tensors[name] = (values.view(-1, 1, 1) if strategy == "head" else values[0]).clone()
    return tensors


def _copy_small_files(source_folder, out_folder):
    out_folder.mkdir(parents=True, exist_ok=True)
    for path in source_folder.iterdir():
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, out_folder / path.name)
