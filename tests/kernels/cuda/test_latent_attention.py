import math

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda.attention_work import SEGMENT_KEYS
from kvbaton.kernels.cuda.ops import head_linear
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.kernels.cuda.paging import at_once, in_pieces, run_steps
from tests.kernels.running import assert_same_bits, rows_batch, run

pytestmark = pytest.mark.triton

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
UNROTATED = 3  # of each query's values
# For each: a card, the lengths in the interpreter, and the heads with their two sizes.
CASES = {
    "two segments": (90, [SEGMENT_KEYS + 3, 1], {"shape": (1, 16, 8)}),
    "odd sizes, position scales, a second group": (
        80,
        [35, 2],
        {
            "shape": (3, 43, 6),
            "interleaved": False,
            "position_scales": torch.tensor([1.0, 1.3, 0.7]),
            "positions_per_scale": 10,
            "cache_group": 1,
            "num_cache_groups": 2,
        },
    ),
    "deepseek's sizes, two tiles of heads": (80, [3], {"shape": (20, 512, 64), "operand": BF16}),
    "fp8": (80, [19], {"shape": (2, 32, 16), "kv_scales": torch.tensor([[0.02], [math.nan]])}),
}


def attend(backend, sequences, steps, shape, operand=F16, own=slice(None), **options):
    """`own` has the heads of one rank."""
    heads, latent_dim, rotary_dim = shape
    num_own = len(range(heads)[own])
    head_sizes = [latent_dim, UNROTATED + rotary_dim]

    def make_ops(max_rows, layer):
        def zeros(width, dtype=torch.float32):
            return backend.zeros([max_rows, width], dtype)

        absorbed = zeros(num_own * latent_dim, backend.operand_dtype(operand))
        queries, latent = zeros(num_own * head_sizes[1]), zeros(latent_dim + rotary_dim)
        frequencies = 10000 ** -torch.linspace(0, 1, rotary_dim // 2)
        table = ops.RotaryTable(frequencies=frequencies, out=zeros(rotary_dim))
        attention = ops.LatentAttention(
            absorbed=absorbed,
            queries=queries,
            latent=latent,
            norm=RmsNorm(torch.linspace(0.5, 1.5, latent_dim), 0.1),
            cos_sin=table.out,
            kv_cache=layer,
            scale=1 / math.sqrt(latent_dim + rotary_dim),
            out=torch.zeros_like(absorbed),
            **{"interleaved": True} | options,
        )

        def load(rows):
            *by_head, key = rows.split([*(heads * n for n in head_sizes), latent.shape[1]], dim=1)
            for buffer, values in zip((absorbed, queries), by_head, strict=True):
                buffer[: len(rows)] = values.unflatten(1, (heads, -1))[:, own].flatten(1)
            latent[: len(rows)] = key

        return [table, attention], load

    cache_shape = (1, 1, latent_dim + rotary_dim)
    dtype = E4M3 if "kv_scales" in options else F16
    return run_steps(backend, make_ops, sequences, steps, cache_shape, dtype, options)


def sequences_for(shape, lengths):
    torch.manual_seed(0)
    heads, latent_dim, rotary_dim = shape
    width = (heads + 1) * (latent_dim + rotary_dim) + heads * UNROTATED
    return [torch.randn(length, width) for length in lengths]


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_reference_and_has_the_same_bits_in_any_pieces_on_any_rank(name):
    architecture, lengths, case = CASES[name]
    backend, heads = new_backend(architecture), case["shape"][0]
    sequences = sequences_for(case["shape"], lengths if INTERPRETED else [1700, 900, 17, 1])
    got, cache = attend(backend, sequences, at_once(sequences), **case)
    expected, _ = attend(ReferenceBackend(), sequences, at_once(sequences), **case)
    step = 4e-3 if name == "fp8" else torch.finfo(case.get("operand", F16)).eps
    assert (got - expected).norm() < step * expected.norm()
    for seed in range(1 if INTERPRETED else 20):
        own = slice((heads // 2 + seed) % heads, heads)
        again, other_cache = attend(backend, sequences, in_pieces(sequences, seed), own=own, **case)
        assert_same_bits(again, got.unflatten(1, (heads, -1))[:, own].flatten(1))
        assert_same_bits(other_cache, cache)


@pytest.mark.parametrize("column", [-1, -9], ids=["rotated", "latent"])
def test_nan_in_a_key_spoils_its_own_and_later_tokens_but_no_earlier_one(column):
    backend, shape = new_backend(), (1, 16, 8)
    (rows,) = sequences_for(shape, [9])
    clean, _ = attend(backend, [rows], [{0: 9}], shape)
    rows[5, column] = math.nan
    spoilt, _ = attend(backend, [rows], [{0: 9}], shape)
    assert_same_bits(spoilt[:5], clean[:5])
    assert spoilt[5:].isnan().all()


def multiply_heads(backend, x, weights):
    heads, outputs, inputs = weights.shape
    matrix = backend.new_matrix(outputs, inputs, weights.dtype, num_experts=heads)
    backend.fill(matrix, 0, weights.flatten(0, 1))
    out = on(backend, torch.full((len(x) + 1, heads * outputs), 7.0))
    run(backend, [ops.HeadLinear(x=on(backend, x), weight=matrix, out=out)], rows_batch(len(x)))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1].cpu()


@pytest.mark.parametrize("tile", head_linear.TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
def test_each_head_is_multiplied_by_its_own_matrix_with_the_same_bits_in_any_tile(
    tile, monkeypatch
):
    torch.manual_seed(0)
    backend, weights = new_backend(), torch.randn(3, 70, 72).to(BF16)
    x = torch.randn(130, 3, 77)
    x[:, :, 72:] = math.nan
    x = x.flatten(1)
    alone = multiply_heads(backend, x[-1:], weights)
    monkeypatch.setattr(head_linear, "TILES", [tile])
    got, expected = (multiply_heads(each, x, weights) for each in (backend, ReferenceBackend()))
    assert (got - expected).norm() < torch.finfo(BF16).eps * expected.norm()
    assert_same_bits(got[-1:], alone)
