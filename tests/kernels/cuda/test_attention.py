import itertools
import math
import random

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda import attention_work
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.kernels.running import assert_same_bits, run

pytestmark = pytest.mark.triton

LAYERS, LAYER = 3, 1
BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
S = attention_work.SEGMENT_KEYS
CASES = {
    "grouped": {"shape": (2, 4, 128), "dtype": F16},
    "odd sizes, head norms": {"shape": (3, 7, 22), "dtype": BF16, "norms": True},
    "ungrouped, window": {"shape": (2, 1, 64), "dtype": F16, "window": 70},
    "heads of phi3": {"shape": (2, 1, 96), "dtype": F16},
    "partial rope": {"shape": (1, 3, 128), "dtype": F16, "pairs": 48},
    "partial rope, head norms": {"shape": (1, 2, 22), "dtype": BF16, "pairs": 2, "norms": True},
    "long window": {"shape": (1, 2, 64), "dtype": F16, "window": S + 5},
}


def attend(
    backend, sequences, steps, shape, dtype, norms=False, window=None, pairs=None, kv_scales=None
):
    """Each step maps some of the sequences to the lengths of their next chunks.

    With `kv_scales` the cache is FP8, and `dtype` is only the result's type.
    """
    kv_heads, group, size = shape
    pairs = pairs or size // 2
    needed = [blocks_for(len(rows)) for rows in sequences]
    order = random.Random(len(steps)).sample(range(sum(needed) + 1), sum(needed) + 1)
    tables = [[order.pop() for _ in range(count)] for count in needed]
    layout = (sum(needed) + 1, kv_heads, LAYERS, 2, BLOCK_TOKENS * size)
    cache = on(backend, torch.full(layout, math.nan), dtype if kv_scales is None else E4M3)
    most = max(sum(step.values()) for step in steps)
    qkv, rotary = (
        backend.zeros([most, n], torch.float32) for n in (sequences[0].shape[1], 2 * pairs)
    )
    out = backend.zeros([most, kv_heads * group * size], backend.operand_dtype(dtype))
    weights = torch.linspace(0.5, 1.5, size)
    options = {"window": window, "kv_scales": kv_scales}
    if norms:
        options |= {
            "query_norm": RmsNorm(weights, 1e-6),
            "key_norm": RmsNorm(weights.flip(0), 1e-6),
        }
    frequencies = 10000 ** -torch.linspace(0, 1, pairs)
    table = ops.RotaryTable(frequencies=frequencies, scale=1.1, out=rotary)
    attention = ops.Attention(
        qkv=qkv, cos_sin=rotary, kv_cache=cache[:, :, LAYER], out=out, **options
    )
    program = backend.lower([table, attention])
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for step in steps:
        rows = torch.cat([sequences[i][done[i] : done[i] + n] for i, n in step.items()])
        qkv[: len(rows)] = rows
        out.fill_(math.nan)
        spans = [Span(done[i], n, tables[i]) for i, n in step.items()]
        program.run(Batch([0] * len(rows), spans, [], sequence_keys=list(step)))
        for i, chunk in zip(step, out[: len(rows)].split(list(step.values())), strict=True):
            outputs[i].append(chunk.to("cpu", torch.float32, copy=True))
            done[i] += len(chunk)
    assert done == [len(rows) for rows in sequences]
    cache = cache.cpu()
    assert cache[order].isnan().all(), "wrote to a stranger's block"
    assert cache[:, :, [0, 2]].isnan().all(), "wrote to another layer"
    held = cache[[block for table in tables for block in table], :, LAYER]
    return torch.cat([chunk for chunks in outputs for chunk in chunks]), held


def sequences_for(shape, lengths):
    torch.manual_seed(0)
    kv_heads, group, size = shape
    return [torch.randn(length, (group + 2) * kv_heads * size) for length in lengths]


def at_once(sequences):
    return [{i: len(rows) for i, rows in enumerate(sequences)}]


def in_pieces(sequences, seed):
    """Decodes stand at the segments' edges and at each sequence's end."""
    rng, cuts = random.Random(seed), []
    for length in map(len, sequences):
        edges = {0, S - 1, S, S + 1, 2 * S, 2 * S + 1, length - 1, *rng.choices(range(length), k=2)}
        edges = sorted({edge for edge in edges if edge < length} | {length})
        cuts.append([b - a for a, b in itertools.pairwise(edges)])
    steps = []
    while left := [i for i, chunks in enumerate(cuts) if chunks]:
        steps.append({i: cuts[i].pop(0) for i in rng.sample(left, rng.randint(1, len(left)))})
    return steps


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_the_reference_and_has_the_same_bits_in_any_pieces(name):
    case, backend = CASES[name], new_backend()
    longest = 2 * S + 9 if name == "long window" else S + 90
    sequences = sequences_for(
        case["shape"], [longest, 17, 1] if INTERPRETED else [1700, 900, 17, 1]
    )
    got, cache = attend(backend, sequences, at_once(sequences), **case)
    expected, _ = attend(ReferenceBackend(), sequences, at_once(sequences), **case)
    step = torch.finfo(case["dtype"]).eps
    torch.testing.assert_close(got, expected, rtol=0, atol=6 * step)
    assert (got - expected).norm() < step * expected.norm()
    for seed in range(1 if INTERPRETED else 20):
        again, other_cache = attend(backend, sequences, in_pieces(sequences, seed), **case)
        assert_same_bits(again, got)
        assert_same_bits(other_cache, cache)


