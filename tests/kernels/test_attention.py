import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import ops
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import RmsNorm
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.backends import REFERENCE, cpu, dtypes, every_isa, seeds, thread_counts
from tests.kernels.caching import run_cached
from tests.kernels.running import assert_same_bits, run

FP8 = torch.float8_e4m3fn


@st.composite
def cases(draw):
    torch.manual_seed(draw(seeds))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 7, 16]))
    size = draw(st.sampled_from([2, 8, 22, 64, 100, 128]))
    lengths = draw(st.lists(st.sampled_from([1, 5, 15, 16, 17, 65, 150]), min_size=1, max_size=3))
    width = (group + 2) * kv_heads * size
    norms = {
        "query_norm": RmsNorm(torch.rand(size) + 0.5, 1e-6),
        "key_norm": RmsNorm(torch.rand(size) + 0.5, 0.1),
    }
    if draw(st.booleans()):
        norms = {
            "query_norm": RmsNorm(torch.rand(kv_heads * group * size) + 0.5, 1e-6),
            "key_norm": RmsNorm(torch.rand(kv_heads * size) + 0.5, 0.1),
            "norms_span_heads": True,
        }
    groups = draw(st.integers(1, 3))
    dtype = draw(st.one_of(dtypes, st.just(FP8)))
    return {
        "sequences": [torch.randn(length, width) for length in lengths],
        "shape": (kv_heads * group, kv_heads, size),
        "dtype": dtype,
        "kv_scales": 10 ** torch.empty(2, kv_heads).uniform_(-2.5, 0) if dtype == FP8 else None,
        "pairs": draw(st.one_of(st.none(), st.integers(0, size // 2))),
        "rope_scale": draw(st.sampled_from([1.0, 0.9])),
        "scale": draw(st.sampled_from([None, 0.05])),
        "sinks": 3 * torch.randn(kv_heads * group) if draw(st.booleans()) else None,
        "cache_group": draw(st.integers(0, groups - 1)),
        "num_cache_groups": groups,
        **(norms if draw(st.booleans()) else {}),
        "window": draw(st.one_of(st.none(), st.sampled_from([1, 2, 5, 16, 17, 70, 149]))),
    }


def attend(
    backend,
    sequences,
    shape,
    dtype,
    random=None,
    rope_scale=1.0,
    pairs=None,
    norms_span_heads=False,
    **options,
):
    """With no `pairs` given, whole heads are rotated, and with 0 there is no rope."""
    heads, kv_heads, size = shape
    frequencies = 10000 ** -torch.linspace(0, 1, pairs or size // 2)

    def make_ops(qkv, layer):
        rotary = torch.zeros(len(qkv), 2 * len(frequencies))
        before = [ops.RotaryTable(frequencies=frequencies, scale=rope_scale, out=rotary)]
        operands = {"qkv": qkv, "cos_sin": rotary, "out": torch.zeros(len(qkv), heads * size)}
        if pairs == 0:
            operands["cos_sin"] = None
        if norms_span_heads:
            operands["head_squares"] = torch.zeros(len(qkv), 2 * heads)
            before.append(ops.HeadSquares(qkv=qkv, head_dim=size, out=operands["head_squares"]))
        return [*before, ops.Attention(kv_cache=layer, **operands, **options)]

    return run_cached(backend, make_ops, sequences, (kv_heads, 2, size), dtype, random, options)


@every_isa
@given(cases())
def test_attention_matches_the_reference_in_a_pool_full_of_nan(isa, case):
    (got, cache), (expected, expected_cache) = attend(cpu(isa), **case), attend(REFERENCE, **case)
    # A key that differs in its last float32 bit may round to the next value of the cache.
    step = max(torch.finfo(case["dtype"]).eps, 1e-5)
    torch.testing.assert_close(cache, expected_cache, rtol=step, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=2 * step)
    assert (got - expected).abs().mean() < 1e-5


@every_isa
@given(cases(), thread_counts, st.randoms(use_true_random=False))
def test_any_chunks_batch_blocks_and_threads_give_the_same_bits(isa, case, threads, random):
    expected, expected_cache = attend(cpu("portable"), **case)
    got, cache = attend(cpu(isa, threads), **case, random=random)
    assert_same_bits(got, expected)
    assert_same_bits(cache, expected_cache)


@every_isa
def test_a_token_is_untouched_by_nan_in_a_later_token_of_its_chunk(isa):
    rows = torch.randn(9, 3 * 16)
    clean, _ = attend(cpu(isa), [rows], (1, 1, 16), torch.float16)
    rows[5:] = math.nan
    spoilt, _ = attend(cpu(isa), [rows], (1, 1, 16), torch.float16)
    assert_same_bits(spoilt[:5], clean[:5])


@every_isa
@pytest.mark.parametrize("window", [1, 3, 16, 21, 70])
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_nan_in_a_token_reaches_exactly_the_windows_that_hold_it(isa, window, dtype):
    rows = torch.randn(150, 4 * 16)
    options = {"window": window, "kv_scales": torch.ones(2, 1) if dtype == FP8 else None}
    clean, _ = attend(cpu(isa), [rows], (2, 1, 16), dtype, **options)
    rows[19] = math.nan
    spoilt, _ = attend(cpu(isa), [rows], (2, 1, 16), dtype, **options)
    assert spoilt[19 : 19 + window].isnan().all()
    assert_same_bits(spoilt[:19], clean[:19])
    assert_same_bits(spoilt[19 + window :], clean[19 + window :])


@every_isa
@pytest.mark.parametrize("part", ["key", "value"])
def test_an_fp8_cache_does_not_hide_nan(isa, part):
    rows = torch.randn(5, 3 * 16)
    rows[0, 20 if part == "key" else 40] = math.nan
    spoilt, _ = attend(cpu(isa), [rows], (1, 1, 16), FP8, kv_scales=torch.ones(2, 1))
    assert spoilt.isnan().all()


@every_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_the_cache_rounds_ties_to_even_and_saturates(isa, dtype):
    bits = torch.arange(128).byte() if dtype == FP8 else torch.arange(2**15).short()
    exact = bits.view(dtype).float()
    exact = exact[exact < 1e30]
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), -ties, torch.tensor([7e4, -1e9])])
    rows = torch.cat([torch.zeros(1, 2 * 2 * len(values)), values.repeat(1, 2)], dim=1)
    kv_scales = torch.ones(2, 1) if dtype == FP8 else None
    stored, _ = attend(cpu(isa), [rows], (1, 1, 2 * len(values)), dtype, kv_scales=kv_scales)
    largest = torch.finfo(dtype).max
    assert torch.equal(stored[0, : len(values)], values.clamp(-largest, largest).to(dtype).float())


@every_isa
@pytest.mark.parametrize("position", [0, 1, 8191, 131071, 1_000_000])
def test_rotations_are_accurate_at_any_position(isa, position):
    frequencies, out = 500000 ** -torch.linspace(0, 1, 64), torch.zeros(1, 128)
    span = Span(position, 1, [0] * blocks_for(position + 1))
    run(cpu(isa), [ops.RotaryTable(frequencies=frequencies, out=out)], Batch([0], [span], []))
    angles = (position * frequencies).double()
    expected = torch.cat([angles.cos(), angles.sin()])
    torch.testing.assert_close(out[0].double(), expected, rtol=0, atol=6e-8)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_partial_rope_turns_a_heads_first_values_and_leaves_the_rest(name):
    backend = REFERENCE if name == "reference" else cpu("portable")
    rows = torch.tensor([[0.0] * 6 + [1, 2, 3, 4, 5, 6] + [0] * 6] * 2)
    _, cache = attend(backend, [rows], (1, 1, 6), torch.float32, pairs=1)
    second_key = cache[0, 0, 0].view(6, BLOCK_TOKENS)[:, 1]
    turned = complex(1, 2) * complex(math.cos(1), math.sin(1))
    assert second_key.tolist() == pytest.approx([turned.real, turned.imag, 3, 4, 5, 6], abs=1e-6)


def test_a_block_outside_the_pool_is_refused():
    backend, cache = cpu("portable"), torch.zeros(2, 1, 2, BLOCK_TOKENS * 8)
    op = ops.Attention(
        qkv=torch.zeros(1, 24), cos_sin=torch.zeros(1, 8), kv_cache=cache, out=torch.zeros(1, 8)
    )
    with pytest.raises(ValueError, match="block"):
        run(backend, [op], Batch([0], [Span(0, 1, [2])], []))


@pytest.mark.parametrize("backend", [REFERENCE, cpu("portable")], ids=["torch", "cpu"])
@pytest.mark.parametrize(("sink", "share"), [(0.0, 1 / 2), (200.0, 0), (-200.0, 1)])
def test_a_sink_takes_its_share_of_the_softmax_and_has_no_value(backend, sink, share):
    rows = torch.cat([torch.zeros(1, 16), torch.ones(1, 8)], dim=1)
    out, _ = attend(backend, [rows], (1, 1, 8), torch.float32, sinks=torch.tensor([sink]))
    torch.testing.assert_close(out, torch.full((1, 8), float(share)))


def test_a_table_without_every_groups_blocks_is_refused():
    attention = ops.Attention(
        qkv=torch.zeros(1, 24),
        cos_sin=torch.zeros(1, 8),
        kv_cache=torch.zeros(4, 1, 2, BLOCK_TOKENS * 8),
        cache_group=1,
        num_cache_groups=2,
        out=torch.zeros(1, 8),
    )
    run(cpu("portable"), [attention], Batch([0], [Span(16, 1, [0, 1, 2, 3])], []))
    with pytest.raises(ValueError, match="batch"):
        run(cpu("portable"), [attention], Batch([0], [Span(16, 1, [0, 1, 2])], []))
