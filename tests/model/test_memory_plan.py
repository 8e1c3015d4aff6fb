"""The memory plan, for a model of Llama-3.2-3B's sizes."""

import json

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions

GIB = 1 << 30
CONTEXT = 131072
SETTINGS = {
    "model_type": "mistral",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": CONTEXT,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


@pytest.fixture
def plan(tmp_path):
    def plan(memory_gib, settings=None, options=None, **keywords):
        (tmp_path / "config.json").write_text(json.dumps(SETTINGS | (settings or {})))
        config = ModelConfig.read(Checkpoint(tmp_path))
        return plan_memory(config, ModelOptions(**options or {}), int(memory_gib * GIB), **keywords)

    return plan


def test_the_plan_counts_the_attention_scores_of_every_thread(plan):
    whole_context = {"kv_cache_tokens": CONTEXT}
    assert plan(21, options=whole_context, threads=2).max_len == CONTEXT
    # 96 threads x 48 queries x 131,072 keys x 4 bytes are 2.25 GiB.
    with pytest.raises(SetupError, match=r"not enough memory.*--threads"):
        plan(22.5, options=whole_context, threads=96)
    assert plan(23.5, options=whole_context, threads=96).max_len == CONTEXT


def test_scores_are_counted_only_for_keys_that_a_query_can_see(plan):
    assert plan(8, options={"kv_cache_tokens": 8192}, threads=96).max_len == 8192
    windowed = plan(21, {"sliding_window": 4096}, {"kv_cache_tokens": CONTEXT}, threads=96)
    assert windowed.max_len == CONTEXT


def test_the_default_pool_stays_within_a_pods_request(plan, caplog):
    assert plan(30).max_len == CONTEXT
    sizes = plan(30, requested_bytes=14 * GIB)
    assert 13 * GIB < sizes.weight_bytes + sizes.blocks * sizes.block_bytes < 13.6 * GIB
    assert plan(30, requested_bytes=25 * GIB).max_len == CONTEXT
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, 32768), ({"max_model_len": 65536}, 65536), ({"kv_cache_tokens": 100000}, 100000)],
)
def test_a_request_that_is_too_small_still_serves_and_is_named(plan, caplog, options, tokens):
    assert plan(30, options=options, requested_bytes=3 * GIB // 2).max_len == tokens
    assert "but the pod requests 1,536 MiB" in caplog.text
