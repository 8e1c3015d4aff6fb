import math
from itertools import product

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.cuda import quantized_matmul
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.quantized_tiles import usable_tiles
from kvbaton.kernels.formats import INT8_BY_ROW, Encoding, QuantizedRows, WeightFormat
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.quantize import dequantize
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, HostDevice, new_backend, new_device, on
from tests.kernels.cuda.quantized import BF16, F16, SCHEMES, Scheme, filled, random_rows, take
from tests.kernels.running import assert_same_bits, rows_batch, run

pytestmark = pytest.mark.triton

E4M3 = torch.float8_e4m3fn
REFERENCE = ReferenceBackend()
NUM_ROWS = 20 if INTERPRETED else 300
# The two differ in their packing, their tiles and their loads.
ada_and_hopper = pytest.mark.parametrize("architecture", [89, 90] if INTERPRETED else [None])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backend_for(scheme, architecture=90, **options):
    if scheme.fp8_activations and not new_device(architecture).has_fp8:
        pytest.skip("this card has no FP8 tensor cores")
    return new_backend(architecture, fp8_activations=scheme.fp8_activations, **options)


def lossless_inputs(num_rows, num_inputs):
    """Returns rows that neither 16 bits nor quantising to FP8 changes, each with its own scale."""
    x = (100 * torch.randn(num_rows, num_inputs)).clamp(-448, 448).to(E4M3).float()
    x[:, 0] = 448
    return x * 2.0 ** torch.randint(-9, -4, (num_rows, 1))


def multiply(backend, scheme, weights, x, *, gated=False, before=None, indices=(), **options):
    matrix = filled(backend, scheme, [weights], gated)
    operand = backend.operand_dtype(scheme.dtype)
    out = torch.full((len(indices or x) + 1, matrix.num_outputs), 7.0)
    if before is not None:
        out[:-1] = before
    op = ops.Linear(
        x=on(backend, x, torch.float32 if "norm" in options else operand),
        weight=matrix,
        out=on(backend, out, operand if gated else torch.float32),
        accumulate=before is not None,
        logits_only=bool(indices),
        **options,
    )
    run(backend, [op], rows_batch(len(x), indices))
    assert (op.out[-1] == 7).all(), "wrote past the last row"
    return op.out[:-1].float().cpu()


def assert_within(got, expected, share):
    """Each row's error is at most that share of its length."""
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() <= share


def rounding_of(scheme):
    """Bounds the relative error that the rounding of a few operands leaves in a row."""
    return 0.12 if scheme.fp8_activations else 2 * torch.finfo(scheme.dtype).eps


@ada_and_hopper
@pytest.mark.parametrize("name", SCHEMES)
def test_only_the_sums_are_rounded(name, architecture):
    """The last group is short, and on Hopper the inputs are aligned for TMA."""
    scheme, num_inputs = SCHEMES[name], 301 if architecture == 89 else 304
    weights, x = random_rows(scheme.format, 77, num_inputs), lossless_inputs(NUM_ROWS, num_inputs)
    options = {"bias": torch.randn(77), "before": torch.randn(NUM_ROWS, 77)}
    got = multiply(backend_for(scheme, architecture), scheme, weights, x, **options)
    expected = multiply(REFERENCE, scheme, weights, x, **options)
    assert_within(got, expected, 2e-3 if scheme.fp8_activations else 1e-5)


@pytest.mark.parametrize("name", ["nvfp4", "w8a8 by row"])
def test_squared_relu_comes_after_every_scale(name):
    scheme = SCHEMES[name]
    weights, x = random_rows(scheme.format, 45, 144), lossless_inputs(NUM_ROWS, 144)
    products = multiply(backend_for(scheme), scheme, weights, x)
    squares = multiply(backend_for(scheme), scheme, weights, x, squared_relu=True)
    assert_same_bits(squares, products.relu().square())


@pytest.mark.parametrize("name", SCHEMES)
def test_a_gated_matrix_after_a_norm_matches_the_reference(name):
    scheme = SCHEMES[name]
    weights, x = random_rows(scheme.format, 2 * 70, 141), torch.randn(NUM_ROWS, 141)
    options = {"gated": True, "norm": RmsNorm(torch.rand(141) + 0.5, 1e-5), "indices": [5, 0, 19]}
    got = multiply(backend_for(scheme), scheme, weights, x, **options)
    assert_within(got, multiply(REFERENCE, scheme, weights, x, **options), rounding_of(scheme))


