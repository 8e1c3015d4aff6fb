"""Each flagship's layout and weight format, on a small random checkpoint."""

import json

import pytest
import torch

from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import Sampling
from tests.model.quantized_models import loader_warnings
from tests.sim.devices import ModelDevice, plain_prompt_logprobs
from tests.support.published import PUBLISHED, save_published
from tests.support.tiny_model import auto_model, load, save_model
from tests.support.variants import MISTRAL4

PROMPT = [(7 * i * i + i) % 301 for i in range(90)]


def assert_same_logprobs(model, oracle):
    with torch.no_grad():
        logprobs = oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]
    results = plain_prompt_logprobs(ModelDevice(model), PROMPT, Sampling(1, logprobs=0))
    assert [logprob for _, logprob, _ in results] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.fixture(scope="module", params=PUBLISHED)
def saved(request, tmp_path_factory):
    return save_published(tmp_path_factory.mktemp("published"), request.param)


@pytest.mark.parametrize("backend", [ReferenceBackend, lambda: CpuBackend(2)], ids=["torch", "c++"])
def test_it_matches_transformers_without_a_warning(saved, backend, caplog):
    published, plain = saved
    oracle = auto_model().from_pretrained(plain, dtype=torch.float32)
    assert_same_logprobs(load(published, backend(), dtype="float32"), oracle)
    assert not loader_warnings(caplog)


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
