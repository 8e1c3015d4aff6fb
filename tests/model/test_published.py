"""Each flagship's layout and weight format, on a small random checkpoint."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import Sampling
from tests.model.quantized_models import loader_warnings
from tests.sim.devices import ModelDevice, plain_prompt_logprobs
from tests.support.published import PUBLISHED, save_published
from tests.support.tiny_model import load

PROMPT = [(7 * i * i + i) % 301 for i in range(90)]


@pytest.fixture(scope="module", params=PUBLISHED)
def saved(request, tmp_path_factory):
    return save_published(tmp_path_factory.mktemp("published"), request.param)


@pytest.mark.parametrize("backend", [ReferenceBackend, lambda: CpuBackend(2)], ids=["torch", "c++"])
def test_it_matches_transformers_without_a_warning(saved, backend, caplog):
    published, plain = saved
    oracle = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    with torch.no_grad():
        logprobs = oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]

    model = load(published, backend(), dtype="float32")
    results = plain_prompt_logprobs(ModelDevice(model), PROMPT, Sampling(1, logprobs=0))
    assert [logprob for _, logprob, _ in results] == pytest.approx(expected.tolist(), abs=1e-3)
    assert not loader_warnings(caplog)
