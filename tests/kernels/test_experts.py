import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.ops import RmsNorm
from tests.kernels.backends import REFERENCE, cpu, dtypes, every_isa, seeds, thread_counts
from tests.kernels.running import assert_same_bits, rows_batch, run


def mixture(rows, experts, width, inner, top_k, dtype=torch.float32):
    return {
        "x": torch.randn(rows, width),
        "router_logits": torch.randn(rows, experts),
        "gate_up": (torch.randn(experts, 2 * inner, width) / math.sqrt(width)).to(dtype),
        "down": (torch.randn(experts, width, inner) / math.sqrt(inner)).to(dtype),
        "norm": RmsNorm(torch.randn(width), 1e-5),
        "top_k": top_k,
        "renormalize": False,
    }


@st.composite
def mixtures(draw):
    torch.manual_seed(draw(seeds))
    rows, experts = draw(st.sampled_from([1, 2, 7, 25, 61])), draw(st.sampled_from([1, 3, 8, 37]))
    sizes = st.tuples(st.integers(1, 150), st.integers(1, 80))
    width, inner = draw(st.one_of(sizes, st.just((3, 1500))))  # the wide one takes many passes
    case = mixture(rows, experts, width, inner, draw(st.integers(1, experts)), draw(dtypes))
    case["router_logits"] *= draw(st.sampled_from([1, 100]))
    if draw(st.booleans()):
        case["router_logits"].round_()  # ties
    return case | {"renormalize": draw(st.booleans())}


def mix(backend, x, router_logits, gate_up, down, norm, in_place=True, **routing):
    experts, width, inner = down.shape
    first = backend.new_matrix(inner, width, down.dtype, gated=True, num_experts=experts)
    second = backend.new_matrix(width, inner, down.dtype, num_experts=experts)
    for matrix, rows in ((first, gate_up.flatten(0, 1)), (second, down.flatten(0, 1))):
        backend.fill(matrix, len(rows) // 3, rows[len(rows) // 3 :])
        backend.fill(matrix, 0, rows[: len(rows) // 3 + 1])
    out = torch.cat([x if in_place else x.flip(1), torch.full_like(x[:1], 7.0)])
    gated = torch.full((len(x) * routing["top_k"] + 1, inner), 7.0)
    routing["router_logits"] = router_logits
    halves = [
        ops.ExpertsGateUp(x=out if in_place else x, norm=norm, weight=first, out=gated, **routing),
        ops.ExpertsDown(x=gated, weight=second, out=out, **routing),
    ]
    run(backend, halves, rows_batch(len(x)))
    assert (gated[-1] == 7).all(), "wrote past the last slot"
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


@every_isa
@given(mixtures(), st.booleans())
def test_a_mixture_matches_the_reference(isa, case, in_place):
    got, expected = (mix(backend, **case, in_place=in_place) for backend in (cpu(isa), REFERENCE))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


@every_isa
@given(mixtures(), thread_counts, st.randoms())
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, case, threads, random):
    whole = mix(cpu("portable"), **case)
    for size in {1, random.randint(1, len(whole)), len(whole)}:
        rows = random.sample(range(len(whole)), size)
        some = case | {"x": case["x"][rows], "router_logits": case["router_logits"][rows]}
        assert_same_bits(mix(cpu(isa, threads), **some), whole[rows])


@every_isa
def test_of_equal_experts_the_lower_ones_run_and_no_others(isa):
    case = mixture(20, 6, 40, 24, top_k=2) | {
        "router_logits": torch.tensor([[0.0, 1, 0, 1, 1, 1]] * 20)
    }
    clean = mix(cpu(isa), **case)
    for name in ("gate_up", "down"):
        case[name][[0, 2, 4, 5]] = math.nan
    assert clean.isfinite().all()
    assert_same_bits(mix(cpu(isa), **case), clean)


@every_isa
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_router_logits_that_are_not_finite_spoil_only_their_row(isa, bad):
    case = mixture(9, 5, 40, 24, top_k=3)
    clean = mix(cpu(isa), **case)
    case["router_logits"][4] = bad
    spoilt = mix(cpu(isa, 2), **case)
    assert spoilt[4].isnan().all()
    assert_same_bits(spoilt[torch.arange(9) != 4], clean[torch.arange(9) != 4])


@pytest.mark.parametrize(
    "change", [{"top_k": 0}, {"top_k": 4}, {"router_logits": torch.zeros(2, 4)}]
)
def test_a_choice_outside_the_experts_is_refused(change):
    with pytest.raises(ValueError, match="experts"):
        mix(cpu("portable"), **mixture(2, 3, 8, 8, top_k=1) | change)
