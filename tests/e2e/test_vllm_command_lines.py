"""Command lines of vLLM's docs and recipes start, with only the command and the model changed."""

import shlex

import httpx
import pytest

from benchmarks.server import KVBATON, Front
from tests.support.forking import Forked
from tests.support.tiny_model import save_model

YARN = '{"factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1000000, "rope_type": "yarn"}'  # noqa: E501
# Each has the flags after the model, and what the server must then show.
LINES = {
    "quick start": ("--dtype auto --api-key token-abc123", {"needs_key": True}),
    "context extension": (
        f"""--hf-overrides '{{"rope_parameters": {YARN}}}' --max-model-len 131072""",
        {"max_model_len": 131072},
    ),
    "reasoning": (
        """--reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
        {},
    ),
    "fusions": (
        """-O2 --compilation-config '{"pass_config": {"fuse_allreduce_rms": false}}'""",
        {},
    ),
    "coding agents": (
        "--served-model-name my-model --enable-auto-tool-choice --tool-call-parser openai",
        {"name": "my-model"},
    ),
    "Phi-4": ("--host 0.0.0.0 --max-model-len 4000 --trust-remote-code", {"max_model_len": 4000}),
    "Qwen3-8B": ("--max-num-batched-tokens 16384 --gpu-memory-utilization 0.8", {}),
    "Ministral 3": (
        "--tokenizer_mode mistral --config_format mistral --load_format mistral "
        "--enable-auto-tool-choice --tool-call-parser mistral --reasoning-parser mistral",
        {},
    ),
    "gpt-oss-20b": (
        "--attention-backend ROCM_AITER_UNIFIED_ATTN -cc.pass_config.fuse_rope_kvcache=True "
        "-cc.use_inductor_graph_partition=True --gpu-memory-utilization 0.95 --block-size 64",
        {},
    ),
    "Qwen3-32B": (
        "--host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 2 --data-parallel-size 1 "
        "--max-model-len 9216 --max-num-batched-tokens 4096 --max-num-seqs 135 "
        "--gpu-memory-utilization 0.98 --block-size 256 --kv-cache-dtype fp8 "
        "--no-enable-prefix-caching --async-scheduling",
        {"ranks": 2, "max_running": 135, "kv_dtype": "fp8", "max_model_len": 9216},
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return save_model(folder, family="qwen3", max_position_embeddings=40960)


@pytest.mark.parametrize(("flags", "expected"), LINES.values(), ids=LINES)
def test_it_starts_and_answers_through_a_handoff(model, flags, expected):
    process = Forked(
        [*KVBATON, "serve", model, *shlex.split(flags)], {"KVBATON_CLUSTER_TOKEN": "t"}
    )
    try:
        process.expect(r" at http://[\d.]+:8000/v1")
        front = Front("127.0.0.1", 8000, 8001, "t")
        key = {"Authorization": "Bearer token-abc123"}
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "min_tokens": 4}
        reply = httpx.post(f"{front.url}/v1/chat/completions", json=body, headers=key, timeout=60)
        assert reply.json()["usage"]["completion_tokens"] == 4
        assert (front.total("kv_transfers_total"), front.total("recomputed_tokens_total")) == (1, 0)
        (listed,) = httpx.get(f"{front.url}/v1/models", headers=key).json()["data"]
        (worker,) = front.workers("decode")
        shown = worker | {
            "name": listed["id"],
            "max_model_len": listed["max_model_len"],
            "ranks": len(worker["rank_pids"]),
            "needs_key": httpx.get(f"{front.url}/v1/models").status_code == 401,
        }
        assert {name: shown[name] for name in expected} == expected
    finally:
        process.close()
