"""One layer of the KV pool as the kernels see it, and how its numbers are stored and loaded."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.e4m3 import round_to_e4m3, widen_e4m3
from kvbaton.kernels.ops import CacheOp
from kvbaton.protocol.record import BLOCK_TOKENS

PAGE = tl.constexpr(BLOCK_TOKENS)  # in a kernel, BLOCK is the width of a tile


class LayerCache(NamedTuple):
    storage: Tensor  # an FP8 cache is uint8, since for Ampere Triton has no E4M3 type
    scales: Tensor | None  # of an FP8 cache
    dtype: torch.dtype  # of the keys and values in a tile, and so of the queries
    group: int
    num_groups: int

    @classmethod
    def of(cls, op: CacheOp[Tensor], device: Device) -> "LayerCache":
        storage = op.kv_cache
        if (op.kv_scales is not None) != (storage.dtype == torch.float8_e4m3fn):
            raise ValueError("an FP8 cache needs scales, and no other cache can have them")
        if op.kv_scales is None:
            return cls(storage, None, storage.dtype, op.cache_group, op.num_cache_groups)
        codes = storage.view(torch.uint8)
        scales = op.kv_scales.to(device.place).contiguous()
        return cls(codes, scales, torch.float16, op.cache_group, op.num_cache_groups)


@triton.jit
def saturate(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays


@triton.jit
def store_kv(
    out: tl.tensor, x: tl.tensor, inside: tl.tensor, scale: tl.tensor, LARGEST: tl.constexpr
) -> None:
    """With a `scale`, it stores the E4M3 codes of `x / scale`."""
    if scale is None:
        tl.store(out, saturate(x, LARGEST).to(out.dtype.element_ty), inside)
    else:
        tl.store(out, round_to_e4m3(tl.div_rn(x, scale)), inside)


@triton.jit
def load_kv(at: tl.tensor, written: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Returns 16-bit numbers, also from an FP8 cache, whose scales are left to the caller."""
    if at.dtype.element_ty == tl.uint8:
        values = widen_e4m3(tl.load(at, written, 0), HAS_FP8)
    else:
        values = tl.load(at, written, 0.0)
    return values
