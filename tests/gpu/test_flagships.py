"""A few real-sized layers of DeepSeek V3 and of gpt-oss, in 16 bits and as they are published."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.random_models import GPU_FLAGSHIPS, published_checkpoint
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from tests.gpu import test_shapes
from tests.gpu.test_shapes import POOL_BLOCKS, PROMPT, logits_of, median_error
from tests.support.tiny_model import load

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", GPU_FLAGSHIPS)]

POOL = {"kv_cache_tokens": 16 * POOL_BLOCKS}
TOKENS, LOGITS_INDICES = PROMPT[:300], list(range(0, 300, 7))  # past gpt-oss's window


def test_16_bit_logits_are_nearer_to_float32_than_those_of_transformers(name, shaped):
    folder = shaped(name)
    got = logits_of(load(folder, CudaBackend(Device(0)), **POOL), TOKENS, LOGITS_INDICES)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    with torch.inference_mode():
        theirs = peer(torch.tensor([TOKENS]).cuda()).logits[0, LOGITS_INDICES]
        truth = peer.float()(torch.tensor([TOKENS]).cuda()).logits[0, LOGITS_INDICES]
    error, their_error = median_error(got, truth), median_error(theirs, truth)
    print(f"{name}: {error=:.4f} {their_error=:.4f}")
    assert error < min(their_error, 0.05)


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_the_published_format_is_accurate_and_no_scheduling_changes_a_bit(
    name, kv_dtype, shaped, monkeypatch
):
    folder, options = published_checkpoint(name, shaped(name).parent), POOL | {"kv_dtype": kv_dtype}
    model = load(folder, CudaBackend(Device(0), fp8_activations=True), **options)
    expected = logits_of(load(folder, kernels="reference", **options), TOKENS, LOGITS_INDICES)
    error = median_error(logits_of(model, TOKENS, LOGITS_INDICES).cpu(), expected)
    print(f"{name} as {model.memory_plan.weights}, {model.memory_plan.kv_dtype} KV: {error=:.4f}")
    has_fp8 = kv_dtype == "fp8" or model.memory_plan.weights.startswith("fp8")
    assert error < (0.2 if has_fp8 else 0.05)

    test_shapes.test_a_graph_gives_the_bits_of_plain_launches(model)
    for budget, blocks in test_shapes.SCHEDULES:
        test_shapes.test_no_way_of_scheduling_changes_a_bit_or_compiles(
            model, budget, blocks, monkeypatch
        )