def test_a_decode_has_the_same_bits_however_its_keys_are_shared_out(monkeypatch):
    case, backend = {"shape": (1, 1, 16), "dtype": F16}, new_backend()
    sequences = sequences_for(case["shape"], [2 * S + 3, S + 1])
    expected, _ = attend(backend, sequences, at_once(sequences), **case)
    for limit in [("MAX_PIECES", 2), ("MAX_PIECES", 1), ("MAX_PARTS", 3)]:
        with monkeypatch.context() as patch:
            patch.setattr(attention_work, *limit)
            got, _ = attend(backend, sequences, [{0: 2 * S + 2, 1: S}, {0: 1, 1: 1}], **case)
        assert_same_bits(got, expected)


@pytest.mark.parametrize("kv_scales", [None, torch.ones(2, 1)], ids=["float16", "fp8"])
@pytest.mark.parametrize("columns", [slice(16, 32), slice(32, 48)], ids=["key", "value"])
def test_nan_spoils_its_own_and_later_tokens_but_no_earlier_one(columns, kv_scales):
    case, backend = {"shape": (1, 1, 16), "dtype": F16, "kv_scales": kv_scales}, new_backend()
    (rows,) = sequences_for(case["shape"], [9])
    clean, _ = attend(backend, [rows], [{0: 9}], **case)
    rows[5, columns] = math.nan
    spoilt, _ = attend(backend, [rows], [{0: 9}], **case)
    assert_same_bits(spoilt[:5], clean[:5])
    assert spoilt[5:].isnan().all()


def test_the_cache_saturates():
    rows = torch.tensor([[0.0] * 32 + [7e4, -1e9] * 8])
    stored, _ = attend(new_backend(), [rows], [{0: 1}], (1, 1, 16), F16)
    assert stored[0].tolist() == [65504, -65504] * 8


@pytest.mark.parametrize(
    ("architecture", "length", "case"),
    [
        (80, 35, {"shape": (2, 4, 128), "dtype": F16}),
        (89, 9, {"shape": (2, 3, 22), "dtype": F16, "pairs": 8, "norms": True}),
        (89, S + 2, {"shape": (1, 1, 16), "dtype": F16}),
    ],
    ids=["grouped", "odd sizes, partial rope, head norms", "two segments"],
)
def test_an_fp8_cache_matches_the_reference_and_gives_a_decode_a_prompts_bits(
    architecture, length, case
):
    """FP8 queries or softmax weights would be several times too far from the reference."""
    scales = torch.tensor([[0.011, 0.7], [3.0, 0.004]])  # the last one saturates
    case = case | {"kv_scales": scales[:, : case["shape"][0]]}
    backend = new_backend(architecture)
    sequences = sequences_for(case["shape"], [length] if INTERPRETED else [1700, 900, 17, 1])
    got, cache = attend(backend, sequences, at_once(sequences), **case)
    expected, _ = attend(ReferenceBackend(), sequences, at_once(sequences), **case)
    assert (got - expected).norm() < 4e-3 * expected.norm()
    steps = [{0: length - 1}, {0: 1}] if INTERPRETED else in_pieces(sequences, 0)
    again, other_cache = attend(backend, sequences, steps, **case)
    assert_same_bits(again, got)
    assert_same_bits(other_cache, cache)


@pytest.mark.parametrize("architecture", [80, 89] if INTERPRETED else [None])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_an_fp8_cache_rounds_as_torch_does_and_gives_every_code_back(architecture, scale):
    """Each sequence is one token, which attends to its own value."""
    exact = torch.arange(0x7F, dtype=torch.uint8).view(E4M3).float()
    ties = (exact[:-1] + exact[1:]) / 2
    beside_ties = [ties.nextafter(exact[:-1]), ties.nextafter(exact[1:])]
    extremes = torch.tensor([1e-40, 1e-9, 449, 464, 480, 1e30, math.inf])
    values = scale * torch.cat([exact, ties, *beside_ties, extremes])
    values = torch.cat([values, -values]).view(8, 128)
    sequences = list(torch.cat([torch.zeros(8, 256), values], 1).split(1))
    scales = torch.full((2, 1), scale)
    backend = new_backend(architecture)
    got, cache = attend(backend, sequences, at_once(sequences), (1, 1, 128), F16, kv_scales=scales)
    expected = (values / scales[1]).clamp(-448, 448).to(E4M3)
    assert_same_bits(cache[:, 0, 1, :128], expected)
    assert torch.equal(got, (expected.float() * scale).half().float())


@pytest.mark.parametrize("position", [0, 8191, 1_000_000])
def test_rotations_are_accurate_at_any_position(position):
    backend, frequencies = new_backend(), 500000 ** -torch.linspace(0, 1, 64)
    out = backend.zeros([1, 128], torch.float32)
    span = Span(position, 1, [0] * blocks_for(position + 1))
    run(backend, [ops.RotaryTable(frequencies=frequencies, out=out)], Batch([0], [span], []))
    angles = (position * frequencies).double()
    expected = torch.cat([angles.cos(), angles.sin()])
    torch.testing.assert_close(out[0].cpu().double(), expected, rtol=0, atol=2e-7)


@pytest.mark.gpu
def test_a_block_beyond_32_bit_offsets_is_reached():
    backend, size = new_backend(), 128
    cache = backend.zeros([(1 << 32) // (32 * size) + 1, 1, 1, 2, 16 * size], F16)
    qkv, rotary = on(backend, torch.randn(1, 3 * size)), backend.zeros([1, size], torch.float32)
    out = backend.zeros([1, size], F16)
    op = ops.Attention(qkv=qkv, cos_sin=rotary, kv_cache=cache[:, :, 0], out=out)
    run(backend, [op], Batch([0], [Span(0, 1, [len(cache) - 1])], []))
    assert torch.equal(out[0], qkv[0, 2 * size :].half())
    assert torch.equal(cache[-1, 0, 0, 1, :size], out[0])
