"""What the writers of all layouts have in common."""

import zlib
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Options:
    group_size: int = 64  # for grouped integers
    block_size: int = 128  # for FP8 blocks
    ignore: tuple[str, ...] = ()  # modules in whose names these expressions are found stay 16-bit
    # With modelopt-mixed, the modules in whose names this is found are FP8, and the others NVFP4.
    in_fp8: str = "attn"
    lm_head: bool = False  # quantise the head too, even a tied one
    embedding: bool = False  # and the embedding
    kv_scales: str | None = None  # "tensor" or "head"; see `kv_scales_of`
    side_file: bool = False  # describe it in ModelOpt's, GPTQ's or AWQ's file, not in config.json


class Writer:
    """Writes one layout.

    `quantize(module, weight)` returns a module's tensors by the last words of their names, and the
    float32 weights that they stand for. `config(ignored)` returns the quantization_config.
    """

    kv_scale_name = "{0}_scale"

    def __init__(self, options):
        self.options = options

    def takes(self, module):
        return True

    def finish(self, tensors):
        return tensors

    def side_config(self, ignored):
        return self.config(ignored)


def per_block(reduce, weight, rows, inputs):
    """Applies torch.amax or torch.amin to each block. The last ones may be partial."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    return reduce(padded.view(len(padded) // rows, rows, -1, inputs), (1, 3))


def spread(values, shape, rows, inputs):
    """Repeats each block's value for all of its weights."""
    values = values.float().repeat_interleave(rows, 0).repeat_interleave(inputs, 1)
    return values[: shape[0], : shape[1]]


def activation_order(module, num_inputs):
    """Returns a fixed shuffle. As in GPTQ, modules that read the same input have the same one."""
    parent, _, word = module.rpartition(".")
    source = word if word in ("o_proj", "down_proj", "w2") else "shared"
    generator = torch.Generator().manual_seed(zlib.crc32(f"{parent}.{source}".encode()))
    return torch.randperm(num_inputs, generator=generator)
