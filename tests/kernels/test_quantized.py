"""The C++ kernels for quantised matrices, against plain torch on the dequantised weights."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.formats import SCALE_BYTES, Encoding, QuantizedRows, WeightFormat
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.quantize import dequantize
from tests.kernels.backends import REFERENCE, cpu, every_isa, seeds, thread_counts
from tests.kernels.running import assert_same_bits, rows_batch, run

ENCODINGS = [Encoding.UINT4, Encoding.UINT8, Encoding.E2M1, Encoding.E4M3]
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS)
both_widths = pytest.mark.parametrize("narrow", [False, True], ids=["float32", "16-bit"])


def all_codes(encoding):
    codes = torch.arange(2**encoding.bits).to(torch.uint8)
    return codes[codes & 0x7F != 0x7F] if encoding is Encoding.E4M3 else codes


def random_rows(weight_format, num_rows, num_inputs):
    codes = all_codes(weight_format.encoding)
    groups = (num_rows, weight_format.num_groups(num_inputs))

    def some_codes(*shape):
        return codes[torch.randint(len(codes), shape)]

    return QuantizedRows(
        codes=some_codes(num_rows, num_inputs),
        scales=(torch.rand(groups) * 4 + 0.25).to(getattr(torch, weight_format.scale_dtype)),
        row_scales=torch.randn(num_rows) / (len(codes) * math.sqrt(num_inputs)),
        zero_points=some_codes(*groups) if weight_format.has_zero_points else None,
        input_order=torch.randperm(num_inputs).int() if weight_format.is_reordered else None,
    )


def some_of(rows, wanted):
    fields = {name: each for name, each in vars(rows).items() if name != "input_order"}
    return dataclasses.replace(
        rows, **{name: each[wanted] for name, each in fields.items() if each is not None}
    )


def packed(backend, weight_format, experts, gated=False):
    """Fills each expert in two pieces, the later one first."""
    num_rows, num_inputs = experts[0].codes.shape
    matrix = backend.new_matrix(
        num_rows // (1 + gated),
        num_inputs,
        torch.bfloat16,
        gated=gated,
        num_experts=len(experts),
        weight_format=weight_format,
    )
    cut = num_rows // 3
    for number, rows in enumerate(experts):
        backend.fill_quantized(matrix, number * num_rows + cut, some_of(rows, slice(cut, None)))
        backend.fill_quantized(matrix, number * num_rows, some_of(rows, slice(cut + 1)))
    return matrix


def formats(encoding):
    return st.builds(
        WeightFormat,
        st.just(encoding),
        group_size=st.sampled_from([None, 16, 32, 48, 64, 96, 128, 256]),
        scale_dtype=st.sampled_from(list(SCALE_BYTES)),
        has_zero_points=st.booleans() if encoding.default_zero_point else st.just(False),
        is_reordered=st.booleans(),
    )


def draw_linear(data, encoding):
    torch.manual_seed(data.draw(seeds))
    weight_format = data.draw(formats(encoding))
    num_rows = data.draw(st.sampled_from([1, 2, 3, 4, 5, 6, 7, 12, 13, 25, 150]))
    outputs = data.draw(st.integers(1, 200))
    inputs = data.draw(st.one_of(st.integers(1, 140), st.sampled_from([256, 577])))
    gated = data.draw(st.booleans())
    squared_relu = not gated and data.draw(st.booleans())
    is_plain = not (gated or squared_relu)
    return {
        "weight_format": weight_format,
        "weights": random_rows(weight_format, outputs * (1 + gated), inputs),
        "x": torch.randn(num_rows, inputs) * data.draw(st.sampled_from([1e-3, 1, 30])),
        "before": torch.randn(num_rows, outputs) if data.draw(st.booleans()) else None,
        "gated": gated,
        "norm": RmsNorm(torch.randn(inputs), 1e-5) if data.draw(st.booleans()) else None,
        "bias": torch.randn(outputs) if is_plain and data.draw(st.booleans()) else None,
        "squared_relu": squared_relu,
    }


def multiply(backend, weight_format, weights, x, before=None, gated=False, **settings):
    matrix = packed(backend, weight_format, [weights], gated)
    out = torch.full((len(x) + 1, matrix.num_outputs), 7.0)
    if before is not None:
        out[:-1] = before
    op = ops.Linear(x=x, weight=matrix, out=out, accumulate=before is not None, **settings)
    run(backend, [op], rows_batch(len(x)))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


def assert_near(got, expected, encoding, narrow):
    """bfloat16 has 8 bits, and the integers have 15 of their block's largest value."""
    share = 1e-5 if not narrow else 1e-2 if encoding is Encoding.E4M3 else 2e-4
    tolerance = share * max(1, expected.abs().max().item())
    torch.testing.assert_close(got, expected, rtol=10 * share, atol=tolerance)


