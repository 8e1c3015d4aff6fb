"""What the tests of the CPU's kernels share."""

import functools

import pytest
import torch
from hypothesis import strategies as st

from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.ops import GEGLU, SWIGLU, Glu
from kvbaton.kernels.reference.backend import ReferenceBackend

every_isa = pytest.mark.parametrize("isa", instruction_sets())
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
glus = st.sampled_from([SWIGLU, GEGLU, Glu(alpha=1.702, up_offset=1.0, limit=0.7)])
seeds = st.integers(0, 2**31)
thread_counts = st.sampled_from([1, 2, 3, 5])
REFERENCE = ReferenceBackend()


@functools.cache
def cpu(isa, threads=1, narrow=False):
    return CpuBackend(threads, isa, narrow=narrow)
