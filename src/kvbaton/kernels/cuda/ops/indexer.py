"""The indexer of sparse attention: kernels write its keys, score them, and choose the best.

All scores of a long prompt's chunk would take gigabytes. So the rows go in rounds, each with as
many as fit into one buffer at the longest possible context. The rounds depend on no row's position,
so one CUDA graph serves every batch of its size.
"""

import dataclasses

import torch
from torch import Tensor

from kvbaton.kernels.cuda import top_k
from kvbaton.kernels.cuda.batch import DeviceBatch
from kvbaton.kernels.cuda.index_scores import IndexQueries, score_keys
from kvbaton.kernels.cuda.kv_cache import LayerCache
from kvbaton.kernels.cuda.lowering import Lowered, Workspace, lower
from kvbaton.kernels.cuda.write_index_keys import rotate_and_write_index_keys
from kvbaton.kernels.sparse_ops import MAX_GPU_SCORES, Indexer


@lower.register(Indexer)
def _lower(op: Indexer[Tensor], workspace: Workspace) -> Lowered:
    device = workspace.device
    op = dataclasses.replace(
        op, norm_weight=op.norm_weight.to(device.place), norm_bias=op.norm_bias.to(device.place)
    )
    cache = LayerCache.of(op, device)
    rotated_shape = [len(op.queries), op.head_weights.shape[1], op.key.shape[1]]
    rotated = workspace.scratch("index queries", rotated_shape, cache.dtype)
    all_scores = workspace.scratch("index scores", [MAX_GPU_SCORES], torch.float32)
    counts = workspace.scratch("top-k counts", top_k.COUNTS_SHAPE, torch.int32)
    k = op.out.shape[1]

    def launch(batch: DeviceBatch) -> None:
        rotate_and_write_index_keys(device, op, rotated, cache, batch)
        if batch.max_context <= k:
            return
        all_queries = IndexQueries(rotated, op.head_weights, batch.positions, batch.table_offsets)
        rows_per_round = min(len(all_scores) // batch.max_context, top_k.MAX_PROGRAMS)
        for first_row in range(0, batch.num_rows, rows_per_round):
            num_rows = min(rows_per_round, batch.num_rows - first_row)
            rows = slice(first_row, first_row + num_rows)
            queries = all_queries.of_rows(rows)
            scores = all_scores[: num_rows * batch.max_context].view(num_rows, -1)
            score_keys(device, queries, cache, batch.block_tables, scores, top_k=k)
            # A full round has enough rows to fill the GPU, and fewer launches keep a graph small.
            spread = num_rows < rows_per_round
            top_k.select_top_k(
                device, scores, queries.positions, counts, op.out[rows], spread=spread
            )

    return Lowered(launch, num_cache_groups=op.num_cache_groups)
