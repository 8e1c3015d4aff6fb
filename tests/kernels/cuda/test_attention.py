import math

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda import attention_work
from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import blocks_for
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.kernels.cuda.paging import at_once, in_pieces, run_steps
from tests.kernels.running import assert_same_bits, run

pytestmark = pytest.mark.triton

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
S = attention_work.SEGMENT_KEYS
CASES = {
    "grouped": {"shape": (2, 4, 128), "dtype": F16},
    "odd sizes, head norms": {"shape": (3, 7, 22), "dtype": BF16, "norms": True},
    "ungrouped, window": {"shape": (2, 1, 64), "dtype": F16, "window": 70},
    "heads of phi3": {"shape": (2, 1, 96), "dtype": F16},
    "partial rope": {"shape": (1, 3, 128), "dtype": F16, "pairs": 48},
    "partial rope, head norms": {"shape": (1, 2, 22), "dtype": BF16, "pairs": 2, "norms": True},
    "no rope": {"shape": (1, 2, 22), "dtype": F16, "rope": False},
    "long window": {"shape": (1, 2, 64), "dtype": F16, "window": S + 5},
    "sinks, a scale, a window in a second group": {
        "shape": (1, 3, 64),
        "dtype": F16,
        "sinks": torch.tensor([5.0, 0.5, -math.inf]),
        "scale": 0.1,
        "window": 70,
        "cache_group": 1,
        "num_cache_groups": 2,
    },
    "norms over heads": {"shape": (2, 3, 24), "dtype": F16, "pairs": 6, "norms": "over heads"},
}
# The interpreter is slow, so it crosses a segment's edge only with some of the head sizes.
INTERPRETED_LENGTHS = {
    "long window": 2 * S + 9,
    "no rope": 20,
    **dict.fromkeys(["odd sizes, head norms", "partial rope", "norms over heads"], 70),
}


def attend(backend, sequences, steps, shape, dtype, norms=False, pairs=None, rope=True, **options):
    """With `kv_scales` the cache is FP8, and `dtype` is only the result's type.

    `norms` are those of single heads, or are "over heads".
    """
    kv_heads, group, size = shape
    pairs = pairs or size // 2

    def make_ops(max_rows, layer):
        def zeros(width, dtype=torch.float32):
            return backend.zeros([max_rows, width], dtype)

        qkv, out = zeros(sequences[0].shape[1]), zeros(kv_heads * group * size, operand)
        frequencies = 10000 ** -torch.linspace(0, 1, pairs)
        table = ops.RotaryTable(frequencies=frequencies, scale=1.1, out=zeros(2 * pairs))
        before, normed = [table], {}
        if norms:
            num_queries, num_keys = (1, 1) if norms is True else (kv_heads * group, kv_heads)
            normed["query_norm"] = RmsNorm(torch.linspace(0.5, 1.5, num_queries * size), 1e-6)
            normed["key_norm"] = RmsNorm(torch.linspace(1.5, 0.5, num_keys * size), 1e-6)
        if norms == "over heads":
            normed["head_squares"] = zeros(2 * kv_heads * group)
            before.append(ops.HeadSquares(qkv=qkv, head_dim=size, out=normed["head_squares"]))
        cos_sin = table.out if rope else None
        attention = ops.Attention(
            qkv=qkv, cos_sin=cos_sin, kv_cache=layer, out=out, **normed, **options
        )
        return [*before, attention], lambda rows: qkv[: len(rows)].copy_(rows)

    operand = backend.operand_dtype(dtype)
    cache_dtype = dtype if options.get("kv_scales") is None else E4M3
    return run_steps(backend, make_ops, sequences, steps, (kv_heads, 2, size), cache_dtype, options)


def sequences_for(shape, lengths):
    torch.manual_seed(0)
    kv_heads, group, size = shape
    return [torch.randn(length, (group + 2) * kv_heads * size) for length in lengths]


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_the_reference_and_has_the_same_bits_in_any_pieces(name):
    case, backend = CASES[name], new_backend()
    longest = INTERPRETED_LENGTHS.get(name, S + 90)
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
    case, backend = {"shape": (1, 1, 16), "dtype": F16, "sinks": torch.tensor([6.0])}, new_backend()
    sequences = sequences_for(case["shape"], [2 * S + 3, S + 1])
    expected, _ = attend(backend, sequences, at_once(sequences), **case)
    monkeypatch.setattr(attention_work, "DECODE_PROGRAMS", 1)
    for limit in [("MIN_PIECES", 2), ("MIN_PIECES", 1), ("MAX_PARTS", 3)]:
        with monkeypatch.context() as patch:
            patch.setattr(attention_work, *limit)
            got, _ = attend(backend, sequences, [{0: 2 * S + 2, 1: S}, {0: 1, 1: 1}], **case)
        assert_same_bits(got, expected)


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_scales": torch.ones(2, 1)}, {"rope": False}],
    ids=["float16", "fp8", "no rope"],
)
@pytest.mark.parametrize("columns", [slice(16, 32), slice(32, 48)], ids=["key", "value"])
def test_nan_spoils_its_own_and_later_tokens_but_no_earlier_one(columns, settings):
    case, backend = {"shape": (1, 1, 16), "dtype": F16, **settings}, new_backend()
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
