"""A quantised checkpoint whose tensors are wrong stops start-up with the name of the tensor."""

import math

import pytest
import torch

from kvbaton.errors import SetupError
from tests.model.quantized_models import (
    editing_quantization_config,
    editing_tensors,
    load_reference,
)
from tests.support.tiny_model import edit_json

MODULE = "model.layers.1.mlp.down_proj"


def remove(tensor):
    return None


def shorten(tensor):
    return tensor[1:]


def last_is(value, bits_as=None):
    def change(tensor):
        tensor.view(bits_as or tensor.dtype).view(-1)[-1] = value
        return tensor

    return change


def becomes(tensor):
    return lambda _: tensor


@pytest.mark.parametrize(
    ("layout", "kind", "change", "cause"),
    [
        ("fp8-block", "weight_scale_inv", remove, "no tensor {module}.weight_scale or"),
        ("fp8-block", "weight_scale_inv", shorten, r"{name} is \[1, 2\].* implies \[2, 2\]"),
        ("fp8-block", "weight_scale_inv", torch.Tensor.int, "{name} has the unsupported type I32"),
        ("fp8-block", "weight_scale_inv", last_is(math.inf), "{name} gives a scale that is not"),
        ("fp8-block", "weight_scale", becomes(torch.ones(2, 2)), "has the tensor {name},"),
        ("fp8-block", "weight", last_is(0x7F, torch.uint8), "{name} has a weight that is NaN"),
        ("fp8-block", "weight", last_is(0xFF, torch.uint8), "{name} has a weight that is NaN"),
        ("fp8-block", "weight", lambda t: t.to(torch.float8_e5m2), "{name} has .* type F8_E5M2"),
        ("fp8-block", "weight", torch.Tensor.bfloat16, "has the tensor {name}_scale_inv"),
        ("fp8-block-ue8m0", "weight_scale_inv", last_is(255, torch.uint8), "{name} gives a scale"),
        ("fp8-tensor", "weight_scale", last_is(math.nan), "{name} gives a scale that is not"),
        ("fp8-tensor", "weight_scale", becomes(torch.ones(2)), r"{name} is \[2\]"),
        ("modelopt-fp8", "pre_quant_scale", becomes(torch.ones(224)), "has the tensor {name},"),
        ("modelopt-nvfp4", "svdquant_lora_a", becomes(torch.ones(2)), "has the tensor {name},"),
        ("modelopt-nvfp4", "weight_scale_2", remove, "no tensor {name},"),
        ("modelopt-nvfp4", "weight_scale", last_is(0x7F, torch.uint8), "{name} gives a scale"),
        ("modelopt-nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "{name} has .* type U8"),
        ("ct-nvfp4", "weight_global_scale", last_is(0), "{name} gives a scale that is not"),
        ("ct-nvfp4", "weight_global_scale", last_is(math.inf), "{name} gives a scale that is not"),
        ("ct-int4", "weight_scale", torch.t, r"{name} is \[7, 160\]"),
        ("ct-int4", "weight_shape", last_is(223), r"{name} says \[160, 223\]"),
        ("ct-int4", "weight_zero_point", becomes(torch.ones(160, 7).char()), "{name} .*symmetric"),
        ("ct-int4-asym", "weight_zero_point", remove, "no tensor {name},"),
        ("ct-int4-asym", "weight_zero_point", torch.Tensor.float, "{name} has .* type F32"),
        ("ct-int4-asym", "weight_zero_point", becomes(torch.full([160, 7], 8).char()), "4 bits"),
        ("ct-int4-actorder", "weight_g_idx", remove, "no tensor {name},"),
        ("awq", "qzeros", remove, "no tensor {name},"),
        ("awq", "qzeros", shorten, r"{name} is \[6, 20\]"),
        ("awq", "qweight", torch.t, r"{name} is \[20, 224\]"),
        ("awq", "scales", last_is(math.nan), "{name} gives a scale that is not finite"),
        ("gptq", "qzeros", last_is(0), "{name} has zero points .* symmetric"),
        ("gptq", "bias", becomes(torch.ones(160)), "has the tensor {name},"),
        ("gptq", "g_idx", last_is(0), "{name} does not put 32 inputs into each of 7 groups"),
        ("gptq", "g_idx", last_is(7), "{name} does not put 32 inputs"),
        ("gptq-desc-act", "g_idx", remove, "no tensor {name},"),
    ],
)
def test_a_wrong_tensor_is_named(quantized, layout, kind, change, cause):
    folder, _ = quantized(layout)
    name = f"{MODULE}.{kind}"
    with editing_tensors(folder) as tensors:
        changed = change(tensors.pop(name, None))
        if changed is not None:
            tensors[name] = changed
    with pytest.raises(SetupError, match=cause.format(module=MODULE, name=name)):
        load_reference(folder)


@pytest.mark.parametrize(("layout", "kind"), [("fp8-block", "weight"), ("awq", "qweight")])
def test_quantised_tensors_need_a_config(quantized, layout, kind):
    folder, _ = quantized(layout)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(SetupError, match=f"down_proj.{kind} .* no quantization_config"):
        load_reference(folder)


def test_a_config_that_is_left_from_quantised_tensors_is_named(tiny_copy, caplog):
    edit_json(tiny_copy / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    load_reference(tiny_copy)
    assert "is GPTQ INT4 (groups of 128), but none of its tensors is quantised" in caplog.text


def test_tensors_of_another_layout_than_the_configs_are_refused(quantized):
    folder, _ = quantized("gptq")
    with editing_quantization_config(folder) as settings:
        settings.clear()
        settings |= {"quant_method": "awq", "group_size": 32}
    with pytest.raises(SetupError, match=r"q_proj.qweight is \[20, 160\]"):
        load_reference(folder)


def test_a_quantised_module_that_none_of_several_schemes_claims_is_named(quantized):
    folder, _ = quantized("ct-mixed")
    with editing_quantization_config(folder) as settings:
        settings["config_groups"]["group_0"]["targets"] = ["re:.*(gate|up)_proj"]
    with pytest.raises(SetupError, match=r"down_proj.weight_packed is quantised, but"):
        load_reference(folder)


def test_a_quantised_checkpoint_is_not_quantised_again(quantized):
    with pytest.raises(SetupError, match=r"--quantization int8 .* AWQ INT4 \(groups of 32\)"):
        load_reference(quantized("awq")[0], quantization="int8")
