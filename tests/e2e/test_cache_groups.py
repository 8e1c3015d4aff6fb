"""Windows, a latent cache and recurrent state, through real workers of several ranks and NIXL."""

from kvbaton.protocol.record import BLOCK_TOKENS as B
from tests.support.families.nemotron import NEMOTRON_H
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.pods import Pods
from tests.support.tiny_model import save_model
from tests.support.variants import DEEPSEEK_V3, GEMMA3

VALUE_BYTES = 2


def test_windows_are_freed_and_a_handoff_and_a_drain_move_only_their_live_blocks(tmp_path):
    # One full layer and two with a window of 21 tokens, each in a group of its own.
    block_bytes = 2 * 2 * 24 * B * VALUE_BYTES
    body = request(30 * B + 5, 20 * B)
    small = ("--kv-cache-tokens=400", "--max-batch-tokens=40")  # half of the sequence's length
    with Pods(save_model(tmp_path, **GEMMA3)) as pods:
        prefill = pods.worker("prefill", *small, step_s=0)
        decode = pods.worker("decode", *small, "--decode-tp=2", step_s=0.2)
        plain = pods.worker("mixed", "--no-overlap", "--max-batch-tokens=1024", step_s=0)
        router = pods.router([plain])
        expected = router.client.complete(body | {"cache_salt": "other"})
        router.kill()

        plain.freeze()  # the router finds it only for the drain
        router = pods.router([prefill, decode], "--placement=split", more=[plain])
        growth = Growth(router)
        stream = Stream(router, body).reach(3)
        growth.assert_moved(1)
        assert growth["kv_transfer_bytes"] == (31 + 2 * 3) * block_bytes
        assert decode.metric("kv_blocks") == 3 * 400 / B

        (leaving,) = router.workers("decode")
        plain.thaw()
        router.wait_for_workers(3)
        router.admin.drain(leaving["id"])
        assert decode.exit_status(60) == 0
        assert_same(stream.result(), expected)
        assert plain.metric("kv_transfers_total") == 1
        assert plain.metric("recomputed_tokens_total") == 0
        assert 31 + 2 * 2 <= plain.metric("kv_transfer_bytes_total") / block_bytes <= 51 + 2 * 3

        again = router.client.complete(body)
        assert_same(again, expected)
        assert again.usage["prompt_tokens_details"]["cached_tokens"] == 30 * B
        assert_clean(router)


def test_a_latent_handoff_moves_only_latents_and_each_rank_reads_its_own_copy(tmp_path):
    latent_bytes = 2 * (DEEPSEEK_V3["kv_lora_rank"] + DEEPSEEK_V3["qk_rope_head_dim"]) * VALUE_BYTES
    body = request(10 * B, 20)
    with Pods(save_model(tmp_path, **DEEPSEEK_V3)) as pods:
        prefill, decode = (
            pods.worker(role, f"--{role}-tp=2", step_s=0) for role in ("prefill", "decode")
        )
        router = pods.router([prefill, decode], "--placement=split")
        growth = Growth(router)
        moved = router.client.complete(body)
        growth.assert_moved(1)
        assert growth["kv_transfer_bytes"] == 10 * B * latent_bytes
        assert growth["kv_read_bytes"] == 2 * 10 * B * latent_bytes

        prefill.kill()
        router.wait_for_workers(1)
        assert_same(moved, router.client.complete(body | {"cache_salt": "other"}))
        assert growth["kv_transfers"] == 1
        assert_clean(router)


def test_a_later_turn_of_4000_tokens_begins_from_a_checkpoint_of_the_state(tmp_path):
    first_turn = request(4000, 30)
    later_turn = request(4100, 30)
    later_turn["prompt"][:3996] = first_turn["prompt"][:3996]
    with Pods(save_model(tmp_path, **NEMOTRON_H)) as pods:
        prefill = pods.worker("prefill", step_s=0)
        decode = pods.worker("decode", "--decode-tp=3", step_s=0)
        router = pods.router([prefill, decode], "--placement=split")
        router.client.complete(first_turn)
        growth = Growth(router)
        warm = router.client.complete(later_turn)
        growth.assert_moved(1)
        assert warm.usage["prompt_tokens_details"]["cached_tokens"] == 3840
        assert growth["computed_tokens"] == 4100 - 3840 + 29

        decode.kill()
        router.wait_for_workers(1)
        assert_same(warm, router.client.complete(later_turn | {"cache_salt": "other"}))
        assert_clean(router)
