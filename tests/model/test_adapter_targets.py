"""In recurrent layers and indexers, an adapter does what it does in peft, or is refused by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.interface import NO_ADAPTER
from kvbaton.models.config import ModelConfig
from tests.model.test_adapters import EXACT, assert_agrees, logits_of
from tests.support.adapters import content_of, install, save_adapter
from tests.support.families.nemotron import LATENT_EXPERTS
from tests.support.families.qwen_hybrids import QWEN3_5, QWEN3_NEXT
from tests.support.families.sparse import GLM_MOE_DSA
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import load, save_model


@pytest.mark.parametrize(
    ("settings", "modules"),
    [
        (GLM_MOE_DSA, ["wq_b", "wk", "weights_proj"]),
        (QWEN3_5, ["in_proj_a", "in_proj_b"]),
    ],
    ids=["indexer", "delta net"],
)
def test_each_projection_that_only_steers_a_layer_is_updated(settings, modules, tmp_path):
    """Among the updates of all other modules, the lack of one of these might not show."""
    model = load(save_model(tmp_path / "base", **settings), CpuBackend(1), **EXACT)
    for module in modules:
        oracle = save_adapter(
            tmp_path / "base", tmp_path / module, target_modules=[module], spread=0.5
        )
        assert_agrees(install(model, tmp_path / module), oracle)


@pytest.mark.parametrize("settings", [LATENT_EXPERTS, QWEN3_NEXT], ids=["mamba", "delta net"])
def test_ranks_that_share_a_recurrent_layer_change_no_bit(settings, tmp_path):
    base, adapter = save_model(tmp_path / "base", **settings), tmp_path / "adapter"
    save_adapter(base, adapter)

    def work(collectives):
        model = load(base, None, collectives, enable_expert_parallel=True, lora_cache_mib=8)
        return logits_of(install(model, adapter), [0, NO_ADAPTER])

    (expected,) = Ranks(1).run(work)
    assert all(torch.equal(each, expected) for each in Ranks(2).run(work))


def test_a_convolution_is_refused(tmp_path):
    base = save_model(tmp_path / "base", **QWEN3_5)
    config = ModelConfig.read(Checkpoint(base))
    save_adapter(base, tmp_path, target_modules=["in_proj_z"])
    path = tmp_path / "adapter_model.safetensors"
    tensors = {name.replace("in_proj_z", "conv1d"): each for name, each in load_file(path).items()}
    for dimensions in ((), (1,)):
        shaped = {
            name: each.view(*each.shape, *dimensions).clone() for name, each in tensors.items()
        }
        save_file(shaped, tmp_path / "shaped")
        (tmp_path / "shaped").replace(path)
        with pytest.raises(SetupError, match=r"linear_attn\.conv1d"):
            content_of(tmp_path, config)


def test_fused_experts_whose_two_matrices_have_one_shape_are_refused(tmp_path):
    square = {"moe_latent_size": 44, "moe_intermediate_size": 44}
    base = save_model(tmp_path / "base", **LATENT_EXPERTS | square)
    save_adapter(base, tmp_path)
    with pytest.raises(SetupError, match=r"mixer\.experts could be for up_proj or down_proj"):
        content_of(tmp_path, ModelConfig.read(Checkpoint(base)))
