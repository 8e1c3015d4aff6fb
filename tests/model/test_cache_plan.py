"""The memory plan and the costs of steps, for real models with windows or with latents."""

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.core.step_time import StepTimeModel
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.protocol.record import BLOCK_TOKENS as B
from tests.support.flagships import save_flagship_config

GIB = 1 << 30


@pytest.fixture
def plan(tmp_path):
    def plan(name, memory_gib=4096, *, gpu=False, ranks=1, threads=1, **options):
        config = ModelConfig.read(Checkpoint(save_flagship_config(tmp_path, name)))
        machine = {"gpu": gpu, "ranks": ranks, "threads": threads}
        return plan_memory(config, ModelOptions(**options), memory_gib * GIB, **machine)

    return plan


@pytest.mark.parametrize(
    ("name", "windows", "values_per_token"),
    [
        ("gemma-3-27b", [None, *[1024] * 6], 10 * 16 * 2 * 128),
        ("gpt-oss-120b", [None, 128], 18 * 8 * 2 * 64),
        ("DeepSeek-V3", [None], 61 * (512 + 64)),
    ],
)
def test_a_block_has_the_layers_of_one_group(plan, name, windows, values_per_token):
    sizes = plan(name, kv_cache_tokens=8192)
    assert [group.window for group in sizes.cache_groups] == windows
    assert sizes.block_bytes == B * values_per_token * 2
    assert (sizes.blocks, sizes.pool_tokens) == (512 * len(windows), 8192)


def test_what_windows_save_lets_a_sequence_outgrow_kv_cache_tokens(plan):
    # Each of the six windows may hold 64 blocks behind, the one being filled, and 64 ahead.
    assert plan("gemma-3-27b", kv_cache_tokens=8192).max_len == (7 * 512 - 6 * 129) * B
    assert plan("gemma-3-27b", kv_cache_tokens=1024).max_len == 1024
    assert plan("gemma-3-27b", kv_cache_tokens=8192, max_model_len=9000).max_len == 9000


def test_gemma_3_27b_has_its_whole_context_on_one_80_gb_gpu(plan):
    sizes = plan("gemma-3-27b", 71, gpu=True)
    assert sizes.max_len == sizes.context == 131072
    assert sizes.pool_tokens < 131072 / 3


def test_every_rank_holds_the_whole_latent_cache(plan):
    def blocks(memory_gib):
        return plan("DeepSeek-V3", memory_gib, gpu=True, ranks=8).blocks

    block_bytes = 61 * 576 * 2 * B
    assert blocks(126) - blocks(116) == pytest.approx(10 * GIB / block_bytes, abs=1)


def test_latent_attention_needs_no_scratch_space_for_each_key(plan):
    def blocks(name, memory_gib, threads):
        return plan(name, memory_gib, threads=threads).blocks

    assert blocks("GLM-4.7-Flash", 64, 96) == blocks("GLM-4.7-Flash", 64, 1) < 202752 / B
    assert blocks("gemma-3-27b", 64, 96) < blocks("gemma-3-27b", 64, 1)


def test_a_pool_that_does_not_fit_is_named_in_tokens_of_all_layers(plan):
    with pytest.raises(SetupError, match="17,920 MiB for 32,768 tokens of KV"):
        plan("gemma-3-27b", 60, kv_cache_tokens=32768)


@pytest.mark.parametrize("position", [100, 1024, 8000, 32_000, 131_000])
def test_a_prompt_tokens_work_counts_only_the_keys_in_each_window(plan, position):
    per_token = 62 * 5376 * ((32 + 16 + 16 + 32) * 128 + 3 * 21504)
    num_keys = 10 * position + 52 * min(position, 1024)
    work = StepTimeModel(plan("gemma-3-27b").costs).chunk_work(position, B) / B
    assert work == pytest.approx(1 + num_keys * 2 * 32 * 128 / per_token, rel=0.02)


def test_a_latent_costs_every_head_a_score_and_a_sum(plan):
    attention = 7168 * (1536 + 576) + 128 * (192 * 1536 + 256 * 512 + 128 * 7168)
    per_token = 61 * attention + 3 * 7168 * (3 * 18432 + 58 * 9 * 2048)
    on_cpu, on_gpu = (plan("DeepSeek-V3", gpu=gpu).costs for gpu in (False, True))
    assert on_cpu.key == on_gpu.key == pytest.approx(61 * 128 * (576 + 512) / per_token)

    def decode_work_per_key(costs):
        step_time = StepTimeModel(costs)
        return step_time.chunk_work(1, 1) - step_time.chunk_work(0, 1)

    assert decode_work_per_key(on_cpu) == pytest.approx(on_cpu.key)
    assert decode_work_per_key(on_gpu) == pytest.approx(4 * on_gpu.key)


@pytest.mark.parametrize(
    ("name", "num_tokens"), [("gemma-3-27b", 64), ("gpt-oss-20b", 105), ("Moonlight-16B-A3B", 350)]
)
def test_a_slow_worker_takes_enough_prompt_tokens_to_pay_for_reading_all_experts(
    plan, name, num_tokens
):
    step_time = StepTimeModel(plan(name).costs)
    step_time.work_unit_s = 1.0
    assert step_time.prefill_only_work_budget(0.25) == pytest.approx(num_tokens, rel=0.05)
