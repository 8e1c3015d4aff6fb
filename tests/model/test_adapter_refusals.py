"""An adapter that would be computed wrongly is refused, and the message names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from tests.support.adapters import content_of, save_adapter
from tests.support.tiny_model import edit_json

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny, folder)
    return folder, ModelConfig.read(Checkpoint(tiny))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "adapter")


def change_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = change(load_file(path))
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"r": 257}, "rank is 257"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_peft_saves_beyond_plain_lora(settings, cause, saved, tiny, tmp_path):
    save_adapter(tiny, tmp_path, **settings)
    with pytest.raises(SetupError, match=cause):
        content_of(tmp_path, saved[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"bias": "all"}, "bias"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_a_bad_config(changes, cause, saved, folder):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(SetupError, match=cause):
        content_of(folder, saved[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "both lora_A and lora_B"),
        ({f"{Q}.lora_B.weight": torch.zeros(144, 5)}, "differ in their rank"),
        ({f"{Q}.lora_A.weight": torch.zeros(4, 64)}, "another model"),
        ({f"{Q}.lora_A.weight": torch.full([4, 72], torch.nan)}, "not finite"),
        ({f"{Q}.lora_A.weight": torch.zeros(4, 72, dtype=torch.int8)}, "floats"),
        ({f"{Q}.lora_A.other.weight": torch.zeros(4, 72)}, "several adapters"),
        ({f"{Q}.lora_magnitude_vector": torch.zeros(144)}, "lora_magnitude_vector"),
    ],
)
def test_bad_tensors(changes, cause, saved, folder):
    change_tensors(folder, lambda tensors: tensors | changes)
    with pytest.raises(SetupError, match=cause):
        content_of(folder, saved[1])


def test_weights_that_are_cut_short_or_pickled(saved, folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(SetupError, match="cannot read the weights"):
        content_of(folder, saved[1])
    path.rename(folder / "adapter_model.bin")
    with pytest.raises(SetupError, match="safetensors weights only"):
        content_of(folder, saved[1])


def test_the_digest_covers_the_values_and_the_scale_but_not_how_names_are_spelt(saved, folder):
    def digest():
        return content_of(folder, saved[1])[0].digest

    def as_a_wrapper_has_them(tensors):
        tower = "base_model.model.model.vision_tower.q_proj"
        tensors |= {f"{tower}.lora_{each}.weight": torch.ones(4, 4) for each in "AB"}
        return {
            name.replace(".layers", ".language_model.layers").replace(
                ".weight", ".default.weight"
            ): each
            for name, each in tensors.items()
        }

    original = digest()
    change_tensors(folder, as_a_wrapper_has_them)
    assert digest() == original
    edit_json(folder / "adapter_config.json", lora_alpha=7)
    rescaled = digest()
    change_tensors(folder, lambda tensors: {name: 2 * each for name, each in tensors.items()})
    assert len({original, rescaled, digest()}) == 3
