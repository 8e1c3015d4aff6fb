import math

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda import routing
from kvbaton.kernels.ops import Glu, RmsNorm
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.kernels.cuda.test_matmul import BF16, assert_near, filled
from tests.kernels.running import assert_same_bits, rows_batch, run

pytestmark = pytest.mark.triton

WIDTH, INNER = 72, 40
ROWS = list(range(50 if INTERPRETED else 600))
MIXTURES = {
    "one expert": {"count": 1, "top_k": 1},
    "renormalised": {"count": 4, "top_k": 2, "renormalize": True},
    "softmax": {"count": 11, "top_k": 3},
    "deepseek's groups": {
        "count": 15,
        "top_k": 3,
        "renormalize": True,
        "sigmoid": True,
        "correction_bias": torch.tensor([0.2, -0.3, 0.0, 0.0, -0.9] * 3),
        "num_groups": 5,
        "top_groups": 2,
        "scaling": 2.5,
    },
    "softmax in groups": {"count": 6, "top_k": 2, "num_groups": 2, "scaling": 1.5},
    "gpt-oss's biases and clamps": {
        "count": 3,
        "top_k": 2,
        "has_biases": True,
        "glu": Glu(alpha=1.702, up_offset=1.0, limit=0.7),
    },
    "nemotron's latent experts": {"count": 3, "top_k": 2, "is_latent": True},
}


def mix(
    backend,
    rows,
    count,
    has_biases=False,
    glu=ops.SWIGLU,
    spoilt=(),
    ranks=0,
    is_latent=False,
    **choice,
):
    """With `ranks`, that many take turns, each with its own experts.

    Latent experts have squared ReLU and no norm, and their sum replaces their input, an operand.
    """
    torch.manual_seed(0)
    x, router_logits = torch.randn(600, WIDTH), (2 * torch.randn(600, count)).round()  # with ties
    x[list(spoilt)], router_logits[list(spoilt)] = math.nan, math.nan
    is_gated = not is_latent
    gate_up = (torch.randn(count, 2 * INNER if is_gated else INNER, WIDTH) / math.sqrt(WIDTH)).to(
        BF16
    )
    down = (torch.randn(count, WIDTH, INNER) / math.sqrt(INNER)).to(BF16)
    biases = [torch.randn(count, size) for size in (2 * INNER, WIDTH)]
    norm = RmsNorm(torch.rand(WIDTH) + 0.5, 1e-5)
    choice = {"router_logits": on(backend, router_logits[rows]), "renormalize": False} | choice

    out, num_tasks = on(backend, x[rows]), len(rows) * choice["top_k"]
    if is_latent:
        out, norm = on(backend, x[rows].to(BF16), backend.operand_dtype(BF16)), None
    activation = {"glu": glu, "squared_relu": is_latent}
    summing = {"out": out, "accumulate": not is_latent, **choice}
    gated = backend.zeros([num_tasks, INNER], backend.operand_dtype(BF16))
    summed = backend.zeros([num_tasks, WIDTH], torch.int32)
    for own in torch.arange(count).tensor_split(ranks or 1):
        first_bias, second_bias = (each[own].flatten() if has_biases else None for each in biases)
        layout = {"gated": is_gated, "num_experts": len(own)}
        first = filled(backend, gate_up[own].flatten(0, 1), INNER, **layout)
        second = filled(backend, down[own].flatten(0, 1), WIDTH, num_experts=len(own))
        share = {"first_expert": int(own[0]), **choice}
        operands = {"x": gated, "weight": second, "bias": second_bias}
        results = on(backend, torch.full(summed.shape, math.nan))
        halves = [
            ops.ExpertsGateUp(
                x=out, norm=norm, weight=first, bias=first_bias, out=gated, **activation, **share
            ),
            ops.ExpertsResults(out=results, **operands, **share)
            if ranks
            else ops.ExpertsDown(**operands, **summing),
        ]
        run(backend, halves, rows_batch(len(rows)))
        summed += results.view(torch.int32)
    if ranks:
        last = ops.ExpertsSum(results=summed.view(torch.float32), **summing)
        run(backend, [last], rows_batch(len(rows)))
    return out.cpu().float() if is_latent else out.cpu() - x[rows]


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_match_the_reference_and_give_a_row_the_same_bits_in_any_company(name, monkeypatch):
    backend, mixture, some = new_backend(), MIXTURES[name], [49, 2, 17]
    alone = torch.cat([mix(backend, [row], **mixture) for row in some])
    monkeypatch.setattr(routing, "_BLOCK", 32 if INTERPRETED else 256)
    got = mix(backend, ROWS, **mixture, spoilt=[3, 16])
    assert_same_bits(got[some], alone)
    clean = [row for row in ROWS if row not in (3, 16)]
    assert_near(got[clean], mix(ReferenceBackend(), clean, **mixture), BF16)


@pytest.mark.parametrize(
    "name", ["deepseek's groups", "gpt-oss's biases and clamps", "nemotron's latent experts"]
)
def test_ranks_with_whole_experts_change_no_bit(name):
    backend, rows = new_backend(), ROWS[: len(ROWS) // 5]
    assert_same_bits(*(mix(backend, rows, **MIXTURES[name], ranks=ranks) for ranks in (0, 3)))


def test_a_token_may_choose_22_of_512_experts():
    """The rank has two of the experts, since the interpreter would take long over all."""
    torch.manual_seed(0)
    backend, router_logits, results = new_backend(), torch.randn(2, 512), torch.randn(44, WIDTH)
    choice = {"top_k": 22, "renormalize": True, "sigmoid": True, "scaling": 5.0}
    choice["correction_bias"] = torch.randn(512) / 2

    def weighted_sums(backend):
        routing = {"router_logits": on(backend, router_logits), **choice}
        weight = backend.new_matrix(16, 16, BF16, num_experts=2)
        x, inner = (backend.zeros([size, 16], backend.operand_dtype(BF16)) for size in (2, 44))
        out = backend.zeros([2, WIDTH], torch.float32)
        halves = [
            ops.ExpertsGateUp(
                x=x, norm=None, weight=weight, squared_relu=True, out=inner, **routing
            ),
            ops.ExpertsSum(results=on(backend, results), out=out, **routing),
        ]
        run(backend, halves, rows_batch(2))
        return out.cpu()

    torch.testing.assert_close(weighted_sums(backend), weighted_sums(ReferenceBackend()))


def test_a_rank_with_more_than_its_share_of_the_tasks_computes_them_all():
    favourite = {"correction_bias": torch.tensor([9.0, 0, 0, 0]), "sigmoid": True}
    backend, rows = new_backend(), list(range(140 if INTERPRETED else 600))
    assert_same_bits(*(mix(backend, rows, 4, top_k=1, ranks=n, **favourite) for n in (0, 4)))
