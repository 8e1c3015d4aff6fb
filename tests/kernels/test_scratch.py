"""Attention's scratch space is what the memory plan counts, also while it grows."""

import subprocess
import sys

from kvbaton.models import memory_plan

THREADS, KEYS = 8, 65536
PROGRAM = f"""
import re, torch
from pathlib import Path
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import Attention

def peak_kib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

backend = CpuBackend({THREADS})
cache = backend.zeros([1, 1, 2, 16 * 16], torch.float16)
qkv, rotary, out = (backend.zeros([48, size], torch.float32) for size in (48, 16, 16))
program = backend.lower([Attention(qkv=qkv, cos_sin=rotary, kv_cache=cache, out=out)])
before = peak_kib()
for keys in ({KEYS * 3 // 4}, {KEYS}):
    program.run(Batch([0] * 48, [Span(keys - 48, 48, [0] * (keys // 16))], []))
print((peak_kib() - before) << 10)
"""


def test_attention_takes_the_memory_that_the_plan_gives_it():
    grown_bytes = int(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    planned_bytes = THREADS * KEYS * memory_plan._SCRATCH_BYTES_PER_KEY
    assert 0.7 * planned_bytes < grown_bytes < 1.2 * planned_bytes
