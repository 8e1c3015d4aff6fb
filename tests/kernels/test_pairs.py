"""bfloat16 products have the bits of vdpbf16ps, whatever computes them."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.errors import SetupError
from kvbaton.kernels.cpu import _native, pairs
from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from tests.kernels.backends import REFERENCE, cpu, every_isa, seeds, thread_counts
from tests.kernels.running import assert_same_bits
from tests.kernels.test_linear import linears, multiply

SMALLEST_NORMAL = Fraction(2) ** -126
KERNELS = [(isa, _native.Dtype.emulated_pairs) for isa in instruction_sets()]
if _native.Device(instruction_sets()[0], 1, None).has_pairs():
    KERNELS.append(("avx512", _native.Dtype.pairs))
every_kernel = pytest.mark.parametrize(("isa", "kernel"), KERNELS, ids=str)


def backend_with(isa, kernel):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "choose_kernel", lambda _: kernel)
        return CpuBackend(1, isa, narrow=True)


def flushed(value):
    return value if abs(value) >= SMALLEST_NORMAL else Fraction(0)


def rounded(value, bits):
    if not value:
        return value
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    return flushed(round(value / unit) * unit)  # ties go to even


def by_the_manual(inputs, weights):
    """Intel's definition of the instruction, in exact arithmetic."""
    total = Fraction(0)
    for even in range(0, len(inputs), 2):
        for k in (even + 1, even):
            x = rounded(flushed(Fraction(inputs[k])), bits=8)
            total = rounded(total + x * flushed(Fraction(weights[k])), bits=24)
    return float(total)


@every_kernel
@given(seeds, st.sampled_from([(0, 0), (-63, -63), (-125, 20), (20, -125)]))
def test_a_product_is_what_the_instruction_defines_also_near_zero(isa, kernel, seed, exponents):
    torch.manual_seed(seed)
    x = torch.randn(2, 38) * 2.0 ** exponents[0]
    weights = (torch.randn(3, 38) * 2.0 ** exponents[1]).bfloat16()
    got = multiply(backend_with(isa, kernel), x, torch.zeros(2, 3), weights, False, None, False)
    expected = [[by_the_manual(row, each) for each in weights.tolist()] for row in x.tolist()]
    assert got.tolist() == expected


def in_bfloat16(case):
    return case | {"weights": case["weights"].bfloat16(), "quantized": False}


@every_kernel
@given(linears().map(in_bfloat16))
def test_every_kernel_gives_the_same_bits(isa, kernel, case):
    expected = multiply(cpu("portable", narrow=True), **case)
    assert_same_bits(multiply(backend_with(isa, kernel), **case), expected)


@every_isa
@given(linears().map(in_bfloat16), thread_counts, st.randoms())
def test_products_are_those_of_rounded_inputs_in_any_batch(isa, case, threads, random):
    whole = multiply(cpu(isa, narrow=True), **case)
    rows = random.sample(range(len(whole)), random.randint(1, len(whole)))
    some = case | {"before": case["before"][rows], "logits_indices": rows}
    assert_same_bits(multiply(cpu(isa, threads, narrow=True), **some), whole[rows])
    # A norm's last bit could round the other way, so compare that case loosely.
    narrowed = case if case["norm"] else case | {"x": case["x"].bfloat16().float()}
    expected = multiply(REFERENCE, **narrowed)
    tolerance = (2e-2 if case["norm"] else 1e-5) * max(1, expected.abs().max().item())
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=tolerance)


@every_kernel
def test_an_input_that_is_not_finite_stays_visible(isa, kernel):
    bits = torch.tensor([[0x7F800001], [-1], [0x7F800000]], dtype=torch.int32)
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    case = (bits.view(torch.float32), torch.zeros(3, 1), one, False, None, False)
    assert str(multiply(backend_with(isa, kernel), *case).flatten().tolist()) == "[nan, nan, inf]"


def test_other_arithmetic_on_the_thread_keeps_its_subnormal_numbers():
    one = torch.ones(1, 1)
    multiply(cpu("portable", narrow=True), one, one, one.bfloat16(), False, None, False)
    assert multiply(cpu("portable"), one * 2**-130, one, one, False, None, False) == 2**-130
    assert (one * 2**-130).view(torch.int32).item() != 0


@pytest.mark.parametrize("case", pairs._CASES, ids=lambda case: case.rule)
def test_the_check_at_start_up_expects_what_the_instruction_defines(case):
    padding = [0] * (len(case.inputs) % 2)
    assert by_the_manual(case.inputs + padding, case.weights + padding) == case.product


@every_kernel
def test_every_kernel_passes_that_check(isa, kernel):
    assert pairs.broken_rule(_native.Device(isa, 1, None), kernel) is None


def test_a_processor_that_fails_it_is_refused_with_a_way_out(monkeypatch):
    lower = pairs._lower
    unrounded = _native.Dtype.bfloat16
    monkeypatch.setattr(pairs, "_lower", lambda device, _, *rest: lower(device, unrounded, *rest))
    with pytest.raises(SetupError, match="odd input comes first; use --activation-dtype float32"):
        pairs.choose_kernel.__wrapped__("portable")


@pytest.mark.parametrize(
    ("fault", "native_s", "chosen"),
    [(None, 1, "pairs"), (None, 3, "emulated_pairs"), ("it errs", 1, "emulated_pairs")],
)
def test_the_instruction_is_used_only_if_it_is_right_and_faster(
    fault, native_s, chosen, monkeypatch
):
    native = _native.Dtype.pairs
    monkeypatch.setattr(_native.Device, "has_pairs", lambda _: True)
    monkeypatch.setattr(pairs, "broken_rule", lambda _, kernel: fault if kernel is native else None)
    monkeypatch.setattr(pairs, "_best_time_s", lambda _, k: native_s if k is native else 2)
    assert pairs.choose_kernel.__wrapped__("portable").name == chosen
