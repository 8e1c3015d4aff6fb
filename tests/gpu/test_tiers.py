"""KV from a GPU's pool into host memory and onto a disk, and back, while steps run."""

import pytest

from benchmarks.server import Server, wait_for
from tests.support.live import Growth, Stream, assert_clean, assert_same, request

pytestmark = pytest.mark.gpu

FLAGS = ("--device=auto", "--gpu-memory-utilization=0.5", "--mixed=1", "--kv-cache-tokens=8192")
PROMPT_TOKENS = 4000


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_comes_back_from_a_tier_beside_a_stream(shaped, tmp_path, tier):
    flag = "--kv-host-gib=8" if tier == "host" else f"--kv-offload-dir={tmp_path}"
    body, beside = request(PROMPT_TOKENS + 3, 8), request(5, 3000)
    with Server(shaped("Qwen3-0.6B"), *FLAGS, flag) as server:
        growth = Growth(server)
        cold = server.client.complete(body)
        token_bytes = server.total("kv_pool_bytes") / 8192
        wait_for(lambda: growth["kv_offload_saved_bytes"] == PROMPT_TOKENS * token_bytes)
        server.client.complete(request(8190, 1))  # it evicts the prompt
        alone = server.client.complete(beside | {"cache_salt": "other"})

        stream = Stream(server, beside).reach(5)
        warm = server.client.complete(body)
        assert_same(warm, cold)
        assert_same(stream.result(), alone)
        assert warm.usage["prompt_tokens_details"]["cached_tokens"] == PROMPT_TOKENS
        assert growth["prefix_fetched_tokens"] == PROMPT_TOKENS
        assert growth["kv_offload_errors"] == 0
        assert_clean(server)
