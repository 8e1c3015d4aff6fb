"""An FP8 KV cache, and the scales that a checkpoint may have for it."""

import math

import pytest
import torch

from kvbaton.errors import SetupError
from kvbaton.kernels.ops import Attention
from tests.model.quantized_models import (
    editing_quantization_config,
    editing_tensors,
    load_reference,
    loader_warnings,
    logits_of,
)
from tests.support.quantizing import kv_scales_of
from tests.support.threaded_ranks import Ranks

ATTENTION = "model.layers.1.self_attn"


def load_fp8(folder, collectives=None):
    return load_reference(folder, collectives, kv_dtype="fp8")


def scales_of(model):
    return [op.kv_scales for op in model.decoder.ops if isinstance(op, Attention)]


def stored_scales(strategy):
    return torch.stack([kv_scales_of(layer, 2, strategy) for layer in range(2)])


def test_without_scales_the_pool_has_half_the_bytes_and_scales_of_one(tiny):
    narrow, usual = load_fp8(tiny), load_reference(tiny, kv_dtype="auto")
    assert (narrow.cache.dtype, narrow.fingerprint.kv_dtype) == (torch.float8_e4m3fn, "fp8")
    plan = narrow.memory_plan
    assert plan.blocks * plan.block_bytes == narrow.cache.nbytes == usual.cache.nbytes // 2
    assert torch.equal(torch.stack(scales_of(narrow)), torch.ones(2, 2, 2))
    assert 0 < (logits_of(narrow) - logits_of(usual)).abs().median() < 0.3


@pytest.mark.parametrize(
    ("layout", "strategy"),
    [("fp8-tensor", "tensor"), ("modelopt-nvfp4", "tensor"), ("ct-fp8-channel", "head")],
)
def test_only_an_fp8_cache_takes_the_checkpoints_scales(quantized, caplog, layout, strategy):
    folder, _ = quantized(layout, kv_scales=strategy)
    assert torch.equal(torch.stack(scales_of(load_fp8(folder))), stored_scales(strategy))
    usual = load_reference(folder, kv_dtype="auto")
    assert (usual.cache.dtype, scales_of(usual)) == (torch.float16, [None, None])
    assert not loader_warnings(caplog)
    quantized(layout)
    assert load_reference(folder, kv_dtype="auto").fingerprint == usual.fingerprint


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0}, [[2, 2], [3, 3]]),
        ({"k_scale": [2.0, 4.0], "v_scale": [3.0]}, [[2, 4], [3, 3]]),
        ({"kv_scale": 2.0}, [[2, 2], [2, 2]]),
    ],
)
def test_an_unquantised_checkpoint_may_have_scales_under_any_name(tiny_copy, scales, expected):
    with editing_tensors(tiny_copy) as tensors:
        for layer in range(2):
            for name, values in scales.items():
                tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(values).bfloat16()
    assert [each.tolist() for each in scales_of(load_fp8(tiny_copy))] == [expected] * 2


def test_each_rank_has_its_heads_scales_and_the_fingerprint_has_all(quantized):
    folder, _ = quantized("fp8-block", kv_scales="head")
    expected = load_fp8(folder).fingerprint.weights
    for ranks in (2, 3):
        for model in Ranks(ranks).run(lambda collectives: load_fp8(folder, collectives)):
            assert model.fingerprint.weights == expected
            assert torch.equal(
                torch.stack(scales_of(model)), stored_scales("head")[..., model.kv_heads]
            )
    with editing_tensors(folder) as tensors:
        tensors[f"{ATTENTION}.v_scale"][-1] *= 2
    assert load_fp8(folder).fingerprint.weights != expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (None, "no tensor {}"),
        ([1.0, 1.0, 1.0], r"{} is \[3\]"),
        ([1], "{} has the unsupported type I64"),
        ([0.0], "{} has a scale that is not finite and positive"),
        ([1.0, math.inf], "{} has a scale that is not finite and positive"),
    ],
)
def test_a_wrong_scale_is_named_only_if_it_is_needed(quantized, values, cause):
    folder, _ = quantized("awq", kv_scales="tensor")
    name = f"{ATTENTION}.v_scale"
    with editing_tensors(folder) as tensors:
        del tensors[name]
        if values:
            tensors[name] = torch.tensor(values)
    load_reference(folder)
    with pytest.raises(SetupError, match=cause.format(name)):
        load_fp8(folder)


@pytest.mark.parametrize(
    ("layout", "scheme", "cause"),
    [
        ("fp8-tensor", "static", "no tensor model.layers.0.self_attn.k_scale"),
        ("ct-int4", {"type": "float", "num_bits": 8}, "no tensor model.layers.0.self_attn.k_scale"),
        ("ct-int4", {"type": "int", "num_bits": 8}, "KV scales, .* are for INT8"),
    ],
)
def test_scales_that_the_config_declares_must_be_there_and_for_fp8(
    quantized, layout, scheme, cause
):
    folder, _ = quantized(layout)
    with editing_quantization_config(folder) as settings:
        settings["kv_cache_scheme"] = scheme
    load_reference(folder)
    with pytest.raises(SetupError, match=cause):
        load_fp8(folder)


def test_modelopt_may_declare_an_fp8_cache_that_it_did_not_calibrate(quantized):
    folder, _ = quantized("modelopt-fp8")
    with editing_quantization_config(folder) as settings:
        settings["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
    assert torch.equal(torch.stack(scales_of(load_fp8(folder))), torch.ones(2, 2, 2))
