"""Attention: one kernel rotates and writes KV, and then the paged kernels read the cache."""

import torch
from torch import Tensor

from kvbaton.kernels.cuda import paged_attention
from kvbaton.kernels.cuda.attention_work import MAX_PARTS
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.write_kv import rotate_and_write_kv
from kvbaton.kernels.ops import Attention
from kvbaton.kv_layout import head_dim_of


@lower.register(Attention)
def _lower(op: Attention[Tensor], workspace: Workspace) -> Lowered:
    device = workspace.device
    kv_cache = op.kv_cache
    num_kv_heads = kv_cache.shape[1]
    head_dim = head_dim_of(kv_cache.shape)
    if kv_cache.stride(0) != num_kv_heads * kv_cache.stride(1):
        raise ValueError("the kernels need a block's KV heads to be evenly spaced over it")
    num_heads = op.out.shape[1] // head_dim
    group = num_heads // num_kv_heads  # the query heads of one KV head
    queries_shape = [len(op.qkv), num_kv_heads, group, head_dim]
    queries_dtype = kv_cache.dtype
    kv_scales = None
    if (op.kv_scales is not None) != (kv_cache.dtype == torch.float8_e4m3fn):
        raise ValueError("an FP8 cache needs scales, and no other cache can have them")
    if op.kv_scales is not None:
        queries_dtype = torch.float16  # to which keys and values are widened in the tile
        kv_scales = op.kv_scales.to(device.place).contiguous()
        kv_cache = kv_cache.view(torch.uint8)  # for Ampere, Triton has no E4M3 type
    queries = workspace.scratch("queries", queries_shape, queries_dtype)
    parts = paged_attention.Parts(
        sums=workspace.scratch("part sums", [MAX_PARTS, num_heads, head_dim], torch.float32),
        scales=workspace.scratch("part scales", [MAX_PARTS, num_heads, 2], torch.float32),
    )
    query_norm = workspace.norm_on_device(op.query_norm)
    key_norm = workspace.norm_on_device(op.key_norm)

    def launch(batch: DeviceBatch) -> None:
        rotate_and_write_kv(
            device, op.qkv, op.cos_sin, query_norm, key_norm, queries, kv_cache, kv_scales, batch
        )
        paged_attention.attend(
            device, queries, kv_cache, kv_scales, parts, op.out, op.window, batch
        )

    return Lowered(launch, tile_tokens=paged_attention.tile_tokens(group))
