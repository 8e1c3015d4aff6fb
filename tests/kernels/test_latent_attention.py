import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.ops import RmsNorm
from tests.kernels.backends import REFERENCE, cpu, dtypes, every_isa, seeds, thread_counts
from tests.kernels.caching import run_cached
from tests.kernels.running import assert_same_bits, rows_batch, run

FP8 = torch.float8_e4m3fn
UNROTATED = 3  # of each query's values


def new_case(lengths, heads, latent_dim, rotary_dim, dtype):
    width = (heads + 1) * (latent_dim + rotary_dim) + heads * UNROTATED
    return {
        "sequences": [torch.randn(length, width) for length in lengths],
        "shape": (heads, latent_dim, rotary_dim),
        "dtype": dtype,
        "kv_scales": torch.tensor([[0.02], [math.nan]]) if dtype == FP8 else None,
        "norm": RmsNorm(torch.rand(latent_dim) + 0.5, 0.1),
        "scale": 1 / math.sqrt(latent_dim + rotary_dim),
        "interleaved": True,
    }


@st.composite
def cases(draw):
    torch.manual_seed(draw(seeds))
    lengths = draw(st.lists(st.sampled_from([1, 5, 17, 48, 49, 110]), min_size=1, max_size=2))
    heads = draw(st.sampled_from([1, 3, 8, 16, 29, 33]))
    sizes = draw(st.sampled_from([(1, 2), (16, 8), (43, 6), (48, 48), (128, 16)]))
    case = new_case(lengths, heads, *sizes, draw(st.one_of(dtypes, st.just(FP8))))
    if draw(st.booleans()):
        case |= {"position_scales": torch.tensor([1.0, 1.3, 0.7]), "positions_per_scale": 10}
    if draw(st.booleans()):
        case |= {"cache_group": 1, "num_cache_groups": 2}
    return case | {"interleaved": draw(st.booleans())}


def attend(backend, sequences, shape, dtype, random=None, own=slice(None), **options):
    """`own` has the heads of one rank."""
    heads, latent_dim, rotary_dim = shape
    frequencies = 10000 ** -torch.linspace(0, 1, rotary_dim // 2)

    def make_ops(rows, layer):
        widths = [heads * latent_dim, heads * (UNROTATED + rotary_dim), latent_dim + rotary_dim]
        *by_head, latent = rows.split(widths, dim=1)
        absorbed, queries = (
            each.unflatten(1, (heads, -1))[:, own].flatten(1).contiguous() for each in by_head
        )
        table = ops.RotaryTable(frequencies=frequencies, out=torch.zeros(len(rows), rotary_dim))
        attention = ops.LatentAttention(
            absorbed=absorbed,
            queries=queries,
            latent=latent.contiguous(),
            cos_sin=table.out,
            kv_cache=layer,
            out=torch.zeros_like(absorbed),
            **options,
        )
        return [table, attention]

    cache_shape = (1, 1, latent_dim + rotary_dim)
    return run_cached(backend, make_ops, sequences, cache_shape, dtype, random, options)


@every_isa
@given(cases())
def test_latent_attention_matches_the_reference_in_a_pool_full_of_nan(isa, case):
    (got, cache), (expected, expected_cache) = attend(cpu(isa), **case), attend(REFERENCE, **case)
    # A key that differs in its last float32 bit may round to the next value of the cache.
    step = max(torch.finfo(case["dtype"]).eps, 1e-5)
    torch.testing.assert_close(cache, expected_cache, rtol=step, atol=2e-5, equal_nan=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=2 * step)
    assert (got - expected).abs().mean() < 1e-5


@every_isa
@given(cases(), thread_counts, st.randoms(use_true_random=False))
def test_any_chunks_blocks_threads_and_share_of_heads_give_the_same_bits(
    isa, case, threads, random
):
    expected, expected_cache = attend(cpu("portable"), **case)
    heads = case["shape"][0]
    own = slice(random.choice([0, random.randrange(heads)]), heads)
    got, cache = attend(cpu(isa, threads), **case, random=random, own=own)
    assert_same_bits(got, expected.unflatten(1, (heads, -1))[:, own].flatten(1))
    assert_same_bits(cache, expected_cache)


@every_isa
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_nan_in_a_latent_reaches_the_later_tokens_and_no_others(isa, dtype):
    case = new_case([9, 60], 4, 16, 8, dtype)
    clean, _ = attend(cpu(isa), **case)
    case["sequences"][0][5, -1] = math.nan
    spoilt, _ = attend(cpu(isa), **case)
    assert spoilt[5:9].isnan().all()
    assert_same_bits(spoilt[:5], clean[:5])
    assert_same_bits(spoilt[9:], clean[9:])


def multiply_heads(backend, x, weights):
    heads, outputs, inputs = weights.shape
    matrix = backend.new_matrix(outputs, inputs, weights.dtype, num_experts=heads)
    backend.fill(matrix, 0, weights.flatten(0, 1))
    out = torch.full((len(x) + 1, heads * outputs), 7.0)
    run(backend, [ops.HeadLinear(x=x, weight=matrix, out=out)], rows_batch(len(x)))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


@every_isa
@given(seeds, st.integers(1, 30), st.integers(1, 70), st.integers(1, 70), dtypes, thread_counts)
def test_each_head_is_multiplied_by_its_own_matrix(
    isa, seed, rows, outputs, inputs, dtype, threads
):
    torch.manual_seed(seed)
    weights = torch.randn(3, outputs, inputs).to(dtype)
    x = torch.randn(rows, 3, inputs + 5)
    x[:, :, inputs:] = math.nan
    x = x.flatten(1)
    got = multiply_heads(cpu(isa, threads), x, weights)
    torch.testing.assert_close(got, multiply_heads(REFERENCE, x, weights), rtol=1e-4, atol=1e-4)
    assert_same_bits(multiply_heads(cpu("portable"), x[-1:], weights), got[-1:])
