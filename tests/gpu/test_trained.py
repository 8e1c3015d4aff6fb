"""The trained 16-bit checkpoint in the folder TRAINED_CHECKPOINT, through `kvbaton serve`.

Trained weights have outliers that random ones lack, and those can overflow or round badly.
"""

import os
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import Server
from tests.support.live import Growth, Stream, assert_clean, assert_same

FOLDER = os.environ.get("TRAINED_CHECKPOINT")
DEVICE = "cuda"
FLAGS = (f"--device={DEVICE}", "--kv-cache-tokens=8192")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FOLDER, reason="TRAINED_CHECKPOINT is not set"),
]


@pytest.fixture(scope="module")
def prose():
    return AutoTokenizer.from_pretrained(FOLDER).encode(topics["assignment"])[:1000]


def logprobs_by_transformers(tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=dtype).to(DEVICE)
    with torch.inference_mode():
        logits = model(torch.tensor([tokens], device=DEVICE)).logits[0, :-1]
    return logits.float().log_softmax(1)[range(len(logits)), tokens[1:]].cpu()


def test_logprobs_are_nearer_to_float32_than_those_of_transformers_in_bfloat16(prose):
    body = {"prompt": prose, "echo": True, "logprobs": 0, "max_tokens": 0}
    with Server(FOLDER, *FLAGS, "--mixed=1") as server:
        choice = server.client.complete(body).choices[0]
    ours = torch.tensor([logprob for logprob, _ in choice.logprobs[1:]])
    theirs = logprobs_by_transformers(prose, torch.bfloat16)
    truth = logprobs_by_transformers(prose, torch.float32)
    error, their_error = (ours - truth).abs().mean(), (theirs - truth).abs().mean()
    print(f"mean distance from float32's logprobs: {error=:.4f} {their_error=:.4f}")
    assert error < their_error


def test_batched_streams_after_a_handoff_equal_lone_ones_on_one_worker(prose):
    sampling = {"max_tokens": 100, "ignore_eos": True, "seed": 0, "logprobs": 2}
    bodies = [sampling | {"prompt": prose[-length:]} for length in (5, 300, 1000)]
    with Server(FOLDER, *FLAGS, "--mixed=1", "--no-overlap") as server:
        expected = [server.client.complete(body) for body in bodies]
    with Server(FOLDER, *FLAGS, "--max-batch-tokens=200") as server:
        growth = Growth(server)
        streams = [Stream(server, body) for body in bodies]
        for stream, result in zip(streams, expected, strict=True):
            assert_same(stream.result(), result)
        growth.assert_moved(len(bodies))
        assert_clean(server)
