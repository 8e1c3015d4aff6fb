"""What the kernel tests share."""

import functools

import pytest
import torch
from hypothesis import strategies as st

from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import blocks_for

every_isa = pytest.mark.parametrize("isa", instruction_sets())
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
seeds = st.integers(0, 2**31)
thread_counts = st.sampled_from([1, 2, 3, 5])
REFERENCE = ReferenceBackend()


@functools.cache
def cpu(isa, threads=1):
    return CpuBackend(threads, isa)


def run(backend, ops, batch):
    backend.lower(ops).run(batch)


def rows_batch(rows, logits_indices=()):
    return Batch([0] * rows, [Span(0, rows, [0] * blocks_for(rows))], list(logits_indices))


def assert_same_bits(a, b):
    assert a.dtype == b.dtype
    assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
