"""Attention of both kinds: one kernel rotates and writes KV, and then others read the cache."""

import torch
from torch import Tensor

from kvbaton.kernels.cuda import latent_attention, paged_attention
from kvbaton.kernels.cuda.attention_work import WorkLimits
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.kv_cache import LayerCache
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.partial_softmax import Parts
from kvbaton.kernels.cuda.write_kv import HeadNorms, rotate_and_write_kv
from kvbaton.kernels.cuda.write_latents import rotate_and_write_latents
from kvbaton.kernels.ops import Attention, LatentAttention, RmsNorm
from kvbaton.kernels.sparse_ops import SparseLatentAttention
from kvbaton.kv_layout import head_dim_of


@lower.register(Attention)
def _lower(op: Attention[Tensor], workspace: Workspace) -> Lowered:
    device = workspace.device
    cache = LayerCache.of(op, device)
    num_kv_heads = op.kv_cache.shape[1]
    head_dim = head_dim_of(op.kv_cache.shape)
    if op.kv_cache.stride(0) != num_kv_heads * op.kv_cache.stride(1):
        raise ValueError("the kernels need a block's KV heads to be evenly spaced over it")
    num_heads = op.out.shape[1] // head_dim
    group = num_heads // num_kv_heads  # the query heads of one KV head
    queries_shape = [len(op.qkv), num_kv_heads, group, head_dim]
    queries = workspace.scratch("queries", queries_shape, cache.dtype)
    limits = paged_attention.work_limits(num_kv_heads, group, head_dim)
    parts = _parts(workspace, limits, num_heads, head_dim)
    norms = HeadNorms(
        query=workspace.norm_on_device(op.query_norm),
        key=workspace.norm_on_device(op.key_norm),
        squares=op.head_squares,
    )
    sinks = workspace.vector_on_device(op.sinks)

    def launch(batch: DeviceBatch) -> None:
        rotate_and_write_kv(device, op.qkv, op.cos_sin, norms, queries, cache, batch)
        paged_attention.attend(
            device,
            queries,
            cache,
            parts,
            op.out,
            batch,
            window=op.window,
            scale=op.scale,
            sinks=sinks,
        )

    return Lowered(launch, work_limits=limits, num_cache_groups=op.num_cache_groups)


@lower.register(LatentAttention)
def _lower_dense_latent(op: LatentAttention[Tensor], workspace: Workspace) -> Lowered:
    return _lower_latent(op, workspace, chosen=None)


@lower.register(SparseLatentAttention)
def _lower_sparse_latent(op: SparseLatentAttention[Tensor], workspace: Workspace) -> Lowered:
    return _lower_latent(op, workspace, chosen=op.chosen)


def _lower_latent(
    op: LatentAttention[Tensor], workspace: Workspace, chosen: Tensor | None
) -> Lowered:
    device = workspace.device
    cache = LayerCache.of(op, device)
    norm = RmsNorm(op.norm.weight.to(device.place), op.norm.epsilon)
    latent_dim = len(norm.weight)
    num_heads = op.absorbed.shape[1] // latent_dim
    rotated_shape = [len(op.absorbed), num_heads, op.cos_sin.shape[1]]
    queries = latent_attention.Queries(
        absorbed=_room_for_absorbed(op, cache.dtype),
        rotated=workspace.scratch("rotated queries", rotated_shape, cache.dtype),
        scale=op.scale,
        position_scales=workspace.vector_on_device(op.position_scales),
        positions_per_scale=op.positions_per_scale,
        chosen=chosen,
    )
    limits = latent_attention.work_limits(device, queries)
    parts = _parts(workspace, limits, num_heads, latent_dim)

    def launch(batch: DeviceBatch) -> None:
        rotate_and_write_latents(device, op, norm, queries, cache, batch)
        latent_attention.attend(device, queries, cache, parts, op.out, batch)

    return Lowered(launch, work_limits=limits, num_cache_groups=op.num_cache_groups)


def _room_for_absorbed(op: LatentAttention[Tensor], dtype: torch.dtype) -> Tensor:
    """Queries that must be converted to `dtype` wait in `out`, each in the place of its result."""
    if op.absorbed.dtype == dtype:
        return op.absorbed
    if op.out.dtype.itemsize != dtype.itemsize:
        raise ValueError("the kernels need latent attention's results to be as wide as its keys")
    return op.out.view(dtype)


def _parts(workspace: Workspace, limits: WorkLimits, num_heads: int, size: int) -> Parts:
    return Parts(
        sums=workspace.scratch("part sums", [limits.max_parts, num_heads, size], torch.float32),
        scales=workspace.scratch("part scales", [limits.max_parts, num_heads, 2], torch.float32),
    )
