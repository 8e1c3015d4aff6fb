import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.cpu.backend import instruction_sets
from kvbaton.kernels.ops import RmsNorm
from tests.kernels.backends import REFERENCE, cpu, dtypes, every_isa, glus, seeds, thread_counts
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
    if draw(st.booleans()):
        case["glu"] = draw(glus)
        case["biases"] = torch.randn(experts, 2 * inner), torch.randn(experts, width)
    elif draw(st.booleans()):
        case["gate_up"] = case["gate_up"][:, :inner]  # with no gates, it has squared ReLU
    if draw(st.booleans()):
        case |= {"norm": None, "accumulate": False}  # as latent experts have it
    return case | {"renormalize": draw(st.booleans())}


@st.composite
def scored_mixtures(draw):
    """The routing of DeepSeek and its kin."""
    torch.manual_seed(draw(seeds))
    num_groups, group_size = draw(st.sampled_from([1, 2, 5])), draw(st.sampled_from([2, 3, 19]))
    top_groups = draw(st.integers(1, num_groups))
    top_k = draw(st.integers(1, min(8, top_groups * group_size)))
    case = mixture(draw(st.sampled_from([1, 7, 25])), num_groups * group_size, 20, 9, top_k)
    if draw(st.booleans()):
        case["correction_bias"] = torch.randn(num_groups * group_size) / 2
    return case | {
        "sigmoid": draw(st.booleans()),
        "renormalize": draw(st.booleans()),
        "num_groups": num_groups,
        "top_groups": top_groups,
        "scaling": draw(st.sampled_from([1.0, 2.5])),
    }


any_mixtures = st.one_of(mixtures(), scored_mixtures())


def packed(backend, weights, gated=False):
    experts, rows, inputs = weights.shape
    outputs = rows // 2 if gated else rows
    matrix = backend.new_matrix(outputs, inputs, weights.dtype, gated=gated, num_experts=experts)
    rows = weights.flatten(0, 1)
    backend.fill(matrix, len(rows) // 3, rows[len(rows) // 3 :])
    backend.fill(matrix, 0, rows[: len(rows) // 3 + 1])
    return matrix


def mix(
    backend,
    x,
    gate_up,
    down,
    norm,
    in_place=True,
    glu=ops.SWIGLU,
    biases=None,
    ranks=0,
    accumulate=True,
    **routing,
):
    """With `ranks`, that many take turns, each with its own experts."""
    experts, width, inner = down.shape
    is_gated = gate_up.shape[1] == 2 * inner
    out = torch.cat([x if in_place else x.flip(1), torch.full_like(x[:1], 7.0)])
    gated = torch.full((len(x) * routing["top_k"] + 1, inner), 7.0)
    summed = torch.zeros(len(gated) - 1, width, dtype=torch.int32)
    for own in torch.arange(experts).tensor_split(ranks or 1):
        first_bias, second_bias = [each[own].flatten() for each in biases] if biases else [None] * 2
        share = {"first_expert": int(own[0]), **routing}
        first = ops.ExpertsGateUp(
            x=out if in_place else x,
            norm=norm,
            weight=packed(backend, gate_up[own], is_gated),
            bias=first_bias,
            glu=glu,
            squared_relu=not is_gated,
            out=gated,
            **share,
        )
        operands = {"x": gated, "weight": packed(backend, down[own]), "bias": second_bias}
        results = torch.full(summed.shape, math.nan)
        if ranks:
            second = ops.ExpertsResults(out=results, **operands, **share)
        else:
            second = ops.ExpertsDown(out=out, accumulate=accumulate, **operands, **routing)
        run(backend, [first, second], rows_batch(len(x)))
        summed += results.view(torch.int32)
    if ranks:
        results = summed.view(torch.float32)
        last = ops.ExpertsSum(results=results, out=out, accumulate=accumulate, **routing)
        run(backend, [last], rows_batch(len(x)))
    assert (gated[-1] == 7).all(), "wrote past the last slot"
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


@every_isa
@given(any_mixtures, st.booleans())
def test_a_mixture_matches_the_reference(isa, case, in_place):
    got, expected = (mix(backend, **case, in_place=in_place) for backend in (cpu(isa), REFERENCE))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


@every_isa
@given(any_mixtures, thread_counts, st.randoms())
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, case, threads, random):
    whole = mix(cpu("portable"), **case)
    for size in {1, random.randint(1, len(whole)), len(whole)}:
        rows = random.sample(range(len(whole)), size)
        some = case | {"x": case["x"][rows], "router_logits": case["router_logits"][rows]}
        assert_same_bits(mix(cpu(isa, threads), **some), whole[rows])


@pytest.mark.parametrize(
    "backend", [REFERENCE, cpu(instruction_sets()[0], 2)], ids=["torch", "cpu"]
)
@given(any_mixtures, st.integers(1, 3))
def test_ranks_with_whole_experts_change_no_bit(backend, case, ranks):
    ranks = min(ranks, len(case["down"]))
    assert_same_bits(mix(backend, **case, ranks=ranks), mix(backend, **case))


@pytest.mark.parametrize("backend", [REFERENCE, cpu("portable")], ids=["torch", "cpu"])
@pytest.mark.parametrize(
    ("bias", "chosen"),
    [
        ([0, 0, 0, 0, 0, 0], [0, 1]),
        ([0, 0, 1, 0, 1, 0], [2, 3]),
        ([3, 0, 0, 0, 2, 2], [4, 5]),  # the best expert's group is not the best
        ([-9, -9, -8, -8, -9, -9], [2, 3]),  # what is left out cannot beat a negative score
    ],
)
def test_a_group_counts_by_its_best_two_and_ties_go_to_the_lower(backend, bias, chosen):
    case = mixture(3, 6, 40, 24, top_k=2) | {"router_logits": torch.zeros(3, 6)}
    others = [expert for expert in range(6) if expert not in chosen]
    case["down"][others] = math.nan
    bias = torch.tensor(bias, dtype=torch.float32)
    assert mix(backend, **case, sigmoid=True, num_groups=3, correction_bias=bias).isfinite().all()


@every_isa
def test_a_token_may_choose_22_of_512_experts(isa):
    case = mixture(3, 512, 20, 9, top_k=22) | {"sigmoid": True, "renormalize": True}
    case["correction_bias"] = torch.randn(512) / 2
    torch.testing.assert_close(mix(cpu(isa), **case), mix(REFERENCE, **case))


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
    "change",
    [
        {"top_k": 0},
        {"top_k": 4},
        {"router_logits": torch.zeros(2, 4)},
        {"num_groups": 2},
    ],
)
def test_a_choice_outside_the_experts_is_refused(change):
    with pytest.raises(ValueError, match="experts"):
        mix(cpu("portable"), **mixture(2, 3, 8, 8, top_k=1) | change)
