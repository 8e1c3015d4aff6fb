"""Small models, end to end through the Triton kernels, their graphs and the runner."""

import math
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.errors import SetupError
from kvbaton.executor import probes
from kvbaton.kernels.cuda import matmul, paged_attention
from kvbaton.kernels.cuda.backend import CudaProgram
from kvbaton.kernels.interface import Batch, SampleParams, Span
from kvbaton.protocol.record import Sampling
from tests.kernels.cuda.devices import INTERPRETED, new_backend
from tests.sim.devices import ModelDevice, plain_prompt_logprobs, plain_run
from tests.support.quantizing import quantize
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import load, save_model
from tests.support.variants import OF_OTHER_FAMILIES, VARIANTS

pytestmark = pytest.mark.triton

NAMES = ["qwen2, yarn", "qwen3, biases, layer types", "qwen3 moe", *OF_OTHER_FAMILIES]
# A start-up runs twelve passes of checks and probes. In the interpreter, the other variants leave
# that to these: one with cache groups, one with recurrent state, and one with latents and indexers.
WITH_WHOLE_START_UP = ["gpt-oss", "nemotron h, latent experts", "deepseek v32"]
SHORTER = {"sliding_window": 5, "index_topk": 5}  # so that a few tokens go past them
NEW_TOKENS = 3 if INTERPRETED else 40


def on_device(folder, max_batch_tokens):
    return ModelDevice(
        load(folder, new_backend(), max_batch_tokens=max_batch_tokens, dtype="float16")
    )


@pytest.mark.parametrize("variant", NAMES)
def test_a_model_matches_transformers(variant, tmp_path, monkeypatch):
    if INTERPRETED and variant not in WITH_WHOLE_START_UP:
        monkeypatch.setattr(CudaProgram, "_logits_at_every_size", lambda *_: [torch.zeros(1)])
        monkeypatch.setattr(probes, "probe_logits", lambda *_: "")
    settings = VARIANTS[variant]
    save_model(tmp_path, **settings | {key: SHORTER[key] for key in SHORTER if key in settings})
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompt = random.Random(0).choices(range(301), k=8)
    output = plain_run(on_device(tmp_path, 8), prompt, Sampling(max_tokens=3, logprobs=5))
    tokens = [token for token, _, _ in output]
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt + tokens])).logits[0, 7:-1].log_softmax(1)
    assert tokens == expected.argmax(1).tolist()
    for row, (_, _, top) in zip(expected, output, strict=True):
        assert dict(top) == pytest.approx({i: row[i].item() for i, _ in top}, abs=0.02)


@pytest.mark.skipif(not INTERPRETED, reason="threads cannot stand in for ranks within a graph")
def test_two_ranks_give_the_bits_of_one_and_learn_the_leaders_samples(tmp_path):
    save_model(tmp_path, **VARIANTS["qwen3 moe"] | {"num_hidden_layers": 1})

    def work(collectives):
        model = load(tmp_path, new_backend(), collectives, max_batch_tokens=8, dtype="float16")
        logits = model.decoder.forward(Batch([5, 300], [Span(0, 2, [1])], [1]))
        if collectives.shard.rank == 0:
            model.backend.sample(logits, [SampleParams()])
        logits = model.decoder.forward(Batch([~0], [Span(2, 1, [1])], [0]))
        return model.fingerprint, logits.tolist()

    assert Ranks(2).run(work) == 2 * Ranks(1).run(work)


def prompt_logits(model):
    batch = Batch([5, 300, 17], [Span(0, 3, [1])], [0, 1, 2])
    return model.decoder.forward(batch).to("cpu", copy=True)


