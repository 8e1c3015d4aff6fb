"""Runs operations on any back end. The GPU's tests use it too, so it needs no C++ extension."""

import torch

from kvbaton.kernels.interface import Batch, Span
from kvbaton.protocol.record import blocks_for


def run(backend, ops, batch):
    backend.lower(ops).run(batch)


def rows_batch(rows, logits_indices=()):
    return Batch([0] * rows, [Span(0, rows, [0] * blocks_for(rows))], list(logits_indices))


def assert_same_bits(a, b):
    assert a.dtype == b.dtype
    assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
