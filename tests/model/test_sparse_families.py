"""What only the families with an indexer have: their settings, their cache and their costs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor.kv_scales import load_kv_scales
from kvbaton.executor.tensors import StoredTensors
from kvbaton.kernels.sparse_ops import Indexer
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import num_keys_seen
from kvbaton.models.layers import sparse_attention
from kvbaton.protocol.record import BLOCK_TOKENS
from tests.core.test_exactness import check_against_a_plain_run
from tests.support.families.sparse import GLM_MOE_DSA
from tests.support.tiny_model import edit_json, load, save_model

DEEPSEEK, GLM = "deepseek_v32", "glm_moe_dsa"
GLM_5_2 = {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None}


@pytest.fixture
def read(tmp_path):
    def read(family, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | settings))
        return ModelConfig.read(Checkpoint(tmp_path))

    return read


@pytest.mark.parametrize(
    "settings",
    [
        {},
        GLM_5_2,
        {"index_topk_freq": 3, "num_experts": 16},
        {"index_topk_freq": 0},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSFFSFS"},
        {"index_topk_pattern": ["full", "shared"] * 4},
        {"index_topk_pattern": "FSSFFSFS", "indexer_types": ["full"] * 7 + ["shared"]},
    ],
)
def test_a_layer_attends_to_the_choice_of_the_indexer_that_transformers_gives_it(read, settings):
    config = read(GLM, num_hidden_layers=8, **settings)
    theirs = AutoConfig.for_model(GLM, num_hidden_layers=8, **settings)
    ops = iter(config.graph.cache_ops)
    for kind in theirs.indexer_types:
        if kind == "full":
            indexer = next(ops)
        assert next(ops).chosen is indexer.out
    assert not list(ops)
    assert config.architecture.experts.num_experts == theirs.n_routed_experts


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        (DEEPSEEK, "indexer_rope_interleave", True),
        (DEEPSEEK, "rope_interleave", False),
        (DEEPSEEK, "index_topk_freq", 4),
        (DEEPSEEK, "index_topk_pattern", "FS"),
        (DEEPSEEK, "indexer_types", ["full", "shared"]),
        (DEEPSEEK, "q_lora_rank", None),
        (DEEPSEEK, "index_head_dim", 32),
        (DEEPSEEK, "index_topk", 0),
        (DEEPSEEK, "layer_types", ["indexed_attention", "linear_attention"]),
        (GLM, "indexer_rope_interleave", False),
        (GLM, "rope_interleave", False),
        (GLM, "indexer_types", ["shared", "full"]),
        (GLM, "indexer_types", ["full"]),
        (GLM, "index_topk_pattern", "FX"),
        (GLM, "index_skip_topk_offset", 0),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(read, family, name, value):
    period = {"index_topk_freq": 2} if family == GLM else {}
    with pytest.raises(SetupError, match=name):
        read(family, num_hidden_layers=2, **period | {name: value})


def test_a_layer_that_shares_a_choice_may_still_store_an_indexer(tmp_path, caplog):
    """GLM-5.1 stores one in each layer, and --hf-overrides can make some of those layers share."""
    save_model(tmp_path, **GLM_MOE_DSA | {"indexer_types": ["full"] * 3})
    edit_json(tmp_path / "config.json", indexer_types=["full", "shared", "full"])
    with_spare_indexer = load(tmp_path).fingerprint
    assert "ignoring the tensor model.layers.1.self_attn.indexer." in caplog.text

    weights = tmp_path / "model.safetensors"
    stored = load_file(weights)
    save_file({name: stored[name] for name in stored if "1.self_attn.indexer" not in name}, weights)
    assert load(tmp_path).fingerprint == with_spare_indexer


def test_a_checkpoint_with_indexers_is_not_served_with_dense_attention(tmp_path):
    save_model(tmp_path, **GLM_MOE_DSA)
    dense = {"model_type": "glm4_moe_lite", "architectures": None, "layer_types": None}
    edit_json(tmp_path / "config.json", **dense)
    with pytest.raises(SetupError, match=r"has the tensor .*indexer"):
        load(tmp_path)


def test_the_probe_covers_the_indexer_at_a_real_top_k(tmp_path, monkeypatch):
    def rotating_other_pairs(**fields):
        return Indexer(**fields | {"interleaved": not fields["interleaved"]})

    save_model(tmp_path, **GLM_MOE_DSA | {"index_topk": 2048})
    usual = load(tmp_path).fingerprint
    monkeypatch.setattr(sparse_attention, "Indexer", rotating_other_pairs)
    assert load(tmp_path).fingerprint.probe != usual.probe


def test_a_block_has_each_latent_and_the_keys_of_each_indexer_exactly_once(read):
    layout = read(GLM, n_routed_experts=8, **GLM_5_2).graph.kv_layout
    assert layout.values_per_token == 78 * 576 + 21 * 128
    assert layout.values_per_block == BLOCK_TOKENS * layout.values_per_token
    assert layout.group_windows == (None,)
    pool = torch.zeros(2, *layout.block_shape(1), dtype=torch.uint8)
    for layer in range(78 + 21):
        layout.layer_of(pool, layer).add_(1)
    assert (pool == 1).all()


def test_past_top_k_only_the_indexers_work_grows_with_the_context(read):
    graph = read(DEEPSEEK, num_hidden_layers=1).graph

    def work(length):
        ops = graph.cache_ops
        return sum(graph.multiplications_per_key(op) * num_keys_seen(op, length) for op in ops)

    assert work(2048) == 2048 * 128 * (576 + 512)
    assert work(100_000) == work(2048) + 100_000 * 64 * (128 + 1)


def test_an_fp8_cache_takes_stored_scales_for_latents_only_and_moves_exactly(tmp_path):
    weights = save_model(tmp_path, **GLM_MOE_DSA) / "model.safetensors"
    stored = [0.5, 0.25, 0.125]
    scales = {f"model.layers.{i}.self_attn.k_scale": torch.tensor(s) for i, s in enumerate(stored)}
    save_file(load_file(weights) | scales, weights)
    config = ModelConfig.read(Checkpoint(tmp_path))
    loaded = load_kv_scales(StoredTensors([weights]), config, range(1)).own
    for op in config.graph.cache_ops:
        assert loaded[op.kv_scales][0, 0] == (1 if isinstance(op, Indexer) else stored.pop(0))

    few_tokens = {"logit_bias": ((7, 30.0), (8, 30.0), (9, 30.0))}
    roles = ("prefill", "decode")
    world = check_against_a_plain_run(
        tmp_path, roles, True, 9, 33, 2, drafts=6, sampling=few_tokens, kv_dtype="fp8"
    )
    assert 0 < world.total("accepted_draft_tokens") < world.total("drafted_tokens")
