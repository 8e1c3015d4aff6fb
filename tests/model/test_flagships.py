"""The best-known model of each family at its real dimensions, with no weights."""

import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor.tensors import StoredTensors
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.models.shard import Shard
from kvbaton.models.weight_bytes import WeightBytes
from kvbaton.protocol.record import BLOCK_TOKENS
from tests.support.fixed_model import tensor_shapes
from tests.support.flagships import (
    FLAGSHIPS,
    flagship_config,
    save_empty_tensors,
    save_flagship_config,
)
from tests.support.tiny_model import auto_model, num_stored_values

GIB = 1 << 30
H100, H200 = 71 * GIB, 125 * GIB  # nine tenths of each card
FEW_LAYERS = 4  # which has every kind of layer that differs in its tensors


def read(folder, name, **changes):
    return ModelConfig.read(Checkpoint(save_flagship_config(folder, name, **changes)))


def in_transformers(name, **changes):
    """Returns the text model on the meta device."""
    config = flagship_config(name, **changes)
    settings = config.get("text_config", config)
    settings.pop("quantization_config", None)
    settings["model_type"] = settings["model_type"].replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        return auto_model().from_config(AutoConfig.for_model(**settings))


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_the_tensors_are_those_that_transformers_saves(name, tmp_path):
    model = in_transformers(name, num_hidden_layers=FEW_LAYERS)
    saved = revert_weight_conversion(model, model.state_dict())
    if model.config.tie_word_embeddings:
        del saved["lm_head.weight"]
    path = save_empty_tensors(tmp_path / "model.safetensors", saved)

    config = read(tmp_path, name, num_hidden_layers=FEW_LAYERS)
    tensors = StoredTensors([path], interleaves_experts=config.family.interleaves_experts)
    for tensor, shape in tensor_shapes(config.graph).items():
        assert tensors.open(tensor, list(shape), ["BF16"])
        assert tensors.find(tensor).shape == list(shape), tensor
    tensors.refuse_leftovers()
    assert config.graph.num_parameters == num_stored_values(model)


