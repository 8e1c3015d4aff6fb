"""Two layers of real shapes, in each kind of format, against the reference back end on the CPU."""

import shutil

import pytest

from benchmarks.quantizers import FP8_LAYOUTS
from benchmarks.random_models import checkpoint, fp8_checkpoint
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from tests.gpu import test_shapes
from tests.gpu.test_shapes import POOL_BLOCKS, PROMPT, logits_of, median_error
from tests.support.quantizing import quantize
from tests.support.tiny_model import load

pytestmark = pytest.mark.gpu

LLAMA, QWEN, MOE = "Llama-3.1-8B", "Qwen3-0.6B", "Qwen3-30B-A3B-8-layers"
FP8_KV = {"kv_dtype": "fp8"}
CASES = [
    (LLAMA, "fp8-block", FP8_KV),
    (LLAMA, "fp8-channel", {}),
    (LLAMA, "awq", FP8_KV),
    (LLAMA, "modelopt-nvfp4", {}),
    (QWEN, "gptq-desc-act", {}),
    (QWEN, None, {"quantization": "int8"}),
    (MOE, "fp8-block", FP8_KV),
    (MOE, "mxfp4", {}),
]


@pytest.fixture
def folder(shape, layout, tmp_path):
    source = checkpoint(shape, tmp_path, num_hidden_layers=2, vocab_size=32000)
    if layout is None:
        yield source
    elif layout in FP8_LAYOUTS:
        yield fp8_checkpoint(source, layout)
    else:
        quantize(source, tmp_path / layout, layout, group_size=128)
        yield tmp_path / layout
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(("shape", "layout", "options"), CASES, ids=str)
def test_a_format_is_accurate_and_no_scheduling_changes_a_bit(
    shape, layout, options, folder, monkeypatch
):
    """It is one test, so that each process that runs some of the cases loads only those."""
    options = options | {"kv_cache_tokens": 16 * POOL_BLOCKS}
    model = load(folder, CudaBackend(Device(0), fp8_activations=True), **options)
    reference = load(folder, kernels="reference", **options)
    tokens, logits_indices = PROMPT[:300], list(range(0, 300, 7))
    got = logits_of(model, tokens, logits_indices).cpu()
    expected = logits_of(reference, tokens, logits_indices)
    error = median_error(got, expected)
    print(f"{shape} as {model.memory_plan.weights}, {model.memory_plan.kv_dtype} KV: {error=:.4f}")
    assert error < (0.2 if layout in FP8_LAYOUTS else 0.05)

    test_shapes.test_a_graph_gives_the_bits_of_plain_launches(model)
    test_shapes.test_no_way_of_scheduling_changes_a_bit_or_compiles(
        model, 200, POOL_BLOCKS, monkeypatch
    )
