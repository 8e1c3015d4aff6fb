"""Models of real shapes, in one process."""

import math
import random

import pytest
import torch
import triton
from transformers import AutoModelForCausalLM

from benchmarks.random_models import SHAPES
from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.executor.decoder import Decoder
from kvbaton.kernels.cuda.slots import Slots
from kvbaton.kernels.interface import Batch, Span, SpanState
from kvbaton.kernels.select import Gpu, load_gpu_backend
from kvbaton.protocol.cache_groups import CHECKPOINT_INTERVAL
from kvbaton.protocol.record import Sampling
from tests.sim import invariants
from tests.sim.devices import ModelDevice, plain_run
from tests.sim.world import World
from tests.support.tiny_model import load

pytestmark = pytest.mark.gpu

POOL_BLOCKS = 512
POOL_STATES = 48  # that a model with recurrent layers has room for beside those
SCHEDULES = [(4096, POOL_BLOCKS), (200, POOL_BLOCKS), (61, 20)]  # budgets, and blocks in each group
PROMPT = random.Random(0).choices(range(30000), k=3000)


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, shaped):
    return shaped(request.param)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, load_gpu_backend(Gpu(0, 1), "exact"), kv_cache_tokens=16 * POOL_BLOCKS)


def logits_of(model, tokens, logits_indices, decoder=None):
    decoder = decoder or model.decoder
    state_blocks = range(POOL_BLOCKS, POOL_BLOCKS + model.memory_plan.state_blocks)
    states = [SpanState(list(state_blocks))] if state_blocks else []
    spans = [Span(0, len(tokens), range(POOL_BLOCKS))]
    return decoder.forward(Batch(tokens, spans, logits_indices, states=states)).clone()


def median_error(logits, expected):
    """The median leaves out the few tokens that a rounding sends to another expert."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median().item()


def test_logits_are_nearer_to_float32_than_those_of_transformers_in_bfloat16(folder, model):
    tokens, logits_indices = PROMPT[:700], list(range(0, 700, 7))
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    with torch.inference_mode():
        theirs = peer(torch.tensor([tokens]).cuda()).logits[0, logits_indices]
        truth = peer.float()(torch.tensor([tokens]).cuda()).logits[0, logits_indices]
    del peer
    fast = load(folder, load_gpu_backend(Gpu(0, 1), "fast"), kv_cache_tokens=16 * POOL_BLOCKS)
    exact_error, fast_error, their_error = (
        ((logits - truth).norm() / truth.norm()).item()
        for logits in (
            logits_of(model, tokens, logits_indices),
            logits_of(fast, tokens, logits_indices),
            theirs,
        )
    )
    print(f"{folder.name}: {exact_error=:.4f} {fast_error=:.4f} {their_error=:.4f}")
    assert exact_error < min(their_error, 0.05)
    assert fast_error < their_error


def test_a_graph_gives_the_bits_of_plain_launches(model):
    for length in (1, 3, 17, 100, 300, 3000):
        replayed = logits_of(model, PROMPT[:length], [length - 1])
        unrecorded = Decoder(model.decoder.ops, model.backend)
        assert torch.equal(logits_of(model, PROMPT[:length], [length - 1], unrecorded), replayed)


def test_starting_a_step_does_not_wait_for_the_device(model):
    sampling = Sampling(9, temperature=1.0, top_p=0.9, presence_penalty=1.0, logprobs=3)
    blocks = list(range(POOL_BLOCKS))
    first = Plan(
        [], [NewSequence(0, list(PROMPT), 3000, sampling)], [Chunk(0, 0, 3000, blocks, True)]
    )
    second = Plan([], [], [Chunk(0, 3000, 1, blocks, True)])
    expected = model.runner.step(first) + model.runner.step(second)
    del first.new_sequences[0].tokens[3000:]
    torch.cuda._sleep(3 << 30)  # clock cycles
    (asleep := torch.cuda.Event()).record()
    finishes = [model.runner.start(first), model.runner.start(second)]
    assert not asleep.query()
    assert finishes[0]() + finishes[1]() == expected
    assert torch.cuda.current_stream().query(), "a step ended before its kernels"
    model.runner.step(Plan([0], [], []))


@pytest.mark.parametrize("speculative_tokens", [0, 4])
def test_state_on_the_device_gives_the_bits_of_state_sent_in_every_step(
    model, speculative_tokens, monkeypatch
):
    """The pool is small enough for preemption, and the bias makes some draft tokens pass."""
    world, device = World(), ModelDevice(model)
    world.add_worker("mixed", device=device, blocks=20, speculative_tokens=speculative_tokens)
    router = world.add_router()
    world.connect()
    settings = {"repetition_penalty": 1.05, "frequency_penalty": 0.05, "presence_penalty": 0.5}
    settings |= {"temperature": 1.0, "logit_bias": ((7, 30.0), (8, 30.0)), "logprobs": 3}
    sequences = [
        router.submit(PROMPT[i : i + 40], max_tokens=60, seed=i, **settings) for i in range(6)
    ]
    world.finish()
    assert world.total("preemptions") > 0
    if speculative_tokens:
        assert 0 < world.total("accepted_draft_tokens") < world.total("drafted_tokens")

    assign = Slots.assign
    monkeypatch.setattr(Slots, "assign", lambda slots, keys: assign(slots, [None] * len(keys)))
    for seq in sequences:
        prompt = seq.record.tokens[: seq.record.prompt_len]
        assert invariants.output(seq) == plain_run(device, prompt, seq.record.sampling)


@pytest.mark.parametrize(("budget", "blocks"), SCHEDULES)
def test_no_way_of_scheduling_changes_a_bit_or_compiles(model, budget, blocks, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: pytest.fail(k["repr"]))
    world, device = World(), ModelDevice(model)
    lengths = [1, 16, 250, 700, 1500, 2900] + [40] * 30 if blocks == POOL_BLOCKS else [40] * 6
    num_states = POOL_STATES if blocks == POOL_BLOCKS else 5  # five sequences outgrow 20 blocks
    world.add_worker(
        "mixed",
        device=device,
        blocks=blocks * len(device.windows) + num_states * device.state_blocks,
        budget=budget,
        checkpoint_interval=CHECKPOINT_INTERVAL,
    )
    router = world.add_router()
    world.connect()
    settings = [{}, {"temperature": 1.0, "top_p": 0.9, "top_k": 500, "repetition_penalty": 1.2}]
    sequences = [
        router.submit(PROMPT[i : i + length], max_tokens=30, logprobs=3, seed=i, **settings[i % 2])
        for i, length in enumerate(lengths)
    ]
    world.finish()
    assert (world.total("preemptions") > 0) == (blocks < POOL_BLOCKS)
    device.cache.fill_(math.nan)
    for seq in sequences[:8]:
        prompt = seq.record.tokens[: seq.record.prompt_len]
        assert invariants.output(seq) == plain_run(device, prompt, seq.record.sampling)