@ada_and_hopper
@pytest.mark.parametrize("name", ["awq", "nvfp4", "int8 by row", "w8a8 by block", "w8a8 by row"])
def test_an_output_has_the_same_bits_in_any_tile_batch_and_share(name, architecture, monkeypatch):
    scheme, num_inputs = SCHEMES[name], 272 if INTERPRETED else 2704
    backend = backend_for(scheme, architecture)
    weights, x = random_rows(scheme.format, 45, num_inputs), torch.randn(NUM_ROWS, num_inputs)
    x[3], x[16] = math.nan, 1e4 * x[16]
    some = [17, 2]
    alone = torch.cat([multiply(backend, scheme, weights, x[[row]]) for row in some])
    assert alone.isfinite().all()
    share = slice(13, 40)  # of one rank
    assert_same_bits(multiply(backend, scheme, take(weights, share), x)[some], alone[:, share])

    packing = backend._workspace.packing_of(filled(backend, scheme, [weights]))
    for index, tile in enumerate(usable_tiles(backend._device, packing)):
        monkeypatch.setattr(quantized_matmul, "choose_quantized_tile", lambda *_, tile=tile: tile)
        if backend._device.has_wgmma:
            monkeypatch.setattr(Device, "has_tma", index % 2 == 0)
        assert_same_bits(multiply(backend, scheme, weights, x)[some], alone)


def weights_of(backend, scheme, rows):
    """Multiplies by the identity."""
    return multiply(backend, scheme, rows, torch.eye(rows.codes.shape[1])).T


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("encoding", Encoding)
def test_every_code_widens_exactly_in_every_place_of_a_word(encoding, dtype):
    codes = (torch.arange(1 << encoding.bits)[:, None] + 37 * torch.arange(32)).to(torch.uint8)
    codes &= (1 << encoding.bits) - 1
    if encoding is Encoding.E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    ones = torch.ones(len(codes))
    rows = QuantizedRows(codes=codes, scales=ones[:, None], row_scales=ones)
    scheme = Scheme(WeightFormat(encoding), dtype)
    assert torch.equal(weights_of(new_backend(), scheme, rows), dequantize(rows, scheme.format))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_every_e2m1_code_times_every_8_bit_scale_is_exact(name, dtype):
    scheme = SCHEMES[name]._replace(dtype=dtype)
    scale_dtype = getattr(torch, scheme.format.scale_dtype)
    # Beyond these, a weight is not a normal float32 number.
    scale_codes = torch.arange(0, 127) if scale_dtype == E4M3 else torch.arange(2, 252)
    scale_codes = torch.stack([scale_codes, scale_codes.flip(0)], 1).to(torch.uint8)
    codes = (torch.arange(2 * scheme.format.group_size) % 16).to(torch.uint8)
    rows = QuantizedRows(
        codes=codes.repeat(len(scale_codes), 1),
        scales=scale_codes.view(scale_dtype),
        row_scales=torch.ones(len(scale_codes)),
    )
    assert torch.equal(weights_of(new_backend(), scheme, rows), dequantize(rows, scheme.format))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_matrix_takes_hardly_more_memory_than_its_format_counts(name):
    scheme = SCHEMES[name]
    matrix = backend_for(scheme).new_matrix(1024, 6144, scheme.dtype, weight_format=scheme.format)
    assert 1 <= matrix.storage.nbytes / (1024 * scheme.format.row_bytes(6144)) < 1.07


def test_fast_numerics_multiply_a_quantized_matrix_as_exact_ones_do():
    scheme = SCHEMES["awq"]
    weights, x = random_rows(scheme.format, 16, 256), torch.randn(3, 256)
    fast = multiply(new_backend(exact=False), scheme, weights, x)
    assert_same_bits(fast, multiply(new_backend(), scheme, weights, x))


def test_fp8_activations_are_rounded_to_nearest_by_their_own_rows_scale():
    scheme, x = SCHEMES["w8a8 by row"], torch.randn(4, 64).to(BF16).float()
    x *= torch.tensor([1, 2.0**-40, 2.0**30, 0])[:, None]
    ones = torch.ones(64)
    identity = torch.eye(64).to(E4M3).view(torch.uint8)
    weights = QuantizedRows(codes=identity, scales=ones[:, None], row_scales=ones)
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    expected = (x * scales.reciprocal()).to(E4M3).float() * scales
    assert torch.equal(multiply(backend_for(scheme), scheme, weights, x), expected)