@every_encoding
@both_widths
@given(st.data())
def test_a_quantised_layer_matches_the_reference(encoding, narrow, data):
    case = draw_linear(data, encoding)
    got = multiply(cpu("portable", narrow=narrow), **case)
    assert_near(got, multiply(REFERENCE, **case), encoding, narrow)


@every_isa
@every_encoding
@given(st.data(), st.booleans(), thread_counts, st.randoms())
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(
    isa, encoding, data, narrow, threads, random
):
    case = draw_linear(data, encoding)
    whole = multiply(cpu("portable", narrow=narrow), **case)
    for size in {1, min(2, len(whole)), random.randint(1, len(whole)), len(whole)}:
        rows = random.sample(range(len(whole)), size)
        before = None if case["before"] is None else case["before"][rows]
        some = case | {"x": case["x"][rows], "before": before}
        assert_same_bits(multiply(cpu(isa, threads, narrow), **some), whole[rows])


@every_isa
@every_encoding
@both_widths
@pytest.mark.parametrize("num_rows", [1, 16])
def test_every_code_is_widened_to_its_value_at_every_input(isa, encoding, narrow, num_rows):
    codes = all_codes(encoding).repeat(16)[:256]
    weight_format = WeightFormat(encoding)
    weights = QuantizedRows(
        codes=torch.stack([codes.roll(k) for k in range(16)], dim=1),
        scales=torch.ones(256, 1),
        row_scales=torch.ones(256),
    )
    x = torch.eye(16) * (1 if encoding is Encoding.E4M3 else 32767)  # which nothing rounds
    backend = cpu(isa, narrow=narrow)
    got = torch.cat([multiply(backend, weight_format, weights, rows) for rows in x.split(num_rows)])
    assert torch.equal(got, x @ dequantize(weights, weight_format).T)


@every_isa
@pytest.mark.parametrize("num_rows", [1, 16])
def test_the_largest_sums_of_integers_do_not_overflow(isa, num_rows):
    weight_format = WeightFormat(Encoding.UINT8, has_zero_points=True)
    codes = torch.tensor([[255], [0]], dtype=torch.uint8).repeat(64, 1)
    weights = QuantizedRows(
        codes=codes.repeat(1, 1024),
        scales=torch.ones(128, 1),
        row_scales=torch.ones(128),
        zero_points=255 - codes,
    )
    got = multiply(cpu(isa, narrow=True), weight_format, weights, torch.ones(num_rows, 1024))
    torch.testing.assert_close(got, torch.tensor([255.0, -255]).repeat(num_rows, 64) * 1024)


@every_isa
@every_encoding
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(isa, encoding, fault):
    torch.manual_seed(0)
    weight_format = WeightFormat(encoding, 32)
    x = torch.randn(3, 96)
    x[1, 40] = fault
    x[2] = 0
    got = multiply(cpu(isa, narrow=True), weight_format, random_rows(weight_format, 128, 96), x)
    assert got[0].isfinite().all()
    assert not got[1].isfinite().any()
    assert (got[2] == 0).all()


