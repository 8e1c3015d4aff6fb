"""The real model, through `kvbaton serve`, with the openai client."""

from pydoc_data.topics import topics

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import Server
from kvbaton_cli.tools.admin_client import scrape
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.real_model import REAL_MODEL

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Réponds en français : pourquoi le ciel est-il bleu ? 😀",
    "Summarise this. " + "The tide rose over the old stone wall while the town slept. " * 50,
]


@pytest.fixture(scope="module")
def server():
    with Server(REAL_MODEL) as started:
        yield started


@pytest.fixture(scope="module")
def in_float32():
    with ForkedServer(REAL_MODEL, "--activation-dtype=float32") as started:
        yield started


@pytest.fixture(scope="module")
def oracle():
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda text: text[:16])
def test_greedy_tokens_and_logprobs_agree_with_transformers(in_float32, oracle, question):
    server = in_float32
    model, tokenizer = oracle
    messages, growth = [{"role": "user", "content": question}], Growth(server)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        stream = client.chat.completions.create(
            model=REAL_MODEL,
            messages=messages,
            max_tokens=48,
            temperature=0,
            logprobs=True,
            top_logprobs=5,
            stream=True,
            extra_body={"return_token_ids": True, "cache_salt": question[:9]},
        )
        chunks = list(stream)
    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice.token_ids]
    entries = [entry for choice in choices for entry in choice.logprobs.content]

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chunks[0].prompt_token_ids == prompt
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(1).topk(5)
    assert tokens == best.indices[:, 0].tolist()
    assert [e.logprob for e in entries] == pytest.approx(best.values[:, 0].tolist(), abs=0.05)
    got = torch.tensor([[other.logprob for other in e.top_logprobs] for e in entries])
    print("largest difference in a logprob:", (got - best.values).abs().max().item())
    torch.testing.assert_close(got, best.values, rtol=0, atol=0.05)
    text = "".join(choice.delta.content for choice in choices)
    assert text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert choices[-1].finish_reason == ("stop" if tokens[-1] == 2 else "length")

    growth.assert_moved(1)
    assert growth["kv_transfer_bytes"] == -(-len(prompt) // 16) * 16 * 23040
    assert growth["computed_tokens"] <= len(prompt) + len(tokens)
    assert_clean(server)


def test_the_default_is_nearer_to_float32_than_transformers_in_bfloat16_is(server, oracle):
    exact, tokenizer = oracle
    prompt = tokenizer.encode(topics["assignment"])[:200]
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    choice = server.client.complete(body).choices[0]
    ours = torch.tensor([logprob for logprob, _ in choice.logprobs[1:]])

    def logprobs(model):
        with torch.no_grad():
            logits = model(torch.tensor([prompt])).logits[0, :-1].float()
        return logits.log_softmax(1)[range(len(logits)), prompt[1:]]

    expected = logprobs(exact)
    theirs = logprobs(AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16))
    our_error, their_error = (ours - expected).abs(), (theirs - expected).abs()
    print("mean errors:", our_error.mean().item(), their_error.mean().item())
    assert our_error.mean() < their_error.mean()
    assert our_error.max() < their_error.max()


def test_the_prompt_and_the_tokens_are_computed_in_different_processes(server):
    def computed():
        return [scrape(w["metrics_url"])["computed_tokens_total"] for w in (prefill, decode)]

    (prefill,), (decode,) = server.workers("prefill"), server.workers("decode")
    before = computed()
    assert server.client.complete(request(50, 10, seed=77)).error is None
    assert [after - b for after, b in zip(computed(), before, strict=True)] == [50, 9]
    assert len({prefill["pid"], decode["pid"], server.process.popen.pid}) == 3


def test_split_and_alone_equals_mixed_batched_chunked_cached_and_preempted(server):
    bodies = [request(n, 60, seed=n) for n in (5, 32, 33, 70)] + [request(17, 60, temperature=0)]
    growth = Growth(server)
    expected = [server.client.complete(body) for body in bodies]
    growth.assert_moved(5)
    flags = ("--max-batch-tokens=13", "--threads=3", "--no-overlap", "--kv-cache-tokens=256")
    with ForkedServer(REAL_MODEL, "--mixed=1", *flags) as other:
        streams = [Stream(other, body) for body in bodies]
        for stream, result in zip(streams, expected, strict=True):
            assert_same(stream.result(), result)
        assert other.total("preemptions_total") > 0
        other.client.complete(bodies[3] | {"max_tokens": 1})
        again = other.client.complete(bodies[3])
        assert again.usage["prompt_tokens_details"]["cached_tokens"] == 64
        assert_same(again, expected[3])
