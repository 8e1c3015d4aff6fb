"""Loads the scales of an FP8 KV cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.executor.stored_tensor import FLOATS
from kvbaton.executor.tensors import StoredTensors
from kvbaton.models.config import ModelConfig
from kvbaton.models.quantization.rules import FP8_KV
from kvbaton.models.symbols import KvScales
from kvbaton.protocol.fingerprint import digest

# The names below an attention module, where `{0}` is k or v. The last has one scale for both.
_NAMES = (
    "{0}_scale",
    "{0}_proj.{0}_scale",
    "qkv_proj.{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)


class LoadedKvScales(NamedTuple):
    own: dict[KvScales, Tensor]  # float32 [keys or values, this rank's KV head]
    identity: dict[str, str]  # for the fingerprint; it covers all heads


def load_kv_scales(tensors: StoredTensors, config: ModelConfig, kv_heads: range) -> LoadedKvScales:
    """A checkpoint that has no scales gets ones, unless its config says that it has them.

    Raises a SetupError that names a scale which is missing, misshapen or not positive.
    """
    if config.kv_scales_for not in (None, FP8_KV):
        raise SetupError(
            f"--kv-dtype fp8 cannot use this checkpoint's KV scales, which its quantisation "
            f"config says are for {config.kv_scales_for}"
        )
    symbols = [op.kv_scales for op in config.graph.cache_ops if isinstance(op.kv_scales, KvScales)]
    num_heads = config.architecture.num_key_value_heads
    letters = "kk" if config.architecture.latent else "kv"  # a latent is both key and value
    modules = {layer: symbol.module for layer, symbol in enumerate(symbols) if symbol.module}
    places = [(module, letter) for module in modules.values() for letter in letters]
    scales = torch.ones(len(symbols), 2, num_heads)
    if config.kv_scales_for or any(_find(tensors, *place) for place in places):
        rows = [_read_scale(tensors, module, letter, num_heads) for module, letter in places]
        scales[list(modules)] = torch.stack(rows).view(-1, 2, num_heads)
    own = {
        symbol: layer[:, kv_heads.start : kv_heads.stop].clone()
        for symbol, layer in zip(symbols, scales, strict=True)
    }
    return LoadedKvScales(own, {"kv_scales": digest(scales.numpy().tobytes())})


def _find(tensors: StoredTensors, module: str, letter: str) -> str | None:
    names = (f"{module}.{name.format(letter)}" for name in _NAMES)
    return next((name for name in names if name in tensors), None)


def _read_scale(tensors: StoredTensors, module: str, letter: str, num_heads: int) -> Tensor:
    """The tensor has one scale, or one for each head."""
    name = _find(tensors, module, letter)
    if name is None:
        raise SetupError(
            f"the checkpoint has no tensor {module}.{letter}_scale, which --kv-dtype fp8 needs "
            "since the checkpoint was calibrated for an FP8 cache"
        )
    stored = tensors.find(name)
    is_per_head = stored is not None and math.prod(stored.shape) > 1
    scale = tensors.open(name, [num_heads if is_per_head else 1], FLOATS).whole().float()
    if not (scale.isfinite() & (scale > 0)).all():
        raise SetupError(f"the tensor {name} has a scale that is not finite and positive")
    return scale.expand(num_heads)
