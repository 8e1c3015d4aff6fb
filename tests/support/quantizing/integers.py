"""Writes AWQ's and GPTQ's layouts. Their libraries do not install beside today's transformers."""

import re

import torch

from tests.support.quantizing.writer import Writer, activation_order, per_block, spread


def to_integers(weight, bits, group_size, *, symmetric):
    """Returns codes, float16 scales, zero points, and the weights that they stand for."""
    weight, largest_code = weight.float(), 2**bits - 1
    high = per_block(torch.amax, weight, 1, group_size).clamp(min=0)
    low = per_block(torch.amin, weight, 1, group_size).clamp(max=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / largest_code).clamp(min=1e-5).half()
    if symmetric:
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    else:
        zeros = (-low / scales).round().clamp(0, largest_code).long()
    all_scales, all_zeros = (spread(each, weight.shape, 1, group_size) for each in (scales, zeros))
    codes = ((weight / all_scales).round() + all_zeros).clamp(0, largest_code)
    return codes.long(), scales, zeros, (codes - all_zeros) * all_scales


def to_words(values, bits, order=None):
    """Packs the last dimension into int32. Place i of a word, from the lowest, gets `order[i]`."""
    values = values.unflatten(-1, (-1, 32 // bits))
    if order:
        values = values[..., order]
    return (values << torch.arange(0, 32, bits)).sum(-1).int()


class Awq(Writer):
    side_file = "quant_config.json"

    def quantize(self, module, weight):
        size, order = self.options.group_size, [0, 2, 4, 6, 1, 3, 5, 7]
        codes, scales, zeros, values = to_integers(weight, 4, size, symmetric=False)
        qweight, qzeros = to_words(codes.T, 4, order), to_words(zeros.T, 4, order)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values

    def config(self, ignored):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.options.group_size,
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": [name for name in ignored if name != "lm_head"] or None,
        }

    def side_config(self, ignored):
        size = self.options.group_size
        return {"zero_point": True, "q_group_size": size, "w_bit": 4, "version": "GEMM"}


class Gptq(Writer):
    side_file = "quantize_config.json"

    def __init__(
        self, options, bits=4, sym=True, desc_act=False, per_channel=False, checkpoint_format="gptq"
    ):
        super().__init__(options)
        self._bits, self._sym, self._desc_act = bits, sym, desc_act
        self._group_size = -1 if per_channel else options.group_size
        self._format = checkpoint_format

    def quantize(self, module, weight):
        bits, num_inputs = self._bits, weight.shape[1]
        size = num_inputs if self._group_size == -1 else self._group_size
        order = activation_order(module, num_inputs) if self._desc_act else torch.arange(num_inputs)
        codes, scales, zeros, values = to_integers(
            weight[:, order], bits, size, symmetric=self._sym
        )
        places = order.argsort()
        tensors = {
            "qweight": to_words(codes[:, places], bits).T,
            "qzeros": to_words(zeros.T - 1 if self._format == "gptq" else zeros.T, bits),
            "scales": scales.T,
            "g_idx": (places // size).int(),
        }
        return tensors, values[:, places]

    def config(self, ignored):
        skipped = {f"-:{re.escape(name)}$": {} for name in ignored if name != "lm_head"}
        return {
            "quant_method": "gptq",
            "bits": self._bits,
            "group_size": self._group_size,
            "desc_act": self._desc_act,
            "sym": self._sym,
            "lm_head": self.options.lm_head,
            "checkpoint_format": self._format,
            "pack_dtype": "int32",
            "dynamic": skipped or None,
        }
