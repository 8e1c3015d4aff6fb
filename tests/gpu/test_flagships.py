"""A few real-sized layers of large models, in 16 bits and as they are published."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.random_models import published_checkpoint
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from tests.gpu import test_shapes
from tests.gpu.items import FLAGSHIPS
from tests.gpu.test_shapes import POOL_BLOCKS, POOL_STATES, PROMPT, logits_of, median_error
from tests.support.tiny_model import load

pytestmark = pytest.mark.gpu

TOKENS, LOGITS_INDICES = PROMPT[:300], list(range(0, 300, 7))  # past gpt-oss's window


def load_with_pool(folder, backend=None, **options):
    config = ModelConfig.read(Checkpoint(folder))
    state_blocks = plan_memory(config, ModelOptions(**options), 1 << 40, gpu=True).state_blocks
    num_blocks = POOL_BLOCKS + POOL_STATES * state_blocks
    return load(folder, backend, kv_cache_tokens=16 * num_blocks, **options)


def errors_beside_transformers(folder, tokens, logits_indices):
    """Returns how far our logits are from float32's, and how far theirs are in bfloat16."""
    got = logits_of(load_with_pool(folder, CudaBackend(Device(0))), tokens, logits_indices)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    with torch.inference_mode():
        theirs = peer(torch.tensor([tokens]).cuda()).logits[0, logits_indices]
        truth = peer.float()(torch.tensor([tokens]).cuda()).logits[0, logits_indices]
    error, their_error = median_error(got, truth), median_error(theirs, truth)
    print(f"{folder.name}, {len(tokens)} tokens: {error=:.4f} {their_error=:.4f}")
    return error, their_error


@pytest.mark.parametrize("name", FLAGSHIPS.values())
def test_16_bit_logits_are_nearer_to_float32_than_those_of_transformers(name, shaped):
    error, their_error = errors_beside_transformers(shaped(name), TOKENS, LOGITS_INDICES)
    assert error < min(their_error, 0.05)


@pytest.mark.parametrize(
    ("name", "max_error"), [("Qwen3.5-35B-A3B-4-layers", 0.05), ("GLM-5-3-layers", 0.25)]
)
def test_so_they_are_after_a_long_recurrence_and_past_the_indexers_top_k(name, max_error, shaped):
    """Rounding swaps a few keys at the edge of an indexer's choice.

    With random weights, those count as much as any other key.
    """
    logits_indices = list(range(2700, len(PROMPT), 7))
    error, their_error = errors_beside_transformers(shaped(name), PROMPT, logits_indices)
    assert error < min(their_error, max_error)


@pytest.mark.parametrize("name", FLAGSHIPS.values())
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_the_published_format_is_accurate_and_no_scheduling_changes_a_bit(
    name, kv_dtype, shaped, monkeypatch
):
    folder = published_checkpoint(name, shaped(name).parent)
    model = load_with_pool(folder, CudaBackend(Device(0), fp8_activations=True), kv_dtype=kv_dtype)
    reference = load_with_pool(folder, kernels="reference", kv_dtype=kv_dtype)
    expected = logits_of(reference, TOKENS, LOGITS_INDICES)
    error = median_error(logits_of(model, TOKENS, LOGITS_INDICES).cpu(), expected)
    print(f"{name} as {model.memory_plan.weights}, {model.memory_plan.kv_dtype} KV: {error=:.4f}")
    has_fp8 = kv_dtype == "fp8" or model.memory_plan.weights.startswith("fp8")
    assert error < (0.2 if has_fp8 else 0.05)

    test_shapes.test_a_graph_gives_the_bits_of_plain_launches(model)
    for budget, blocks in test_shapes.SCHEDULES:
        test_shapes.test_no_way_of_scheduling_changes_a_bit_or_compiles(
            model, budget, blocks, monkeypatch
        )
