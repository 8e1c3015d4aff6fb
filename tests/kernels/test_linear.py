import math
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.formats import INT8_BY_ROW
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.quantize import quantize_to_int8
from tests.kernels.backends import REFERENCE, cpu, dtypes, every_isa, seeds, thread_counts
from tests.kernels.running import assert_same_bits, rows_batch, run


@st.composite
def linears(draw):
    torch.manual_seed(draw(seeds))
    rows = draw(st.sampled_from([1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 25, 61]))
    outputs = draw(st.integers(1, 200))
    inputs = draw(st.one_of(st.integers(1, 80), st.just(3001)))  # the wide one takes many passes
    gated = draw(st.booleans())
    squared_relu = not gated and draw(st.booleans())
    is_plain = not (gated or squared_relu)
    weights = torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)
    return {
        "x": torch.randn(rows, inputs) * draw(st.sampled_from([1e-3, 1, 30])),
        "before": torch.randn(rows, outputs),
        "weights": weights if (quantized := draw(st.booleans())) else weights.to(draw(dtypes)),
        "quantized": quantized,
        "gated": gated,
        "norm": RmsNorm(torch.randn(inputs), 1e-5) if draw(st.booleans()) else None,
        "add": draw(st.booleans()),
        "bias": torch.randn(outputs) if is_plain and draw(st.booleans()) else None,
        "squared_relu": squared_relu,
    }


def multiply(
    backend,
    x,
    before,
    weights,
    gated,
    norm,
    add,
    bias=None,
    logits_indices=None,
    quantized=False,
    squared_relu=False,
):
    weight_format = INT8_BY_ROW if quantized else None
    shape = before.shape[1], x.shape[1]
    matrix = backend.new_matrix(*shape, weights.dtype, gated=gated, weight_format=weight_format)

    def fill(first_row, rows):
        if quantized:
            backend.fill_quantized(matrix, first_row, quantize_to_int8(rows))
        else:
            backend.fill(matrix, first_row, rows)

    half = len(weights) // 2
    fill(half, weights[half:])
    if half:
        fill(0, weights[:half])
    out = torch.cat([before, torch.full_like(before[:1], 7.0)])
    op = ops.Linear(
        x=x,
        weight=matrix,
        out=out,
        norm=norm,
        bias=bias,
        accumulate=add,
        logits_only=logits_indices is not None,
        squared_relu=squared_relu,
    )
    run(backend, [op], rows_batch(len(x), logits_indices or ()))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


@every_isa
@given(linears())
def test_a_linear_layer_matches_the_reference(isa, case):
    expected = multiply(REFERENCE, **case)
    tolerance = 1e-5 * max(1, expected.abs().max().item())
    torch.testing.assert_close(multiply(cpu(isa), **case), expected, rtol=1e-4, atol=tolerance)


@every_isa
@given(linears(), thread_counts, st.randoms())
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, case, threads, random):
    whole = multiply(cpu("portable"), **case)
    assert_same_bits(multiply(cpu(isa, threads), **case), whole)
    for size in {1, min(2, len(whole)), random.randint(1, len(whole))}:
        rows = random.sample(range(len(whole)), size)
        some = case | {"before": case["before"][rows]}
        assert_same_bits(multiply(cpu(isa, threads), **some, logits_indices=rows), whole[rows])
        some["x"] = case["x"][rows]
        assert_same_bits(multiply(cpu(isa, threads), **some), whole[rows])


@every_isa
def test_squared_relu_is_exact_and_does_not_hide_nan(isa):
    x, weights = torch.tensor([[-math.inf, -3, 0, 1.1, 1e30, math.nan]]).T, torch.ones(40, 1)
    got = multiply(cpu(isa), x, torch.zeros(6, 40), weights, False, None, False, squared_relu=True)
    expected = x.relu().square().expand(6, 40)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@every_isa
def test_the_gate_is_accurate_over_the_whole_range(isa):
    x = torch.stack([torch.linspace(-120, 120, 4001), torch.ones(4001)], dim=1)
    got = multiply(cpu(isa), x, torch.zeros(4001, 1), torch.eye(2), True, None, False)
    expected = torch.nn.functional.silu(x[:, :1].double())
    torch.testing.assert_close(got.double(), expected, rtol=4e-7, atol=1e-32)


@every_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_embedding_returns_every_16_bit_value_exactly(isa, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(512, 128)
    backend, out, tokens = cpu(isa, 2), torch.zeros(512, 128), torch.randperm(512)
    matrix = backend.new_matrix(512, 128, dtype)
    backend.fill(matrix, 0, table)
    run(
        backend,
        [ops.Embedding(table=matrix, out=out)],
        rows_batch(512)._replace(tokens=tokens.tolist()),
    )
    torch.testing.assert_close(out, table[tokens].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "batch",
    [
        Batch([4], [Span(0, 1, [0])], []),
        Batch([-1], [Span(0, 1, [0])], []),
        Batch([0] * 3, [Span(0, 3, [0])], []),
        Batch([0], [Span(16, 1, [0])], []),
        Batch([0, 0], [Span(0, 1, [0])], []),
        Batch([0], [Span(0, 1, [0])], [1]),
    ],
)
def test_a_batch_that_would_leave_its_buffers_is_refused(batch):
    backend = cpu("portable")
    op = ops.Embedding(table=backend.new_matrix(4, 8, torch.float32), out=torch.zeros(2, 8))
    with pytest.raises(ValueError, match=r"batch|span"):
        run(backend, [op], batch)


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="cannot run"):
        CpuBackend(1, "avx1024")


def test_python_runs_while_a_step_computes():
    backend = CpuBackend(1, instruction_sets()[0])
    matrix = backend.new_matrix(1024, 1024, torch.bfloat16)
    op = ops.Linear(x=torch.ones(64, 1024), weight=matrix, out=torch.zeros(64, 1024))
    step = threading.Thread(target=backend.lower([op] * 200).run, args=[rows_batch(64)])
    step.start()
    seen = set()
    while step.is_alive():
        seen.add(backend.progress())
        time.sleep(0.001)
    assert seen - {0, 200}
