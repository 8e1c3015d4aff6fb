"""The start-up check of bfloat16 matrix multiplication, and the choice of its kernel.

`csrc/pairs.h` defines the arithmetic. AVX512-BF16 has an instruction for it, and every processor
can get the same bits from float32 FMAs. Which is faster depends on the processor.
"""

import functools
import logging
import time
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import SetupError
from kvbaton.kernels.cpu import _native
from kvbaton.protocol.record import blocks_for

log = logging.getLogger(__name__)

_TIMED_SHAPE = (48, 256)  # rows and inputs, which fit in a core's own cache
_TIMED_RUNS = 9


class _Case(NamedTuple):
    rule: str
    inputs: list[float]
    weights: list[float]
    product: float


_BIG = 2.0**30  # adding 1 does not change it
_CASES = (
    _Case("the odd input comes first", [_BIG, 0, 1, -_BIG], [1, 1, 1, 1], 1),
    _Case("the sum is rounded after each input", [_BIG, 0, -_BIG, 1], [1, 1, 1, 1], 0),
    _Case("a tie is rounded down to even", [1 + 2**-8], [1], 1),
    _Case("a tie is rounded up to even", [1 + 3 * 2**-8], [1], 1 + 2**-6),
    _Case("a subnormal input is zero", [2**-126 - 2**-149], [2.0**100], 0),
    _Case("a subnormal weight is zero", [2.0**100], [2**-127], 0),
    _Case("a subnormal sum is zero", [2**-63, 2**-64], [2**-63, 2**-63], 2**-126),
    _Case("a product is not rounded by itself", [2**-64, 2**-63], [2**-63, 2**-63], 3 * 2**-127),
)


@functools.cache
def choose_kernel(isa: str) -> _native.Dtype:
    """Returns the faster of the kernels that pass the check, or raises SetupError if none does."""
    device = _native.Device(isa, 1, None)
    emulated, native = _native.Dtype.emulated_pairs, _native.Dtype.pairs
    if rule := broken_rule(device, emulated):
        raise SetupError(
            f"this processor's bfloat16 products break the rule that {rule}; "
            "use --activation-dtype float32"
        )
    if not device.has_pairs():
        return emulated
    if rule := broken_rule(device, native):
        log.warning("AVX512-BF16 is not used, since here it breaks the rule that %s", rule)
        return emulated
    return min(native, emulated, key=functools.partial(_best_time_s, device))


def broken_rule(device: _native.Device, kernel: _native.Dtype) -> str | None:
    for case in _CASES:
        x = torch.tensor([case.inputs], dtype=torch.float32)
        weights = torch.tensor([case.weights], dtype=torch.float32).bfloat16()
        out = torch.zeros(1, 1)
        _run(device, _lower(device, kernel, x, weights, out), num_rows=1)
        if out.item() != case.product:
            return case.rule
    return None


def _best_time_s(device: _native.Device, kernel: _native.Dtype) -> float:
    num_rows, size = _TIMED_SHAPE
    weights = torch.ones(size, size, dtype=torch.bfloat16)
    op = _lower(device, kernel, torch.ones(num_rows, size), weights, torch.zeros(num_rows, size))
    times = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        _run(device, op, num_rows)
        times.append(time.perf_counter() - started)
    return min(times)


def _lower(
    device: _native.Device, kernel: _native.Dtype, x: Tensor, weights: Tensor, out: Tensor
) -> _native.Op:
    num_outputs, num_inputs = weights.shape
    layout = _native.Matrix(num_outputs, num_inputs, kernel, False, 1)
    matrix = device.packed(torch.zeros(device.matrix_bytes(layout), dtype=torch.uint8), layout)
    device.fill(matrix, 0, weights)
    settings = {"accumulate": False, "logits_only": False, "squared_relu": False}
    op = device.lower("linear", {"x": x, "weight": matrix, "out": out, **settings})
    assert op is not None
    return op


def _run(device: _native.Device, op: _native.Op, num_rows: int) -> None:
    device.run([op], [0] * num_rows, [(0, num_rows, [0] * blocks_for(num_rows))], [], [])