@pytest.mark.parametrize(
    ("layout", "options", "settings", "tolerance"),
    [
        (None, {"quantization": "int8"}, {"tie_word_embeddings": True}, 0.02),
        ("fp8-block", {"kv_dtype": "fp8"}, {}, 0.2),
        ("gptq-desc-act", {}, VARIANTS["qwen3 moe"] | {"moe_intermediate_size": 32}, 0.02),
    ],
    ids=["int8 with a tied head", "fp8 weights, activations and KV", "reordered experts"],
)
def test_a_quantized_model_matches_the_reference(layout, options, settings, tolerance, tmp_path):
    """Loading also compares every batch size's bits."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 64}
    folder = save_model(tmp_path / "model", **settings | sizes)
    if layout:
        quantize(folder, tmp_path / layout, layout, group_size=32, block_size=32)
        folder = tmp_path / layout
    backend = new_backend(90, fp8_activations=True)
    got = prompt_logits(load(folder, backend, max_batch_tokens=8, dtype="float16", **options))
    expected = prompt_logits(load(folder, kernels="reference", **options))
    assert (got - expected).norm() < tolerance * expected.norm()


def test_overlapped_padded_steps_of_a_batch_equal_plain_runs(tiny):
    """Each step starts before the one that samples its tokens has been finished."""
    device = on_device(tiny, 8)
    prompts = [[5, 6], [7], [8, 9, 10]]
    sampling = Sampling(NEW_TOKENS, temperature=0.9, seed=1, presence_penalty=2, logprobs=2)
    expected = [plain_run(device, prompt, sampling) for prompt in prompts]

    device.cache.fill_(math.nan)
    new_sequences = [
        NewSequence(i, list(prompt), len(prompt), sampling) for i, prompt in enumerate(prompts)
    ]
    finish, results = device.runner.start(Plan([], new_sequences, [])), []
    for step in range(NEW_TOKENS):
        spans = [(len(prompt) + step - 1, 1) if step else (0, len(prompt)) for prompt in prompts]
        chunks = [Chunk(i, *span, [1 + i, 4 + i, 7 + i], True) for i, span in enumerate(spans)]
        finish, earlier = device.runner.start(Plan([], [], chunks[:: (-1) ** step])), finish
        results += earlier()
    results += finish()
    for i, output in enumerate(expected):
        assert [(r.token, r.logprob, r.top) for r in results if r.id == i] == output
    assert device.cache[0].isnan().all(), "padding wrote to the cache"


def test_a_mask_waits_for_the_step_before_and_prompt_logprobs_share_its_rows(tiny):
    device, prompt = on_device(tiny, 8), [5, 6, 7]
    sampling = Sampling(2, temperature=1.0, logprobs=1, grammar='start: "ab" | "cd"')
    expected = plain_run(device, prompt, sampling)
    assert [token for token, _, _ in expected] in ([66, 67], [68, 69])
    expected = plain_prompt_logprobs(device, prompt, sampling) + [
        (3 + i, *e[1:]) for i, e in enumerate(expected)
    ]

    device.guides.open(0, sampling, [], int)
    first = Plan(
        [],
        [NewSequence(0, prompt, 3, sampling)],
        [Chunk(0, 0, 3, [1], True, num_prompt_logprobs=2)],
    )
    finish = device.runner.start(first)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(device.runner.step, Plan([], [], [Chunk(0, 3, 1, [1], True)]))
        assert not wait([second], timeout=1).done
        results = finish() + second.result()
    assert [(result.position, result.logprob, result.top) for result in results] == expected


def test_the_fingerprint_covers_the_order_in_which_keys_are_summed(monkeypatch):
    before = new_backend().name
    monkeypatch.setattr(paged_attention, "_TILE_KEYS", 2 * paged_attention._TILE_KEYS)
    assert new_backend().name != before


@pytest.mark.parametrize("odd_size", [1, 8])
def test_a_card_whose_results_vary_with_the_batch_is_refused(tiny, odd_size, monkeypatch):
    multiply = matmul.multiply

    def uneven(device, x, matrix, out, num_rows, epilogue, deltas):
        if epilogue.accumulate and num_rows == odd_size:
            epilogue = epilogue._replace(bias=torch.full_like(out[0], 1e-3))
        multiply(device, x, matrix, out, num_rows, epilogue, deltas)

    monkeypatch.setattr(matmul, "multiply", uneven)
    with pytest.raises(SetupError, match="results vary with the batch size"):
        on_device(tiny, 8)
