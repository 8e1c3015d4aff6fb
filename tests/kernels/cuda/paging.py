"""Runs sequences through attention in given steps, in a pool that is full of NaN."""

import itertools
import math
import random

import torch

from kvbaton.kernels.cuda.attention_work import SEGMENT_KEYS
from kvbaton.kernels.interface import Batch, Span
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.caching import LAYER, LAYERS, span_blocks
from tests.kernels.cuda.devices import on


def run_steps(backend, make_ops, sequences, steps, shape, dtype, options):
    """Each step maps some of the sequences to the lengths of their next chunks.

    `make_ops(max_rows, layer)` gives the operations, and a function that loads a step's rows into
    their inputs. Returns their results and the cache.
    """
    kv_heads, vectors, size = shape
    needed = [blocks_for(len(rows)) for rows in sequences]
    order = random.Random(len(steps)).sample(range(sum(needed) + 1), sum(needed) + 1)
    tables = [[order.pop() for _ in range(count)] for count in needed]
    (stranger,) = order
    layout = (sum(needed) + 1, kv_heads, LAYERS, vectors, BLOCK_TOKENS * size)
    cache = on(backend, torch.full(layout, math.nan), dtype)
    operations, load = make_ops(max(sum(step.values()) for step in steps), cache[:, :, LAYER])
    program, out = backend.lower(operations), operations[-1].out
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for step in steps:
        rows = torch.cat([sequences[i][done[i] : done[i] + n] for i, n in step.items()])
        load(rows)
        out.fill_(math.nan if out.is_floating_point() else -1)
        spans = [
            Span(done[i], n, span_blocks(tables[i], stranger, done[i], options))
            for i, n in step.items()
        ]
        program.run(Batch([0] * len(rows), spans, [], sequence_keys=list(step)))
        for i, chunk in zip(step, out[: len(rows)].split(list(step.values())), strict=True):
            outputs[i].append(chunk.to("cpu", torch.float32, copy=True))
            done[i] += len(chunk)
    assert done == [len(rows) for rows in sequences]
    cache = cache.cpu()
    assert cache[stranger].isnan().all(), "wrote to a stranger's block"
    assert cache[:, :, [0, 2]].isnan().all(), "wrote to another layer"
    held = cache[[block for table in tables for block in table], :, LAYER]
    return torch.cat([chunk for chunks in outputs for chunk in chunks]), held


def at_once(sequences):
    return [{i: len(rows) for i, rows in enumerate(sequences)}]


def in_pieces(sequences, seed):
    """Decodes stand at the segments' edges and at each sequence's end."""
    rng, cuts, s = random.Random(seed), [], SEGMENT_KEYS
    for length in map(len, sequences):
        edges = {0, s - 1, s, s + 1, 2 * s, 2 * s + 1, length - 1, *rng.choices(range(length), k=2)}
        edges = sorted({edge for edge in edges if edge < length} | {length})
        cuts.append([b - a for a, b in itertools.pairwise(edges)])
    steps = []
    while left := [i for i, chunks in enumerate(cuts) if chunks]:
        steps.append({i: cuts[i].pop(0) for i in rng.sample(left, rng.randint(1, len(left)))})
    return steps
