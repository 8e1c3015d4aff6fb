"""Prompts echoed with their logprobs, as lm-eval asks for them."""

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.server import ON_GPU
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, request


def logprobs_by_transformers(model, dtype, prompt):
    """Of each token after the first, and then of the best one at each position."""
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        rows = oracle(torch.tensor([prompt])).logits[0].float().log_softmax(1)
    return torch.cat([rows[range(len(prompt) - 1), prompt[1:]], rows[-1:].amax(1), rows.amax(1)])


def test_prompt_logprobs_agree_with_transformers_cold_and_cached(http, tiny):
    check_against_transformers(http, tiny, has_bfloat16_operands=True)


@pytest.mark.skipif(ON_GPU, reason="a GPU computes in 16 bits")
def test_with_float32_activations_they_agree_more_closely(tiny):
    with (
        ForkedServer(tiny, "--activation-dtype=float32", "--max-batch-tokens=40") as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        check_against_transformers(http, tiny, has_bfloat16_operands=False)


def check_against_transformers(http, tiny, *, has_bfloat16_operands):
    prompts = [request(length, 1)["prompt"] for length in (1, 2, 17, 300)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    cold, warm = (http.post("/v1/completions", json=body).json()["choices"] for _ in range(2))
    assert cold == warm
    for prompt, choice in zip(prompts, cold, strict=True):
        expected, tolerance = logprobs_by_transformers(tiny, torch.float32, prompt), 0.05
        if has_bfloat16_operands:
            theirs = logprobs_by_transformers(tiny, torch.bfloat16, prompt)
            tolerance = max(tolerance, (theirs - expected).abs().max().item())
        first, *got = choice["logprobs"]["token_logprobs"]
        assert (first, choice["logprobs"]["top_logprobs"][0]) == (None, None)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert got + best == pytest.approx(expected.tolist(), abs=tolerance)


def test_an_echo_of_a_reply_has_the_very_logprobs_of_that_reply(split, plain, assert_exact):
    """On `plain`, one step would want more rows of logits than there is room for."""
    body = request(600, 20, top_k=1, logprobs=5)
    made = split.client.complete(body).choices[0]
    growth = Growth(split)
    again = body | {"prompt": body["prompt"] + made.tokens, "echo": True, "max_tokens": 3, "n": 2}
    stream = Stream(split, again)
    for choice in stream.result().choices.values():
        assert choice.logprobs[600:620] == made.logprobs
        assert (len(choice.logprobs), len(choice.tokens)) == (623, 3)
    growth.assert_moved(2)
    assert_exact(stream)
    assert_clean(split)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_the_text_is_the_prompt_as_given_with_true_offsets(sdk, max_tokens):
    fields = {
        "model": "tiny",
        "prompt": "aé</s>b",
        "echo": True,
        "max_tokens": max_tokens,
        "logprobs": 0,
    }
    fields |= {"logit_bias": {"66": 100}, "stop": "b"}
    reply = sdk.completions.create(**fields)
    (choice,) = reply.choices
    chunks = [chunk.choices[0] for chunk in sdk.completions.create(**fields, stream=True)]
    assert choice.text == "".join(chunk.text for chunk in chunks) == "aé</s>b" + "a" * max_tokens
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2, 6, 7, 8, 9][: 6 + max_tokens]
    assert [chunk.finish_reason for chunk in chunks] == [None] * (5 + max_tokens) + ["length"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, max_tokens)
    assert sdk.completions.create(**fields | {"logprobs": None}).choices[0].text == choice.text
