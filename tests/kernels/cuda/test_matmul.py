import math

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda import matmul, tiles
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.kernels.running import assert_same_bits, rows_batch, run

pytestmark = pytest.mark.triton

BF16, F16 = torch.bfloat16, torch.float16
CASES = {  # outputs, inputs, type, features
    "plain": (96, 512, BF16, ""),
    "ragged, with a bias": (77, 301, F16, "norm bias"),
    "added": (300, 256, BF16, "add"),
    "gated": (150, 72, BF16, "norm gated"),
}
SQUARED_RELU = (45, 72, BF16, "norm squared")


def filled(backend, weights, outputs, **layout):
    matrix = backend.new_matrix(outputs, weights.shape[1], weights.dtype, **layout)
    for first in reversed(range(0, len(weights), 41)):
        backend.fill(matrix, first, weights[first : first + 41])
    return matrix


def multiply(backend, case, rows, logits_indices=None):
    """`case` is the name of one of the CASES, or a tuple like theirs."""
    outputs, inputs, dtype, features = CASES.get(case, case)
    torch.manual_seed(0)
    gated, squared_relu = "gated" in features, "squared" in features
    weights = (torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)).to(dtype)
    x, before = torch.randn(2200, inputs).to(dtype), torch.randn(2200, outputs)
    norm = RmsNorm(torch.rand(inputs) + 0.5, 1e-5) if "norm" in features else None
    bias = torch.randn(outputs) if "bias" in features else None
    operand = backend.operand_dtype(dtype)
    x = on(backend, x[rows], torch.float32 if norm else operand)
    before = torch.cat([before[logits_indices or rows], torch.full((1, outputs), 7.0)])
    out = on(backend, before, operand if gated or squared_relu else torch.float32)
    matrix, add = filled(backend, weights, outputs, gated=gated), "add" in features
    op = ops.Linear(
        x=x,
        weight=matrix,
        out=out,
        norm=norm,
        bias=bias,
        squared_relu=squared_relu,
        accumulate=add,
        logits_only=bool(logits_indices),
    )
    run(backend, [op], rows_batch(len(x), logits_indices or ()))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1].float().cpu()


def assert_near(got, expected, dtype):
    """Within the rounding of a 16-bit operand or two."""
    assert (got - expected).norm() <= torch.finfo(dtype).eps * expected.norm()
    assert (got - expected).abs().max() <= 2 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [1, 2200])
def test_a_linear_layer_matches_the_reference(case, exact, count):
    rows = list(range(count))
    expected = multiply(ReferenceBackend(), case, rows)
    assert_near(multiply(new_backend(exact=exact), case, rows), expected, CASES[case][2])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
@pytest.mark.parametrize("tma", [False, True], ids=["loaded", "tma"])
def test_a_row_has_the_same_bits_in_any_tile_and_place(case, tile, tma, monkeypatch):
    backend, rows, some = new_backend(), list(range(33 if INTERPRETED else 300)), [31, 2, 17]
    alone = torch.cat([multiply(backend, case, [row]) for row in some])
    monkeypatch.setattr(Device, "has_tma", tma)
    monkeypatch.setattr(matmul, "choose_tile", lambda device, *_: tile.within(device))
    assert_same_bits(multiply(backend, case, rows)[some], alone)
    assert_same_bits(multiply(backend, case, rows, logits_indices=some), alone)


@pytest.mark.parametrize("exact", [True, False])
def test_squared_relu_matches_the_reference(exact):
    got = multiply(new_backend(exact=exact), SQUARED_RELU, [3, 4, 5])
    assert_near(got, multiply(ReferenceBackend(), SQUARED_RELU, [3, 4, 5]), BF16)


def test_fast_numerics_gate_a_product_too_and_have_another_fingerprint():
    fast, rows = new_backend(exact=False), [3, 4, 5]
    assert_near(multiply(fast, "gated", rows), multiply(ReferenceBackend(), "gated", rows), BF16)
    assert fast.name != new_backend().name


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_an_embedding_returns_every_16_bit_value_exactly(dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(32, 2048)
    backend, tokens = new_backend(), torch.randperm(32)
    out = backend.zeros([32, 2048], torch.float32)
    op = ops.Embedding(table=filled(backend, table, 32), out=out)
    run(backend, [op], rows_batch(32)._replace(tokens=tokens.tolist()))
    torch.testing.assert_close(out.cpu(), table[tokens].float(), rtol=0, atol=0, equal_nan=True)
