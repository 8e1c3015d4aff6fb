"""A worker refuses at start-up what cannot work together, and names both parts."""

import functools
import json
from unittest import mock

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.models.shard import WHOLE
from kvbaton.offload.settings import NO_TIERS, TierSettings
from kvbaton.worker.ranks import loading, rank
from tests.support.families.nemotron import NEMOTRON_H
from tests.support.tiny_model import CONFIG, load, save_model
from tests.support.variants import GEMMA3, MIXTRAL

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
BFLOAT16_ACTIVATIONS = {"activation_dtype": "bfloat16"}


def config_of(folder, family="llama", **settings):
    stored = CONFIG | {"model_type": family, "dtype": "bfloat16"} | settings
    (folder / "config.json").write_text(json.dumps(stored))
    return ModelConfig.read(Checkpoint(folder))


@pytest.mark.parametrize(
    ("model", "options", "worker", "message"),
    [
        (FP8, {"quantization": "int8"}, {}, "--quantization int8 .* quantised already"),
        ({}, {"quantization": "awq"}, {}, "--quantization awq .* not quantised"),
        ({}, {"dtype": "float32"}, {"gpu": True}, "a GPU .* --dtype"),
        ({}, {"kv_dtype": "float32"}, {"gpu": True}, "a GPU .* --kv-dtype"),
        ({}, {"activation_dtype": "float32"}, {"gpu": True}, "a GPU .* --activation-dtype"),
        ({}, BFLOAT16_ACTIVATIONS, {"widened": True}, "--activation-dtype .* --kernels reference"),
        (
            {},
            BFLOAT16_ACTIVATIONS | {"quantization": "int8"},
            {},
            "--activation-dtype .* --quantization int8",
        ),
        ({"dtype": "float16"}, BFLOAT16_ACTIVATIONS, {}, "--activation-dtype .* these are float16"),
        ({"dtype": "float16"}, {"activation_dtype": "float16"}, {}, "float16 needs a GPU"),
        ({}, {"max_model_len": 9000}, {}, "--max-model-len 9000 .* the model's 8192"),
        ({}, {}, {"ranks": 7}, "at most 6 ranks, not 7; lower --tensor-parallel-size"),
        (
            MIXTRAL,
            {"enable_expert_parallel": True},
            {"ranks": 5},
            "--enable-expert-parallel .* --tensor-parallel-size",
        ),
    ],
)
def test_options_that_cannot_work_with_a_model(model, options, worker, message, tmp_path):
    config = config_of(tmp_path, **model)
    with pytest.raises(SetupError, match=message):
        plan_memory(config, ModelOptions(**options), 1 << 40, **worker)


@pytest.mark.parametrize("model", [{}, GEMMA3, NEMOTRON_H], ids=["full", "window", "state"])
def test_the_smallest_pool_still_holds_a_sequence_with_every_kind_of_cache(model, tmp_path):
    plan = plan_memory(config_of(tmp_path, **model), ModelOptions(kv_cache_tokens=1), 1 << 40)
    assert plan.max_len >= 2


def test_a_tier_that_is_too_small_for_an_entry(tmp_path):
    model = load(save_model(tmp_path, **NEMOTRON_H))  # its state is larger than a block
    task = functools.partial(mock.Mock, shard=WHOLE, shares_host_with_previous_rank=False)
    on_disk = functools.partial(TierSettings, folder=str(tmp_path))
    for tiers, message in (
        (TierSettings(host_bytes=1000), "--kv-host-gib .* one block"),
        (TierSettings(host_bytes=10_000), "--kv-host-gib .* recurrent state"),
        (on_disk(disk_bytes=1000), "--kv-offload-gib .* one block"),
        (on_disk(disk_bytes=10_000), "--kv-offload-gib .* recurrent state"),
    ):
        with pytest.raises(SetupError, match=message):
            rank._start_tiers(task(tiers=tiers), model)
    assert rank._start_tiers(task(tiers=on_disk(disk_bytes=50_000, host_bytes=50_000)), model)


@pytest.mark.parametrize(("model", "is_warned"), [({}, True), (MIXTRAL, False)])
def test_expert_parallelism_on_a_dense_model_gets_a_warning(
    model, is_warned, tmp_path, monkeypatch, caplog
):
    config_of(tmp_path, **model)
    monkeypatch.setattr(loading, "load_model", mock.Mock())
    options = ModelOptions(device="cpu", enable_expert_parallel=True)
    task = mock.Mock(model=str(tmp_path), revision=None, options=options, tiers=NO_TIERS)
    task.configure_mock(shard=WHOLE, threads=1, core_board=None, local_world_size=1)
    task.configure_mock(memory_bytes=1 << 32, num_ranks_on_host=1)
    loading.load_for(task, None, print, print)
    assert ("--enable-expert-parallel has no effect" in caplog.text) == is_warned
