import math

import pytest
import torch

from kvbaton.kernels.cuda import experts, matmul, tiles
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.interface import Batch, Norm, Span
from kvbaton.kernels.reference import ReferenceBackend
from kvbaton.protocol.record import blocks_for
from tests.kernels.cuda.devices import INTERPRETED, assert_same_bits, new_kernels, on

pytestmark = pytest.mark.triton

BF16, F16 = torch.bfloat16, torch.float16
CASES = {  # outputs, inputs, type, features
    "plain": (96, 512, BF16, ""),
    "ragged, with a bias": (77, 301, F16, "norm bias"),
    "added": (300, 256, BF16, "add"),
    "gated": (150, 72, BF16, "norm gated"),
}


def rows_batch(rows, picks=()):
    return Batch([0] * rows, [Span(0, rows, [0] * blocks_for(rows))], list(picks))


def filled(kernels, weights, outputs, **layout):
    matrix = kernels.matrix(outputs, weights.shape[1], weights.dtype, **layout)
    for first in reversed(range(0, len(weights), 41)):
        kernels.fill(matrix, first, weights[first : first + 41])
    return matrix


def multiply(kernels, case, rows, picks=None):
    outputs, inputs, dtype, features = CASES[case]
    torch.manual_seed(0)
    gated = "gated" in features
    weights = (torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)).to(dtype)
    x, before = torch.randn(2200, inputs).to(dtype), torch.randn(2200, outputs)
    norm = Norm(torch.rand(inputs) + 0.5, 1e-5) if "norm" in features else None
    bias = torch.randn(outputs) if "bias" in features else None
    operand = kernels.operand_dtype(dtype)
    x = on(kernels, x[rows], torch.float32 if norm else operand)
    before = torch.cat([before[picks or rows], torch.full((1, outputs), 7.0)])
    out = on(kernels, before, operand if gated else torch.float32)
    matrix, add = filled(kernels, weights, outputs, gated=gated), "add" in features
    op = kernels.linear(x, matrix, out, norm=norm, bias=bias, add=add, picked=bool(picks))
    kernels.run([op], rows_batch(len(x), picks or ()))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1].float().cpu()


def assert_near(got, expected, dtype):
    """Within the rounding of a 16-bit operand or two."""
    assert (got - expected).norm() <= torch.finfo(dtype).eps * expected.norm()
    assert (got - expected).abs().max() <= 2 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [1, 2200])
def test_a_product_matches_the_reference(case, exact, count):
    rows = list(range(count))
    expected = multiply(ReferenceBackend(), case, rows)
    assert_near(multiply(new_kernels(exact=exact), case, rows), expected, CASES[case][2])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
@pytest.mark.parametrize("copied", [False, True], ids=["loaded", "copied"])
def test_a_row_has_the_same_bits_in_any_tile_and_place(case, tile, copied, monkeypatch):
    kernels, rows, some = new_kernels(), list(range(33 if INTERPRETED else 300)), [31, 2, 17]
    alone = torch.cat([multiply(kernels, case, [row]) for row in some])
    monkeypatch.setattr(Device, "has_tma", copied)
    monkeypatch.setattr(matmul, "choose_tile", lambda device, *_: tile.within(device))
    assert_same_bits(multiply(kernels, case, rows)[some], alone)
    assert_same_bits(multiply(kernels, case, rows, picks=some), alone)


def test_fast_numerics_gate_a_product_too_and_have_another_fingerprint():
    fast, rows = new_kernels(exact=False), [3, 4, 5]
    assert_near(multiply(fast, "gated", rows), multiply(ReferenceBackend(), "gated", rows), BF16)
    assert fast.name != new_kernels().name


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_an_embedding_returns_every_16_bit_value_exactly(dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(32, 2048)
    kernels, tokens = new_kernels(), torch.randperm(32)
    out = kernels.zeros([32, 2048], torch.float32)
    op = kernels.embed(filled(kernels, table, 32), out)
    kernels.run([op], rows_batch(32)._replace(tokens=tokens.tolist()))
    torch.testing.assert_close(out.cpu(), table[tokens].float(), rtol=0, atol=0, equal_nan=True)


def mix(kernels, count, chosen, renormalize, rows, spoilt=()):
    width, inner = 72, 40
    torch.manual_seed(0)
    x, scores = torch.randn(600, width), (2 * torch.randn(600, count)).round()  # with ties
    x[list(spoilt)], scores[list(spoilt)] = math.nan, math.nan
    gate_up = torch.randn(count * 2 * inner, width) / math.sqrt(width)
    down = torch.randn(count * width, inner) / math.sqrt(inner)
    out = on(kernels, x[rows])
    gated = kernels.zeros([len(out) * chosen, inner], kernels.operand_dtype(BF16))
    ops = kernels.experts(
        out,
        on(kernels, scores[rows]),
        filled(kernels, gate_up.to(BF16), inner, gated=True, experts=count),
        filled(kernels, down.to(BF16), width, experts=count),
        out,
        inner=(gated, gated),
        norm=Norm(torch.rand(width) + 0.5, 1e-5),
        chosen=chosen,
        renormalize=renormalize,
    )
    kernels.run(ops, rows_batch(len(rows)))
    return out.cpu() - x[rows]


MIXTURES = [(1, 1, False), (4, 2, True), (11, 3, False)]


@pytest.mark.parametrize("mixture", MIXTURES, ids=str)
def test_experts_match_the_reference(mixture):
    rows = list(range(50 if INTERPRETED else 600))
    assert_near(mix(new_kernels(), *mixture, rows), mix(ReferenceBackend(), *mixture, rows), BF16)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("mixture", MIXTURES, ids=str)
def test_a_row_gets_the_same_bits_from_experts_in_any_company(mixture, monkeypatch):
    kernels, rows, some = new_kernels(), list(range(50 if INTERPRETED else 600)), [49, 2, 17]
    alone = torch.cat([mix(kernels, *mixture, [row]) for row in some])
    monkeypatch.setattr(experts, "_BLOCK", 32 if INTERPRETED else 256)
    assert_same_bits(mix(kernels, *mixture, rows, spoilt=[3, 16])[some], alone)