def test_a_long_fp8_sum_is_not_left_to_the_tensor_cores():
    """Positive terms make their truncations add up."""
    scheme = SCHEMES["w8a8 by row"]
    weights, x = random_rows(scheme.format, 8, 4096), lossless_inputs(2, 4096).abs()
    weights.codes.bitwise_and_(0x7F)
    got = multiply(backend_for(scheme), scheme, weights, x)
    assert_within(got, multiply(REFERENCE, scheme, weights, x), 5e-3)


@pytest.mark.parametrize(
    "weight_format", [WeightFormat(Encoding.E4M3, 48), INT8_BY_ROW], ids=["e4m3 by 48", "int8"]
)
def test_matrices_that_do_not_suit_fp8_tensor_cores_stay_weight_only(weight_format):
    scheme = Scheme(weight_format, fp8_activations=True)
    weights, x = random_rows(weight_format, 16, 96), torch.randn(3, 96)
    got = multiply(backend_for(scheme), scheme, weights, x)
    assert_same_bits(got, multiply(new_backend(90), scheme, weights, x))


@pytest.mark.parametrize(("architecture", "has_fp8"), [(80, False), (86, False), (89, True)])
def test_fp8_activations_have_their_own_fingerprint_where_a_card_has_them(architecture, has_fp8):
    plain = CudaBackend(HostDevice(architecture))
    asked = CudaBackend(HostDevice(architecture), fp8_activations=True)
    assert plain.name == f"cuda-sm{architecture}-32x256"
    assert (asked.name != plain.name) == has_fp8
    assert ("FP8" in asked.description) == has_fp8
    matrix = asked.new_matrix(16, 128, BF16, weight_format=WeightFormat(Encoding.E4M3))
    assert asked._workspace.packing_of(matrix).fp8_activations == has_fp8


def mix(backend, scheme, gate_up, down, x, router_logits):
    out = on(backend, x)
    inner = backend.zeros([2 * len(x), down[0].codes.shape[1]], backend.operand_dtype(scheme.dtype))
    routing = {"router_logits": on(backend, router_logits), "top_k": 2, "renormalize": True}
    is_gated = len(gate_up[0].codes) > inner.shape[1]
    first, second = filled(backend, scheme, gate_up, is_gated), filled(backend, scheme, down)
    norm = RmsNorm(torch.linspace(0.5, 1.5, x.shape[1]), 1e-5)
    halves = [
        ops.ExpertsGateUp(
            x=out, norm=norm, weight=first, squared_relu=not is_gated, out=inner, **routing
        ),
        ops.ExpertsDown(x=inner, weight=second, out=out, **routing),
    ]
    run(backend, halves, rows_batch(len(x)))
    return out.cpu() - x


@pytest.mark.parametrize(
    ("name", "gated"),
    [
        *product(
            ["gptq, reordered", "nvfp4", "int8 by row", "w8a8 by block", "w8a8 by 96"], [True]
        ),
        *product(["gptq, reordered", "w8a8 by block"], [False]),
    ],
)
def test_experts_match_the_reference_and_give_a_row_the_same_bits_alone(name, gated):
    scheme = SCHEMES[name]
    backend = backend_for(scheme)
    gate_up = [random_rows(scheme.format, 2 * 40 if gated else 40, 136) for _ in range(3)]
    down = [random_rows(scheme.format, 136, 40) for _ in range(3)]
    x, router_logits = torch.randn(NUM_ROWS, 136), torch.randn(NUM_ROWS, 3)
    got = mix(backend, scheme, gate_up, down, x, router_logits)
    expected = mix(REFERENCE, scheme, gate_up, down, x, router_logits)
    assert_within(got, expected, 2 * rounding_of(scheme))
    assert_same_bits(
        mix(backend, scheme, gate_up, down, x[17:18], router_logits[17:18]), got[17:18]
    )


@ada_and_hopper
@pytest.mark.parametrize("first_token", [None, 20])
def test_an_int8_embedding_gives_the_references_values(first_token, architecture):
    table, tokens = random_rows(INT8_BY_ROW, 150, 301), [0, 19, 20, 149]
    tokens += [169, 170, 400] if first_token else []

    def look_up(backend):
        out = on(backend, torch.full((len(tokens) + 1, 301), 7.0))
        matrix = filled(backend, Scheme(INT8_BY_ROW), [table])
        op = ops.Embedding(table=matrix, first_token=first_token, out=out)
        run(backend, [op], rows_batch(len(tokens))._replace(tokens=tokens))
        return out.cpu()

    assert_same_bits(look_up(new_backend(architecture)), look_up(REFERENCE))
