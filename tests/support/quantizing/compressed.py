"""Writes compressed-tensors' layouts with that library, which also dequantises them.

It takes seconds to import, so only the layouts that need it do so.
"""

import torch

from tests.support.quantizing.writer import Writer, activation_order, per_block


class CompressedTensors(Writer):
    """`preset` is one of the library's schemes, and `changes` are made to its `weights`."""

    def __init__(self, options, preset, *, targets=("Linear",), actorder=False, **changes):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

        super().__init__(options)
        targets = [*targets, "Embedding"] if options.embedding else list(targets)
        self.scheme = preset_name_to_scheme(preset, targets)
        weights = self.scheme.weights.model_dump() | changes
        if weights["type"] == "int":
            weights["group_size"] = options.group_size if weights["strategy"] == "group" else None
        if weights["strategy"] == "block":
            weights["block_structure"] = [options.block_size] * 2
        self.scheme.weights = QuantizationArgs(**weights)
        self.scheme.format = infer_module_format(torch.nn.Linear, self.scheme).value
        self._compressor = BaseCompressor.get_value_from_registry(self.scheme.format)
        self._actorder = actorder

    def quantize(self, module, weight):
        if self._actorder:
            return self._quantize_reordered(module, weight)
        return self._quantize(weight)

    def config(self, ignored):
        return _config([self.scheme], ignored, self.options, actorder=self._actorder)

    def _quantize(self, weight):
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        arguments = self.scheme.weights
        block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        if arguments.strategy == "tensor":
            low, high = weight.min().view(1), weight.max().view(1)
        else:
            low, high = per_block(torch.amin, weight, *block), per_block(torch.amax, weight, *block)
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scales = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        state["weight_scale"], state["weight_zero_point"] = scales
        tensors = self._compressor.compress(state, self.scheme)
        values = self._dequantize(tensors, weight.shape)
        activations = self.scheme.input_activations
        if activations and activations.dynamic is not True:
            kind = "input_global_scale" if activations.dynamic == "local" else "input_scale"
            tensors[kind] = torch.ones(1)
        return tensors, values

    def _dequantize(self, tensors, shape):
        """The library computes in the type of the scales, or in bfloat16 for FP4 and MXFP8."""
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import dequantize

        scales = tensors["weight_scale"]
        scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
        if self.scheme.weights.type == "int":
            state = tensors | {"weight_scale": scales}
            return self._compressor.decompress(state, self.scheme)["weight"]
        codes = tensors.get("weight")
        if codes is None:
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *shape, dtype=torch.float32)
        global_scale = tensors.get("weight_global_scale")
        return dequantize(codes, scales, args=self.scheme.weights, global_scale=global_scale)

    def _quantize_reordered(self, module, weight):
        """The library no longer writes `weight_g_idx`, but many published checkpoints have it."""
        from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

        bits, order = self.scheme.weights.num_bits, activation_order(module, weight.shape[1])
        tensors, values = self._quantize(weight[:, order])
        places = order.argsort()
        codes = unpack_from_int32(tensors["weight_packed"], bits, weight.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, places], bits)
        tensors["weight_g_idx"] = (places // self.options.group_size).int()
        return tensors, values[:, places]


class Mixed(Writer):
    """Attention is FP8, and all else INT4."""

    def __init__(self, options):
        super().__init__(options)
        self._attention = CompressedTensors(options, "FP8_DYNAMIC", targets=["re:.*self_attn.*"])
        self._others = CompressedTensors(options, "W4A16")

    def quantize(self, module, weight):
        return (self._attention if "self_attn" in module else self._others).quantize(module, weight)

    def config(self, ignored):
        return _config([self._others.scheme, self._attention.scheme], ignored, self.options)


def _config(schemes, ignored, options, *, actorder=False):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig

    kv_cache_scheme = None
    if options.kv_scales:
        strategy = "attn_head" if options.kv_scales == "head" else "tensor"
        kv_cache_scheme = QuantizationArgs(type="float", strategy=strategy)
    config = QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=schemes[0].format if len(schemes) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=ignored,
        kv_cache_scheme=kv_cache_scheme,
    ).model_dump(mode="json")
    if actorder:
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return config | {"sparsity_config": {}, "transform_config": {}}