def fp8_blocks(num_outputs, num_inputs):
    """In memory, each row has its own copy of its blocks' float32 scales, and one scale more."""
    return num_outputs * (num_inputs + 4 * num_inputs // 128 + 4)


def deepseek_v3_rank_bytes():
    """Worked out by hand. Ranks share all matrices but the latents' and the routers'."""
    hidden, heads = 7168, 128
    common = fp8_blocks(1536 + 576, hidden) + 2 * (2 * hidden + 1536 + 512)
    attention = fp8_blocks(heads * 192, 1536) + fp8_blocks(hidden, heads * 128)
    attention += 2 * heads * 256 * 512  # kv_b_proj, which is kept in 16 bits

    def mlp(size):
        return fp8_blocks(2 * size, hidden) + fp8_blocks(hidden, size)

    shared_out = 61 * attention + 3 * mlp(18432) + 58 * 257 * mlp(2048) + 2 * 2 * 129280 * hidden
    return shared_out // 8 + 61 * common + 58 * 2 * 256 * (hidden + 1) + 2 * hidden


def gpt_oss_120b_rank_bytes():
    hidden = 2880
    attention = 2 * ((64 + 2 * 8) * 64 * (hidden + 1) + hidden * (64 * 64 + 1) + 64)
    experts = 128 * 3 * hidden * (hidden // 2 + hidden // 32 + 4 + 2)  # codes, scales and a bias
    shared_out = 36 * (attention + experts) + 2 * 2 * 201088 * hidden
    return shared_out // 8 + 36 * 2 * (2 * hidden + 128 * (hidden + 1)) + 2 * hidden


def qwen3_5_397b_rank_bytes():
    """Of two KV heads, each rank has one whole. The small projections stay in 16 bits."""
    hidden, keys, values = 4096, 16 * 128, 64 * 128
    delta_net = fp8_blocks(2 * keys + 2 * values, hidden) + fp8_blocks(hidden, values)
    delta_net += 2 * (2 * 64 * (hidden + 1) + 4 * (2 * keys + values))
    attention = fp8_blocks(2 * 32 * 256, hidden) + fp8_blocks(hidden, 32 * 256)
    experts = 513 * (fp8_blocks(2 * 1024, hidden) + fp8_blocks(hidden, 1024))
    shared_out = 45 * delta_net + 15 * attention + 60 * experts + 2 * 2 * 248320 * hidden
    common = 15 * (fp8_blocks(2 * 256, hidden) + 2 * 2 * 256) + 45 * 2 * 128
    return shared_out // 8 + common + 60 * 2 * (513 + 2) * hidden + 2 * hidden


def glm_5_2_rank_bytes():
    """Every rank has the 21 indexers whole, with their heads' weights in 16 bits."""
    hidden, heads = 6144, 64
    indexer = fp8_blocks(32 * 128, 2048) + fp8_blocks(128, hidden) + 2 * (32 * hidden + 2 * 128)
    latents = fp8_blocks(2048 + 576, hidden) + 2 * (2 * hidden + 2048 + 512)
    attention = fp8_blocks(heads * 256, 2048) + fp8_blocks(hidden, heads * 256)
    attention += 2 * heads * (192 + 256) * 512

    def mlp(size):
        return fp8_blocks(2 * size, hidden) + fp8_blocks(hidden, size)

    shared_out = 78 * attention + 3 * mlp(12288) + 75 * 257 * mlp(2048) + 2 * 2 * 154880 * hidden
    return shared_out // 8 + 21 * indexer + 78 * latents + 75 * 2 * 256 * (hidden + 1) + 2 * hidden


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["slices", "whole experts"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("DeepSeek-V3", deepseek_v3_rank_bytes()), ("gpt-oss-120b", gpt_oss_120b_rank_bytes())],
    ids=["DeepSeek-V3", "gpt-oss-120b"],
)
def test_eight_ranks_hold_the_bytes_that_were_worked_out(name, expected, expert_parallel, tmp_path):
    config = read(tmp_path, name)
    config = config.with_expert_parallel() if expert_parallel else config
    weights = WeightBytes(config, "bfloat16", is_packed=True, to_int8=False)
    shares = [weights.of(each) for each in Shard(0, 8).everyone()]
    assert sum(shares) / 8 == pytest.approx(expected, rel=1e-4)


def test_a_hybrids_plan_has_the_bytes_of_weights_kv_and_states_that_were_worked_out(tmp_path):
    config = read(tmp_path, "Qwen3.5-397B-A17B-FP8")
    plan = plan_memory(config, ModelOptions(kv_cache_tokens=1 << 16), H100, gpu=True, ranks=8)
    assert plan.largest_rank.weights == qwen3_5_397b_rank_bytes()
    # In float32: a matrix for each value head, and three tokens' inputs to the convolution.
    state_bytes = 45 * 4 * (64 * 128 * 128 + 3 * (2 * 16 + 64) * 128)
    assert plan.state_bytes == state_bytes
    block_bytes = 16 * 15 * 2 * 256 * 2  # of a rank, which has one KV head
    assert plan.state_blocks == math.ceil(state_bytes / 8 / block_bytes)
    assert plan.largest_rank.kv_pool == ((1 << 16) // 16 + 2 * plan.state_blocks) * block_bytes


def test_a_sparse_models_plan_has_index_keys_only_for_the_layers_with_indexers(tmp_path):
    config = read(tmp_path, "GLM-5.2-FP8")
    plan = plan_memory(config, ModelOptions(kv_cache_tokens=1 << 16), H200, gpu=True, ranks=8)
    assert plan.largest_rank.weights == glm_5_2_rank_bytes()
    assert plan.largest_rank.kv_pool == (1 << 16) * (78 * 576 + 21 * 128) * 2


# For each: billions of parameters, without MTP layers and vision towers; a weight's bytes, with its
# scales; a rank's bytes of KV for a token; and a card that suffices.
PLANS = {
    "DeepSeek-V3": (671, 1.03, 61 * 576 * 2, H200),
    "Kimi-K2": (1026, 1.03, 61 * 576 * 2, 160 * GIB),
    "Kimi-K2.5": (1026, 0.58, 61 * 576 * 2, H200),
    "Mistral-Small-4": (119, 1.01, 36 * 320 * 2, H100),
    "GLM-4.5": (353, 2, 92 * 2 * 128 * 2, H200),
    "GLM-4.5-FP8": (353, 1.01, 92 * 2 * 128 * 2, H100),
    "MiniMax-M2": (229, 1.04, 62 * 2 * 128 * 2, H100),
    "gpt-oss-120b": (117, 0.56, 36 * 2 * 64 * 2, H100),
    "gemma-3-27b": (27, 2, 70 * 2 * 2 * 128 * 2, H100),  # the last window group has 8 unused layers
    "Qwen3.6-27B-NVFP4": (27, 0.75, 16 * 2 * 256 * 2, H100),
    "Qwen3-Next-80B-A3B-FP8": (80, 1.04, 12 * 2 * 256 * 2, H100),
    "Nemotron-3-Nano-NVFP4": (32, 0.62, 6 * 2 * 128 * 2, H100),
    "Nemotron-3-Super-NVFP4": (121, 0.61, 8 * 2 * 128 * 2, H100),
    "DeepSeek-V3.2": (672, 1.03, 61 * (576 + 128) * 2, H200),
}


@pytest.mark.parametrize("name", PLANS)
def test_the_plan_for_eight_ranks_fills_a_card(name, tmp_path):
    billions, bytes_per_weight, kv_bytes_per_token, card = PLANS[name]
    config = read(tmp_path, name)
    assert config.graph.num_parameters / 1e9 == pytest.approx(billions, abs=0.6)
    plan = plan_memory(config, ModelOptions(), card, gpu=True, ranks=8)
    assert plan.weight_bytes / config.graph.num_parameters == pytest.approx(
        bytes_per_weight, abs=0.01
    )
    assert plan.max_len == plan.context

    # What is left of the card is for activations, and for the weights that every rank holds.
    pool_bytes = plan.pool_tokens * kv_bytes_per_token
    left = card - plan.weight_bytes / 8 - pool_bytes
    room_for_states = 2 * plan.max_running * plan.state_blocks
    has_most_blocks = (plan.blocks - room_for_states) * BLOCK_TOKENS == 1 << 22
    assert left > 2 * GIB
    assert left < 9 * GIB or has_most_blocks


def test_deepseek_v3_is_too_large_for_eight_cards_of_80_gb(tmp_path):
    with pytest.raises(SetupError, match=f"{deepseek_v3_rank_bytes() >> 20:,} MiB of weights"):
        plan_memory(read(tmp_path, "DeepSeek-V3"), ModelOptions(), H100, gpu=True, ranks=8)


@pytest.mark.parametrize(
    ("example", "name"), [("deepseek-v3-fp8", "DeepSeek-V3"), ("gpt-oss-120b", "gpt-oss-120b")]
)
def test_the_charts_examples_state_the_plans_figures(example, name, tmp_path):
    text = (Path(__file__).parents[2] / f"charts/kvbaton/examples/{example}.yaml").read_text()
    values, config = yaml.safe_load(text), read(tmp_path, name)
    ranks = values["decode"]["ranks"]
    card = int(0.9 * int(re.search(r"([\d,]+) MiB", text)[1].replace(",", ""))) << 20
    options = ModelOptions(enable_expert_parallel=values["workers"]["expertParallel"])
    plan = plan_memory(config, options, card, gpu=True, ranks=ranks)

    weights = WeightBytes(config.with_expert_parallel(), "bfloat16", is_packed=True, to_int8=False)
    weight_bytes = weights.of(Shard(0, ranks))
    kv_bytes = plan.blocks * plan.block_bytes / (1 if config.architecture.latent else ranks)
    expected = [weight_bytes, card - weight_bytes - kv_bytes, kv_bytes]
    assert re.findall(r"  ([\d.]+) GiB", text) == [f"{each / GIB:.1f}" for each in expected]
    assert f" {plan.pool_tokens:,} tokens" in text