@every_isa
@both_widths
@pytest.mark.parametrize("exponent", [-130, -100, -62, -60, 30, 32])
def test_fp8_gives_the_same_bits_for_inputs_of_any_size(isa, narrow, exponent):
    torch.manual_seed(0)
    weight_format = WeightFormat(Encoding.E4M3, 32)
    weights = random_rows(weight_format, 128, 96)
    x = (torch.rand(16, 96) + 1) * 2.0**exponent
    whole = multiply(cpu("portable", narrow=narrow), weight_format, weights, x)
    for num_rows in (1, 16):
        got = multiply(cpu(isa, narrow=narrow), weight_format, weights, x[:num_rows])
        torch.testing.assert_close(got, whole[:num_rows], rtol=0, atol=0, equal_nan=True)
    assert (whole == 0).all() == (exponent < -60)
    assert whole.isfinite().all() == (exponent < 32)


def mix(backend, weight_format, gate_up, down, x, router_logits):
    out = torch.zeros_like(x)
    gated = torch.zeros(2 * len(x), down[0].codes.shape[1])
    routing = {"router_logits": router_logits, "top_k": 2, "renormalize": True}
    first, second = (
        packed(backend, weight_format, gate_up, True),
        packed(backend, weight_format, down),
    )
    norm = RmsNorm(torch.linspace(0.5, 1.5, x.shape[1]), 1e-5)
    halves = [
        ops.ExpertsGateUp(x=x, norm=norm, weight=first, out=gated, **routing),
        ops.ExpertsDown(x=gated, weight=second, out=out, **routing),
    ]
    run(backend, halves, rows_batch(len(x)))
    return out


@every_isa
@given(st.sampled_from(ENCODINGS).flatmap(formats), st.booleans(), thread_counts, seeds)
def test_experts_match_the_reference_with_the_same_bits_alone(
    isa, weight_format, narrow, threads, seed
):
    torch.manual_seed(seed)
    width, inner, num_experts = 136, 72, 4
    gate_up = [random_rows(weight_format, 2 * inner, width) for _ in range(num_experts)]
    down = [random_rows(weight_format, width, inner) for _ in range(num_experts)]
    weights = (weight_format, gate_up, down)
    x, logits = torch.randn(19, width), torch.randn(19, num_experts)
    got = mix(cpu(isa, threads, narrow), *weights, x, logits)
    assert_near(got, mix(REFERENCE, *weights, x, logits), weight_format.encoding, narrow)
    assert_same_bits(mix(cpu("portable", narrow=narrow), *weights, x[:1], logits[:1]), got[:1])


@every_isa
@given(st.sampled_from(ENCODINGS).flatmap(formats))
def test_a_matrix_takes_no_more_memory_than_its_format_says(isa, weight_format):
    matrix = cpu(isa).new_matrix(1024, 768, torch.bfloat16, weight_format=weight_format)
    order_bytes = 4 * 768 if weight_format.is_reordered else 0
    assert matrix.storage.nbytes == 1024 * weight_format.row_bytes(768) + order_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": torch.zeros(8, 48, dtype=torch.uint8)}, "rows"),
        ({"row_scales": torch.ones(7)}, "rows"),
        ({"scales": torch.ones(8, 2, dtype=torch.bfloat16)}, "scales"),
        ({"zero_points": None}, "zero points"),
        ({"input_order": torch.arange(1, 65, dtype=torch.int32)}, "input order"),
    ],
)
def test_rows_that_do_not_fit_their_matrix_are_refused(change, message):
    weight_format = WeightFormat(Encoding.UINT4, 32, has_zero_points=True, is_reordered=True)
    backend = cpu("portable")
    matrix = backend.new_matrix(8, 64, torch.bfloat16, weight_format=weight_format)
    rows = dataclasses.replace(random_rows(weight_format, 8, 64), **change)
    with pytest.raises(ValueError, match=message):
        backend.fill_quantized(matrix, 0, rows)
