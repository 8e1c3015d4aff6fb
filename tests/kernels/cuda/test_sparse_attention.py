import dataclasses
import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from benchmarks.gpu_host import IdleDevice
from kvbaton.kernels.cuda import attention_work, index_scores, top_k
from kvbaton.kernels.cuda.attention_work import SEGMENT_KEYS, WorkLimits
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.ops import indexer
from kvbaton.kernels.interface import Batch, BatchLimits, Span
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.cuda.devices import INTERPRETED, new_backend, new_device, on
from tests.kernels.cuda.paging import at_once, in_pieces, run_steps
from tests.kernels.running import assert_same_bits, run
from tests.kernels.sparse import AttentionCase, IndexerCase
from tests.support.tiny_model import load, save_model
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.triton

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SECOND_GROUP = {"cache_group": 1, "num_cache_groups": 2}
FP8 = {"kv_scales": torch.tensor([[0.02], [math.nan]])}
REAL_K = 2048
ON_A_GPU = [5000, 2100, 17, 1]  # lengths


@pytest.fixture(autouse=True)
def _seed_and_small_scratch(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        monkeypatch.setattr(indexer, "MAX_GPU_SCORES", 1 << 16)


def run_case(backend, case, steps):
    dtype = E4M3 if "kv_scales" in case.options else F16
    make_ops = partial(case.make_ops, backend)
    return run_steps(
        backend, make_ops, case.sequences, steps, case.cache_shape, dtype, case.options
    )


def drawn_from(values, length):
    return torch.as_tensor(values)[torch.randint(len(values), [length])]


@pytest.mark.parametrize("spread", [False, True], ids=["one program", "in pieces"])
def test_top_k_is_that_of_a_stable_sort(spread):
    length = 3 * top_k._TILE + 5
    last_bits = (torch.arange(-300, 300, dtype=torch.int32) + 0x3F800000).view(torch.float32)
    rows = [
        torch.randn(length if INTERPRETED else 200_000),
        torch.randn(REAL_K + 1),  # only the lowest score is left out
        drawn_from(last_bits, length),
        drawn_from(-last_bits, length),
        drawn_from([0.0, -0.0] * 4 + [1e-45, -1e-45], length),
        drawn_from([math.nan, -math.nan, math.inf, 1.0], length),
        torch.full([REAL_K + 9], -math.inf),
        torch.randn(REAL_K),  # nothing is left out, and so nothing is written
    ]
    scores = torch.full([len(rows), blocks_for(len(rows[0])) * BLOCK_TOKENS], math.inf)
    for padded, row in zip(scores, rows, strict=True):
        padded[: len(row)] = row
    device = new_device()
    positions = torch.tensor([len(row) - 1 for row in rows], dtype=torch.int32, device=device.place)
    counts = positions.new_full(top_k.COUNTS_SHAPE, 77)
    out = positions.new_full([len(rows), REAL_K], -1)
    top_k.select_top_k(device, scores.to(device.place), positions, counts, out, spread=spread)
    for row, got in zip(rows[:-1], out.tolist(), strict=False):
        best_first = row.masked_fill(row.isnan(), math.inf).argsort(descending=True, stable=True)
        assert got == sorted(best_first[:REAL_K].tolist())
    assert (out[-1] == -1).all()


def test_ties_go_to_the_lower_position_in_any_rounds_and_pieces(monkeypatch):
    """One sequence has a NaN key, which all later tokens choose."""
    lengths, k = ([70, 9], 6) if INTERPRETED else (ON_A_GPU, REAL_K)
    case = IndexerCase.exact(lengths, k, **SECOND_GROUP)
    _, keys, _ = case.split(case.sequences[1])
    keys[k + 1, 0] = math.nan
    expected, _ = run_case(ReferenceBackend(), case, at_once(case.sequences))
    monkeypatch.setattr(indexer, "MAX_GPU_SCORES", 37 * blocks_for(lengths[0]) * BLOCK_TOKENS)
    monkeypatch.setattr(index_scores, "_MIN_PIECE_KEYS", index_scores._TILE_KEYS)
    got, _ = run_case(new_backend(), case, at_once(case.sequences))
    assert torch.equal(got, expected)
    assert k + 1 in got[lengths[0] + lengths[1] - 1]


# For each: a card, the heads with their two sizes, and further fields of the operation.
INDEXERS = {
    "deepseek's sizes": (90, (64, 128, 64), {"interleaved": False}),
    "odd sizes, fp8": (80, (19, 24, 6), FP8),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_indexer_chooses_as_the_reference_and_the_same_in_any_pieces(name):
    architecture, sizes, options = INDEXERS[name]
    lengths, k = ([11, 6], 4) if INTERPRETED else (ON_A_GPU, REAL_K)
    backend, case = new_backend(architecture), IndexerCase.random(lengths, *sizes, k, **options)
    got, cache = run_case(backend, case, at_once(case.sequences))
    expected, expected_cache = run_case(ReferenceBackend(), case, at_once(case.sequences))
    # Queries are rounded to 16 bits here, which can swap two scores that nearly tie.
    for row, expected_row in zip(got.tolist(), expected.tolist(), strict=True):
        assert len(set(row) - set(expected_row)) <= k // 100
    keys = cache.float().unflatten(-1, (BLOCK_TOKENS, -1)).nan_to_num()
    expected_keys = expected_cache.float().unflatten(-1, (-1, BLOCK_TOKENS)).mT.nan_to_num()
    assert (keys - expected_keys).norm() < 1e-3 * expected_keys.norm()
    for seed in range(1 if INTERPRETED else 20):
        again, other_cache = run_case(backend, case, in_pieces(case.sequences, seed))
        assert torch.equal(again, got)
        assert_same_bits(other_cache, cache)


# For each: a card, the heads with their two sizes, and further fields of the operation.
ATTENTIONS = {
    "deepseek's sizes, two tiles of heads": (80, (20, 512, 64), {}),
    "odd sizes, fp8, a second group": (90, (3, 43, 6), FP8 | SECOND_GROUP),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_the_reference_and_has_the_same_bits_in_any_pieces_on_any_rank(name):
    architecture, sizes, options = ATTENTIONS[name]
    lengths, k = ([7], 3) if INTERPRETED else (ON_A_GPU, REAL_K)
    case = AttentionCase.random(lengths, *sizes, k, never_chosen=[k + 1], **options)
    _, _, latents, _ = case.split(case.sequences[0])
    latents[k + 1] = math.nan
    backend, case = new_backend(architecture), dataclasses.replace(case, operand=BF16)
    got, _ = run_case(backend, case, at_once(case.sequences))
    expected, _ = run_case(ReferenceBackend(), case, at_once(case.sequences))
    assert (got - expected).norm() < torch.finfo(BF16).eps * expected.norm()
    for seed in range(1 if INTERPRETED else 20):
        rank = dataclasses.replace(case, own=slice((case.heads // 2 + seed) % case.heads, None))
        again, _ = run_case(backend, rank, in_pieces(case.sequences, seed))
        assert_same_bits(again, rank.own_heads(got))


def last_rows(backend, case, pool, blocks, num_rows):
    """Runs the end of the case's one sequence. The pool stands for what came before."""
    (rows,) = case.sequences
    operations, load_rows = case.make_ops(backend, num_rows, on(backend, pool))
    load_rows(rows[-num_rows:])
    span = Span(len(rows) - num_rows, num_rows, blocks)
    run(backend, operations, Batch([0] * num_rows, [span], []))
    return operations[-1].out.cpu()


def test_a_decode_that_is_cut_among_its_chosen_keys_has_the_bits_of_a_prompt():
    length, k = 2 * SEGMENT_KEYS + 9, SEGMENT_KEYS + 5
    case = dataclasses.replace(AttentionCase.random([length], 2, 16, 8, k), operand=BF16)
    blocks = torch.randperm(blocks_for(length)).tolist()
    pool = torch.randn(len(blocks), 1, 1, BLOCK_TOKENS * 24).half()
    *_, chosen = case.split(case.sequences[0])
    chosen[-1] = torch.randperm(length - 2)[:k].sort().values  # only the prompt writes the next key
    backend = new_backend()
    decode = last_rows(backend, case, pool, blocks, 1)
    assert_same_bits(decode, last_rows(backend, case, pool, blocks, 2)[1:])
    expected = last_rows(ReferenceBackend(), case, pool, blocks, 1)
    assert (decode.float() - expected).norm() < torch.finfo(BF16).eps * expected.norm()


def test_attentions_work_does_not_grow_past_k():
    limits = WorkLimits(tile_tokens=1, max_pieces=128, max_parts=1024, max_keys=REAL_K)
    items, _ = attention_work.divide([Span(200_000, 1, []), Span(9000, 2, [])], [0, 0], limits)
    sizes = [item.end_key - item.first_key for item in items]
    assert sizes == [REAL_K] * 2 + [SEGMENT_KEYS] * (REAL_K // SEGMENT_KEYS)


def test_a_batch_with_an_item_for_each_of_65_536_tokens_fits_into_a_cuda_grid():
    limits = WorkLimits(tile_tokens=1, max_pieces=128, max_parts=1024, max_keys=REAL_K)
    assert limits.likely_max_items(4096) > 4096
    assert limits.likely_max_items(65_536) < 2**16


def test_a_graph_that_was_recorded_for_padding_chooses_at_any_position():
    length, k = 23, 5
    backend, case = new_backend(), IndexerCase.exact([length], k)
    expected, _ = run_case(ReferenceBackend(), case, at_once(case.sequences))
    pool = backend.zeros([2, 1, 1, BLOCK_TOKENS * case.head_dim], F16)
    operations, load_rows = case.make_ops(backend, 16, pool)
    program = backend.lower(operations)
    program._graphs.record(BatchLimits(max_tokens=16, max_logits_rows=2, max_len=length))
    got = []
    for rows in case.sequences[0].split([13, 9, 1]):
        load_rows(rows)
        program.run(Batch([0] * len(rows), [Span(len(got), len(rows), [1, 0])], []))
        got += operations[-1].out[: len(rows)].tolist()
    assert got[k:] == expected[k:].tolist()
    assert program._graphs._graphs, "the graphs were dropped"


def test_the_probe_past_k_leaves_the_graphs_in_use_under_a_short_max_model_len(tmp_path):
    save_model(tmp_path, **VARIANTS["deepseek v32"] | {"index_topk": REAL_K})
    device, replay = IdleDevice(), Mock()
    device.processors, device.shared_bytes = 132, 227 << 10
    device.record = lambda work: replay
    model = load(tmp_path, CudaBackend(device), max_batch_tokens=8, max_model_len=16)
    replay.reset_mock()
    model.decoder.forward(Batch([1], [Span(0, 1, [0])], []))
    replay.assert_called_once()
