"""Each flagship's layout and weight format, on a small random checkpoint."""

import json

import pytest
import torch

from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.ops import Attention, Matrix
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models.graph import weight_of
from kvbaton.models.weight_bytes import WeightBytes
from kvbaton.protocol.record import Sampling
from tests.model.quantized_models import loader_warnings
from tests.sim.devices import ModelDevice, plain_prompt_logprobs
from tests.support.published import ALSO_PUBLISHED, PUBLISHED, save_published
from tests.support.quantizing import kv_scales_of
from tests.support.tiny_model import auto_model, load, save_model
from tests.support.variants import MISTRAL4

PROMPT = [(7 * i * i + i) % 301 for i in range(90)]


def assert_same_logprobs(model, oracle):
    with torch.no_grad():
        logprobs = oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]
    results = plain_prompt_logprobs(ModelDevice(model), PROMPT, Sampling(1, logprobs=0))
    assert [logprob for _, logprob, _ in results] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.fixture(scope="module", params=PUBLISHED | ALSO_PUBLISHED)
def saved(request, tmp_path_factory):
    return save_published(tmp_path_factory.mktemp("published"), request.param)


@pytest.mark.parametrize("backend", [ReferenceBackend, lambda: CpuBackend(2)], ids=["torch", "c++"])
def test_it_matches_transformers_without_a_warning(saved, backend, caplog):
    published, plain = saved
    oracle = auto_model().from_pretrained(plain, dtype=torch.float32)
    assert_same_logprobs(load(published, backend(), dtype="float32"), oracle)
    assert not loader_warnings(caplog)


def assert_formats_are_as_planned(model):
    """The plan goes by the publisher's lists of modules, and the loader by the tensors."""
    planned = WeightBytes(model.config, "bfloat16", is_packed=True, to_int8=False)
    for declared, op in zip(model.config.graph.ops, model.decoder.ops, strict=True):
        if isinstance(getattr(op, "weight", None), Matrix):
            weight = weight_of(declared.weight)
            formats = planned.format_of(weight), op.weight.format
            expected, found = (each and (each.encoding, each.group_size) for each in formats)
            assert found == expected, weight.parts[0].name


def test_the_memory_plan_foresees_each_matrixs_format(saved):
    assert_formats_are_as_planned(load(saved[0]))


def test_lists_of_modules_may_have_the_names_that_transformers_has_in_memory(tmp_path):
    folder, _ = save_published(tmp_path, "Nemotron-3-Super-NVFP4")
    side_file = folder / "hf_quant_config.json"
    side_file.write_text(side_file.read_text().replace("backbone.", "model."))
    assert_formats_are_as_planned(load(folder))


def test_a_text_model_may_keep_the_lists_of_the_wrapper_that_it_was_taken_from(tmp_path):
    folder, _ = save_published(tmp_path, "Qwen3.6-NVFP4")
    wrapper = json.loads((folder / "config.json").read_text())
    text = wrapper["text_config"] | {key: wrapper[key] for key in ("dtype", "quantization_config")}
    (folder / "config.json").write_text(json.dumps(text))
    assert_formats_are_as_planned(load(folder))


@pytest.mark.parametrize("name", ["Qwen3.6-NVFP4", "Nemotron-3-Super-NVFP4"])
def test_a_hybrids_fp8_cache_has_the_scales_of_its_layer_of_attention(name, tmp_path):
    model = load(save_published(tmp_path, name)[0], kv_dtype="fp8")
    (attention,) = (op for op in model.decoder.ops if isinstance(op, Attention))
    assert torch.equal(attention.kv_scales, kv_scales_of(3, 2, "tensor"))


def test_mistral_small_4_leaves_yarns_factor_off_its_scores_if_params_json_says_so(tmp_path):
    save_model(tmp_path, **MISTRAL4)
    as_in_transformers = load(tmp_path, dtype="float32").fingerprint
    (tmp_path / "params.json").write_text(json.dumps({"dim": 72, "yarn": {"apply_scale": False}}))
    model = load(tmp_path, dtype="float32")
    assert model.fingerprint != as_in_transformers

    oracle = auto_model().from_pretrained(tmp_path, dtype=torch.float32)
    for layer in oracle.model.layers:
        layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5
    assert_same_logprobs(model, oracle)
