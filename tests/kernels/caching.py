"""Runs sequences through an operation that has a cache, in a pool that is full of NaN."""

import math

import torch

from kvbaton.kernels.interface import Batch, Span
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.running import run

LAYERS, LAYER = 3, 1


def run_cached(backend, make_ops, sequences, shape, dtype, random, options):
    """All in one step; or, with `random`, in shuffled chunks over shuffled blocks.

    `make_ops(rows, layer)` gives a step's operations. Returns their results and the cache.
    """
    kv_heads, vectors, size = shape
    needed = [blocks_for(len(rows)) for rows in sequences]
    order = list(range(sum(needed) + 1))
    if random:
        random.shuffle(order)
    tables = [[order.pop() for _ in range(count)] for count in needed]
    (stranger,) = order
    layout = (sum(needed) + 1, kv_heads, LAYERS, vectors, BLOCK_TOKENS * size)
    cache = torch.full(layout, math.nan, dtype=dtype)
    outputs = [[] for _ in sequences]
    while todo := [i for i, rows in enumerate(sequences) if len(outputs[i]) < len(rows)]:
        chosen = random.sample(todo, random.randint(1, len(todo))) if random else todo
        spans, inputs = [], []
        for i in chosen:
            start = len(outputs[i])
            left = len(sequences[i]) - start
            length = min(left, random.choice([1, 1, 2, 16, 37])) if random else left
            spans.append(Span(start, length, span_blocks(tables[i], stranger, start, options)))
            inputs.append(sequences[i][start : start + length])
        rows = torch.cat(inputs)
        operations = make_ops(rows, cache[:, :, LAYER])
        run(backend, operations, Batch([0] * len(rows), spans, []))
        results = operations[-1].out.split([span.length for span in spans])
        for i, result in zip(chosen, results, strict=True):
            outputs[i] += result
    cache = cache.float()
    assert cache[stranger].isnan().all(), "wrote to a stranger's block"
    assert cache[:, :, [0, 2]].isnan().all(), "wrote to another layer"
    used = [block for table in tables for block in table]
    return torch.stack([row for rows in outputs for row in rows]), cache[used, :, LAYER]


def span_blocks(table, stranger, start, options):
    """The other groups' blocks are a stranger's, and so are those that the window has left."""
    window = options.get("window") or math.inf
    num_freed = max(0, start + 1 - window) // BLOCK_TOKENS
    num_groups = options.get("num_cache_groups", 1)
    blocks = [stranger] * (len(table) * num_groups)
    blocks[options.get("cache_group", 0) :: num_groups] = [stranger] * num_freed + table[num_freed:]
    return blocks
