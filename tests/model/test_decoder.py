import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models.families import FAMILIES
from kvbaton.protocol.record import Sampling
from tests.sim.devices import ModelDevice, plain_prompt_logprobs, plain_run
from tests.support.tiny_model import edit_json, load, num_stored_values, save_model
from tests.support.variants import LLAMA3, QWEN3_MOE, VARIANTS, YARN


def test_every_family_has_a_variant():
    assert {variant.get("family", "llama") for variant in VARIANTS.values()} == set(FAMILIES)


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_back_ends_match_transformers(variant, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompt = torch.randint(301, (150,)).tolist()
    for backend in (CpuBackend(2), ReferenceBackend()):
        model = load(tmp_path, backend, kv_dtype="float32")
        assert model.config.graph.num_parameters == num_stored_values(oracle)
        output = plain_run(ModelDevice(model), prompt, Sampling(max_tokens=20, logprobs=5))
        tokens = [token for token, _, _ in output]
        with torch.no_grad():
            expected = oracle(torch.tensor([prompt + tokens])).logits[0, 149:-1].log_softmax(1)
        assert tokens == expected.argmax(1).tolist()
        for row, (_, _, top) in zip(expected, output, strict=True):
            assert dict(top) == pytest.approx({i: row[i].item() for i, _ in top}, abs=1e-3)


def test_longrope_goes_by_max_model_len_and_never_by_the_pool(tmp_path):
    save_model(tmp_path, **VARIANTS["longrope"])
    short = load(tmp_path, max_model_len=64, kv_dtype="float32", activation_dtype="float32")
    long = load(tmp_path, max_model_len=65, kv_dtype="float32")
    small_pool = load(tmp_path, kv_cache_tokens=48, kv_dtype="float32")
    assert short.fingerprint.rope != long.fingerprint.rope
    assert small_pool.fingerprint == long.fingerprint

    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompt = list(range(50))
    ((_, _, top),) = plain_run(ModelDevice(short), prompt, Sampling(max_tokens=1, logprobs=5))
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert dict(top) == pytest.approx({i: expected[i].item() for i, _ in top}, abs=1e-3)


@pytest.mark.parametrize("variant", ["float16, tied", "qwen3 moe"])
def test_int8_weights_match_the_reference_and_stay_near_the_original(variant, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    prompt, sampling = list(range(100)), Sampling(max_tokens=1, logprobs=0)

    def logprobs(backend, quantization):
        model = load(tmp_path, backend, kv_dtype="float32", quantization=quantization)
        results = plain_prompt_logprobs(ModelDevice(model), prompt, sampling)
        return torch.tensor([logprob for _, logprob, _ in results])

    quantized = logprobs(CpuBackend(2), "int8")
    torch.testing.assert_close(quantized, logprobs(ReferenceBackend(), "int8"), atol=1e-3, rtol=0)
    assert 0 < (quantized - logprobs(CpuBackend(2), "none")).abs().median() < 0.1


@pytest.mark.parametrize("variant", ["qwen2, yarn", "qwen3 moe"])
def test_bfloat16_activations_stay_near_float32_under_another_fingerprint(variant, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    models = [load(tmp_path, CpuBackend(2, narrow=narrow)) for narrow in (False, True)]
    wide, narrow = (
        plain_prompt_logprobs(ModelDevice(m), range(100), Sampling(1, logprobs=0)) for m in models
    )
    assert 0 < sorted(abs(a[1] - b[1]) for a, b in zip(wide, narrow, strict=True))[50] < 0.05
    assert models[0].fingerprint.kernels != models[1].fingerprint.kernels


def test_the_fingerprint_ignores_what_cannot_change_a_token(tiny, tmp_path):
    expected = load(tiny).fingerprint
    assert load(save_model(tmp_path, shard_size="50KB")).fingerprint == expected
    for threads, isa in enumerate(instruction_sets(), 2):
        backend = CpuBackend(threads, isa, narrow=True)
        other = load(tiny, backend, kv_cache_tokens=16, max_batch_tokens=1)
        assert other.fingerprint == expected


def test_the_fingerprint_names_each_thing_that_can(tiny, tiny_copy, tmp_path):
    def differences(model):
        return {text.split()[0] for text in model.fingerprint.differences(load(tiny).fingerprint)}

    assert differences(load(tiny, kv_dtype="bfloat16")) == {"kv_dtype", "probe"}
    assert differences(load(tiny, dtype="float16")) >= {"dtype"}
    assert differences(load(tiny, quantization="int8")) == {"dtype", "kernels", "probe"}
    assert differences(load(tiny, activation_dtype="float32")) == {"kernels", "probe"}
    assert differences(load(tiny, ReferenceBackend())) == {"kernels", "probe"}
    assert differences(load(save_model(tmp_path / "a", seed=1))) == {"weights", "probe"}
    assert differences(load(save_model(tmp_path / "b", rope_parameters=LLAMA3))) == {
        "rope",
        "probe",
    }
    assert differences(load(save_model(tmp_path / "c", rms_norm_eps=0.01))) == {"config", "probe"}
    assert "block_layout" in differences(load(save_model(tmp_path / "d", num_key_value_heads=3)))
    path = tiny_copy / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    assert differences(load(tiny_copy)) == {"tokenizer"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"use_sliding_window": True, "sliding_window": 1000}, {"config"}),  # beyond the probe
        ({"num_experts_per_tok": 2}, {"config", "probe"}),
        ({"norm_topk_prob": True}, {"config", "probe"}),
        ({"rope_parameters": YARN | {"attention_factor": 1.5}}, {"rope", "probe"}),
        ({"router_aux_loss_coef": 0.5, "sliding_window": 100}, set()),
    ],
)
def test_the_fingerprint_follows_the_settings_of_a_family(tmp_path, change, expected):
    before = load(save_model(tmp_path, **QWEN3_MOE, rope_parameters=YARN)).fingerprint
    edit_json(tmp_path / "config.json", **change)
    assert {text.split()[0] for text in load(tmp_path).fingerprint.differences(before)} == expected
