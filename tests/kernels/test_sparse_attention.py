import dataclasses
import math
from random import Random

import pytest
import torch

from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import LatentAttention
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.backends import REFERENCE, cpu, every_isa
from tests.kernels.caching import run_cached
from tests.kernels.running import assert_same_bits, run
from tests.kernels.sparse import AttentionCase, IndexerCase

F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
SECOND_GROUP = {"cache_group": 1, "num_cache_groups": 2}
# For each: the cache's type, the lengths, the heads with their two sizes, top-k, and other fields.
INDEXERS = {
    "deepseek's sizes": (F16, [70], (64, 128, 64), 33, {"interleaved": False}),
    "odd sizes": (F32, [110, 5, 6], (13, 21, 6), 5, {}),
    "all values rotated": (BF16, [49, 97], (17, 8, 8), 48, SECOND_GROUP),
    "one key, fp8": (FP8, [60], (20, 32, 16), 1, {}),
}
ATTENTIONS = {
    "several tiles": (F16, [130, 7], (33, 48, 16), 100, {}),
    "odd sizes": (F32, [60, 6], (3, 43, 6), 5, {"interleaved": False, **SECOND_GROUP}),
    "one whole tile, fp8": (FP8, [70], (16, 16, 8), 48, {}),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def scales_for(dtype, scale):
    return {"kv_scales": torch.tensor([[scale], [math.nan]])} if dtype == FP8 else {}


def new_case(kind, dtype, lengths, shape, top_k, options):
    return kind.random(lengths, *shape, top_k, **options, **scales_for(dtype, 0.02)), dtype


def compute(backend, case, dtype, random=None, change=lambda op: op):
    def make_ops(rows, layer):
        (table, op), load = case.make_ops(backend, len(rows), layer)
        load(rows)
        return [table, change(op)]

    sequences, shape = case.sequences, case.cache_shape
    return run_cached(backend, make_ops, sequences, shape, dtype, random, case.options)


def choose(backend, case, dtype, random=None):
    chosen, cache = compute(backend, case, dtype, random)
    return chosen[case.has_choice()], cache


def assert_caches_agree(cache, expected, dtype):
    """A key that differs in its last float32 bit may round to the next value of the cache."""
    step = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(cache, expected, rtol=step, atol=2e-5, equal_nan=True)


@every_isa
@pytest.mark.parametrize("name", INDEXERS)
def test_the_indexer_chooses_as_the_reference_does_in_any_chunks_on_any_threads(isa, name):
    case, dtype = new_case(IndexerCase, *INDEXERS[name])
    expected, expected_cache = choose(REFERENCE, case, dtype)
    chosen, cache = choose(cpu("portable"), case, dtype)
    assert torch.equal(chosen, expected)
    assert_caches_agree(cache, expected_cache, dtype)
    for threads in (1, 3):
        again, other_cache = choose(cpu(isa, threads), case, dtype, Random(threads))
        assert torch.equal(again, chosen)
        assert_same_bits(other_cache, cache)


@every_isa
def test_scores_that_differ_only_by_rounding_give_one_choice_everywhere(isa):
    """All keys are nearly the same, so the order of every sum shows in the choice."""
    case = IndexerCase.random([120], 13, 24, 2, 20)
    queries, key, _ = case.split(case.sequences[0])
    queries.unflatten(1, (13, 24))[:, :, :2] = 0
    key.copy_(key[0] + 1e-7 * key)
    chosen, _ = choose(cpu("portable"), case, F32)
    assert not torch.equal(chosen, choose(REFERENCE, case, F32)[0]), "rounding decides nothing"
    assert torch.equal(choose(cpu(isa, 5), case, F32, Random(0))[0], chosen)


@every_isa
@pytest.mark.parametrize("dtype", [F16, FP8])
def test_ties_go_to_the_lower_position(isa, dtype):
    case = IndexerCase.exact([150, 30], 11, **scales_for(dtype, 0.5))
    chosen, _ = choose(cpu(isa, 2), case, dtype, Random(0))
    assert torch.equal(chosen, choose(REFERENCE, case, dtype)[0])


@every_isa
@pytest.mark.parametrize("weight", [0.0, -1e-30], ids=["zeros", "zeros of both signs"])
def test_equal_scores_choose_the_first_keys(isa, weight):
    """A score is 0.0 where the ReLU cuts it off, and else underflows to -0.0."""
    case = IndexerCase.random([60], 1, 8, 2, 9)
    queries, _, head_weights = case.split(case.sequences[0])
    queries *= 1e-30
    head_weights.fill_(weight)
    for backend in (cpu(isa), REFERENCE):
        chosen, _ = choose(backend, case, F32)
        assert (chosen == torch.arange(9)).all()


@every_isa
@pytest.mark.parametrize("top_k", [1, 700, 2048, 4200])
def test_threads_that_share_one_long_row_choose_as_one_does(isa, top_k):
    length, num_steps = 4300, 12
    case = IndexerCase.exact([length], top_k)
    (rows,) = case.sequences
    blocks = list(range(blocks_for(length)))

    def decode(backend):
        layer = torch.zeros(len(blocks), 1, 1, BLOCK_TOKENS * case.head_dim, dtype=F16)
        only_caches = dataclasses.replace(case, top_k=length)
        ops, load = only_caches.make_ops(backend, length, layer)
        load(rows)
        run(backend, ops, Batch([0] * length, [Span(0, length, blocks)], []))
        ops, load = case.make_ops(backend, 1, layer)
        for position in range(length - num_steps, length):
            load(rows[position, None])
            run(backend, ops, Batch([0], [Span(position, 1, blocks)], []))
            yield ops[-1].out[0].tolist()

    assert list(decode(cpu(isa, 5))) == list(decode(REFERENCE))


@every_isa
@pytest.mark.parametrize("dtype", [F16, FP8])
def test_every_later_token_chooses_a_nan_key_and_no_other_notices_it(isa, dtype):
    case = IndexerCase.random([70], 9, 16, 8, 4, **scales_for(dtype, 1.0))
    clean, _ = compute(cpu(isa), case, dtype)
    _, key, _ = case.split(case.sequences[0])
    key[30, 3] = math.nan
    for backend in (cpu(isa), REFERENCE):
        spoilt, _ = compute(backend, case, dtype)
        assert (spoilt[30:] == 30).any(1).all()
        assert torch.equal(spoilt[4:30], clean[4:30])


@every_isa
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunks_on_any_rank(isa, name):
    case, dtype = new_case(AttentionCase, *ATTENTIONS[name])
    expected, expected_cache = compute(REFERENCE, case, dtype)
    got, cache = compute(cpu("portable"), case, dtype)
    assert_caches_agree(cache, expected_cache, dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=max(2 * torch.finfo(dtype).eps, 2e-5))
    assert (got - expected).abs().mean() < 1e-5
    for threads, first_head in [(1, 0), (3, 2)]:
        case.own = slice(first_head, None)
        again, other_cache = compute(cpu(isa, threads), case, dtype, Random(threads))
        assert_same_bits(again, case.own_heads(got))
        assert_same_bits(other_cache, cache)


@every_isa
@pytest.mark.parametrize("dtype", [F16, FP8])
def test_nan_in_a_key_reaches_exactly_the_tokens_that_chose_it(isa, dtype):
    case, _ = new_case(AttentionCase, dtype, [90], (4, 16, 8), 20, {})
    clean, _ = compute(cpu(isa), case, dtype)
    _, _, latent, chosen = case.split(case.sequences[0])
    latent[33, 0] = math.nan
    chose_it = (chosen == 33).any(1)
    assert chose_it.any()
    assert not chose_it[33:].all()
    spoilt, _ = compute(cpu(isa), case, dtype)
    assert spoilt[chose_it].isnan().all()
    assert_same_bits(spoilt[~chose_it], clean[~chose_it])


@every_isa
def test_a_token_with_at_most_top_k_keys_has_the_bits_of_dense_attention(isa):
    def as_dense(op):
        return LatentAttention(**{name: v for name, v in vars(op).items() if name != "chosen"})

    case = AttentionCase.random([61], 4, 16, 8, 60)
    sparse, _ = compute(cpu(isa), case, F16)
    dense, _ = compute(cpu(isa), case, F16, change=as_dense)
    assert_same_bits(sparse[:60], dense[:60])
    assert not torch.equal(sparse[60], dense[60])
