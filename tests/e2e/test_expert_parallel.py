"""Published formats through real workers, whose ranks have whole experts or slices of them."""

import pytest

from benchmarks.server import wait_for
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.pods import Pods
from tests.support.published import save_published

WHOLE_EXPERTS = "--enable-expert-parallel"


@pytest.mark.parametrize("name", ["DeepSeek-V3", "gpt-oss", "Qwen3.5-MoE-FP8", "GLM-5.2-FP8"])
def test_a_handoff_a_drain_and_a_kill_change_no_stream(name, tmp_path):
    folder, _ = save_published(tmp_path, name)
    body = request(70, 200)
    with Pods(folder) as pods:
        # These two exchange results through gloo, and the next three through shared memory.
        prefill = pods.worker("prefill", "--prefill-tp=2", WHOLE_EXPERTS, RANKS_APART="1")
        first = pods.worker("decode", "--decode-tp=3", WHOLE_EXPERTS, step_s=0.1)
        second = pods.worker("decode", "--decode-tp=2", step_s=0.1)
        plain = pods.worker("mixed", "--no-overlap", step_s=0)
        router = pods.router([prefill, first, second, plain])
        assert len({worker["fingerprint"] for worker in router.workers()}) == 1
        router.kill()
        router = pods.router([plain])
        expected = router.client.complete(body | {"cache_salt": "other"})
        router.kill()

        second.freeze()  # the router finds each only when it is needed
        plain.freeze()
        router = pods.router([prefill, first], "--placement=split", more=[second, plain])
        growth = Growth(router)
        stream = Stream(router, body).reach(5)
        growth.assert_moved(1)

        second.thaw()
        router.wait_for_workers(3)
        prefill.stop()
        assert prefill.exit_status() == 0
        first.stop()
        assert first.exit_status(60) == 0
        wait_for(lambda: second.metric("kv_transfers_total") == 1)
        stream.reach(stream.tokens + 5)
        assert second.metric("recomputed_tokens_total") == 0

        plain.thaw()
        router.wait_for_workers(2)
        second.kill()
        assert_same(stream.result(), expected)
        assert plain.metric("recomputed_tokens_total") > 0
        assert_clean(router)
