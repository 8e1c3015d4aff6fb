"""Writes the FP8 and FP4 layouts of DeepSeek, AutoFP8, Meta, ModelOpt and transformers."""

import re

import torch

from tests.support.quantizing.writer import Writer, per_block, spread

_FP8 = torch.float8_e4m3fn
_FP8_MAX, _FP4_MAX = 448.0, 6.0
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_INPUT_SCALE = 0.05


def to_fp8(weight, rows, inputs, *, powers_of_two=False):
    """Returns the codes, each block's float32 scale, and the weights that they stand for."""
    weight = weight.float()
    scales = per_block(torch.amax, weight.abs(), rows, inputs).clamp(min=1e-10) / _FP8_MAX
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    of_weights = spread(scales, weight.shape, rows, inputs)
    codes = (weight / of_weights).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)
    return codes, scales, codes.float() * of_weights


def to_fp4(weight, scales):
    """Returns two codes to a byte, and the weights that they stand for."""
    of_weights = spread(scales, weight.shape, 1, weight.shape[1] // scales.shape[1])
    midpoints = (_FP4_MAGNITUDES[1:] + _FP4_MAGNITUDES[:-1]) / 2
    magnitudes = torch.bucketize(weight.abs() / of_weights, midpoints)
    codes = (magnitudes + 8 * (weight < 0)).to(torch.uint8)
    values = _FP4_MAGNITUDES[magnitudes] * weight.sign()
    return codes[:, 0::2] | codes[:, 1::2] << 4, values * of_weights


def fuse_experts(tensors, endings):
    """Stacks each layer's experts as transformers does. `endings` maps kinds to names' endings."""
    words = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    fused, by_name = {}, {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)", name)
        if not match:
            fused[name] = tensor
            continue
        experts, number, word, kind = match.groups()
        word = words.get(word, word)
        matrix = "down_proj" if word == "down_proj" else "gate_up_proj"
        parts = by_name.setdefault(f"{experts}.{matrix}{endings[kind]}", {})
        parts.setdefault(int(number), {})[word] = tensor
    for name, parts in by_name.items():
        rows = [[each[word] for word in sorted(each)] for _, each in sorted(parts.items())]
        fused[name] = torch.stack([torch.cat(each) for each in rows])
    return fused


class Fp8(Writer):
    """`scales` is "block" or "ue8m0" as DeepSeek has them, or "tensor" as AutoFP8 has."""

    def __init__(self, options, scales):
        super().__init__(options)
        self._scales = scales

    def quantize(self, module, weight):
        if self._scales == "tensor":
            codes, scale, values = to_fp8(weight, *weight.shape)
            scales = {"weight_scale": scale.view(()), "input_scale": torch.tensor(_INPUT_SCALE)}
            return {"weight": codes, **scales}, values
        size, is_ue8m0 = self.options.block_size, self._scales == "ue8m0"
        codes, scales, values = to_fp8(weight, size, size, powers_of_two=is_ue8m0)
        scales = scales.to(torch.float8_e8m0fnu) if is_ue8m0 else scales
        return {"weight": codes, "weight_scale_inv": scales}, values

    def config(self, ignored):
        if self._scales == "tensor":
            settings = {"activation_scheme": "static", "ignored_layers": ignored}
        else:
            settings = {
                "activation_scheme": "dynamic",
                "fmt": "e4m3",
                "weight_block_size": [self.options.block_size] * 2,
                "modules_to_not_convert": ignored,
            }
        if self._scales == "ue8m0":
            settings["scale_fmt"] = "ue8m0"
        if self.options.kv_scales:
            settings["kv_cache_scheme"] = "static"
        return {"quant_method": "fp8", **settings}


class Fbgemm(Writer):
    def quantize(self, module, weight):
        codes, scales, values = to_fp8(weight, 1, weight.shape[1])
        return {"weight": codes, "weight_scale": scales}, values

    def config(self, ignored):
        return {
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": ignored,
        }


class ModelOpt(Writer):
    kv_scale_name = "{0}_proj.{0}_scale"
    side_file = "hf_quant_config.json"

    def __init__(self, options, algorithm):
        super().__init__(options)
        self._algorithm = algorithm

    def quantize(self, module, weight):
        input_scale = {"input_scale": torch.tensor(_INPUT_SCALE)}
        match self._algorithm:
            case "FP8":
                codes, scale, values = to_fp8(weight, *weight.shape)
                return {"weight": codes, "weight_scale": scale.view(()), **input_scale}, values
            case "FP8_PER_CHANNEL_PER_TOKEN":
                codes, scales, values = to_fp8(weight, 1, weight.shape[1])
                return {"weight": codes, "weight_scale": scales[:, 0]}, values
            case "FP8_PB_WO":
                size = self.options.block_size
                codes, scales, values = to_fp8(weight, size, size)
                return {"weight": codes, "weight_scale": scales[:, None, :, None]}, values
        weight = weight.float()
        global_scale = weight.abs().max() / (_FP4_MAX * _FP8_MAX)
        scales = per_block(torch.amax, weight.abs(), 1, 16) / _FP4_MAX / global_scale
        scales = scales.clamp(2**-9, _FP8_MAX).to(_FP8)
        codes, values = to_fp4(weight, scales.float() * global_scale)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}
        return tensors | input_scale, values

    def config(self, ignored):
        side = self.side_config(ignored)
        settings = {
            "quant_method": "modelopt",
            "quant_algo": self._algorithm,
            "ignore": ignored,
            "producer": side["producer"],
        }
        if group_size := side["quantization"].get("group_size"):
            settings["group_size"] = group_size
        if self.options.kv_scales:
            settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return settings

    def side_config(self, ignored):
        settings = {
            "quant_algo": self._algorithm,
            "kv_cache_quant_algo": "FP8" if self.options.kv_scales else None,
            "exclude_modules": ignored,
        }
        if group_size := {"NVFP4": 16, "FP8_PB_WO": self.options.block_size}.get(self._algorithm):
            settings["group_size"] = group_size
        return {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": settings}


class MixedModelOpt(ModelOpt):
    """Its config names each module's algorithm."""

    def __init__(self, options):
        super().__init__(options, "MIXED_PRECISION")
        self._layers = {}

    def quantize(self, module, weight):
        algorithm = "FP8" if re.search(self.options.in_fp8, module) else "NVFP4"
        self._layers[module] = {"quant_algo": algorithm}
        return ModelOpt(self.options, algorithm).quantize(module, weight)

    def config(self, ignored):
        return super().config(ignored) | {"quantized_layers": self._layers}

    def side_config(self, ignored):
        side = super().side_config(ignored)
        side["quantization"]["quantized_layers"] = self._layers
        return side


class Mxfp4Experts(Writer):
    def takes(self, module):
        return ".experts." in module

    def quantize(self, module, weight):
        weight = weight.float()
        largest = per_block(torch.amax, weight.abs(), 1, 32).clamp(min=1e-30)
        exponents = (largest / _FP4_MAX).log2().ceil()
        codes, values = to_fp4(weight, exponents.exp2())
        scales = (exponents + 127).to(torch.uint8)
        return {"blocks": codes.view(len(weight), -1, 16), "scales": scales}, values

    def finish(self, tensors):
        return fuse_experts(tensors, {"blocks": "_blocks", "scales": "_scales", "weight": ""})

    def config(self, ignored):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ignored}
