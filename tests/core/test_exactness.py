"""The real engine on a real model: no way of scheduling a sequence changes one bit of it."""

import random

import pytest

from kvbaton.kernels.cpu.backend import instruction_sets
from kvbaton.protocol.cache_groups import blocks_to_finish
from tests.sim import invariants
from tests.sim.devices import ModelDevice, cache_groups, plain_run
from tests.sim.scenes import assert_moved
from tests.sim.world import World
from tests.support.published import PUBLISHED, save_published
from tests.support.tiny_model import load, save_model
from tests.support.variants import OF_OTHER_FAMILIES, VARIANTS

SETTINGS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "choice": 2},
    {"temperature": 1.3, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.4},
]


@pytest.mark.parametrize("roles", [("mixed",), ("prefill", "decode")], ids="+".join)
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("blocks", [64, 9], ids=["roomy", "preempting"])
@pytest.mark.parametrize(("budget", "threads"), [(1, 1), (7, 3), (16, 2), (33, 1), (512, 4)])
def test_tokens_and_logprobs_equal_a_plain_run(tiny, roles, overlap, blocks, budget, threads):
    check_against_a_plain_run(tiny, roles, overlap, blocks, budget, threads)


@pytest.mark.parametrize(
    "variant",
    [
        "mistral, window",
        "qwen2, yarn",
        "qwen3 moe, dense layers, window",
        "mixtral",
        *OF_OTHER_FAMILIES,
    ],
)
@pytest.mark.parametrize(
    ("roles", "blocks", "budget", "threads"),
    [(("mixed",), 9, 7, 3), (("prefill", "decode"), 64, 33, 2)],
    ids=["preempting", "split"],
)
def test_so_do_those_of_other_families(tmp_path, variant, roles, blocks, budget, threads):
    folder = save_model(tmp_path, **VARIANTS[variant])
    check_against_a_plain_run(folder, roles, True, blocks, budget, threads)


@pytest.mark.parametrize("variant", ["float16, tied", "mixtral"])
def test_so_do_those_of_int8_weights(tmp_path, variant):
    folder = save_model(tmp_path, **VARIANTS[variant])
    check_against_a_plain_run(folder, ("prefill", "decode"), True, 64, 33, 2, quantization="int8")


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("fp8-block", "llama"),
        ("ct-int8", "qwen3 moe"),
        ("gptq-desc-act", "llama"),
        ("modelopt-nvfp4", "qwen3 moe"),
    ],
)
@pytest.mark.parametrize(
    ("roles", "blocks", "budget", "threads"),
    [(("mixed",), 9, 7, 3), (("prefill", "decode"), 64, 33, 2)],
    ids=["preempting", "split"],
)
def test_so_do_those_of_quantised_checkpoints_with_fp8_kv(
    quantized, layout, model, roles, blocks, budget, threads
):
    folder, _ = quantized(layout, model, kv_scales="head")
    check_against_a_plain_run(folder, roles, True, blocks, budget, threads, kv_dtype="fp8")


@pytest.mark.parametrize("roles", [("mixed",), ("prefill", "decode")], ids="+".join)
@pytest.mark.parametrize("blocks", [64, 9], ids=["roomy", "preempting"])
def test_so_do_those_of_speculative_decoding(tiny, roles, blocks):
    few_tokens = {"logit_bias": ((7, 30.0), (8, 30.0), (9, 30.0))}
    world = check_against_a_plain_run(tiny, roles, True, blocks, 33, 2, 6, few_tokens)
    assert 50 < world.total("accepted_draft_tokens") < world.total("drafted_tokens")


@pytest.mark.parametrize(
    "variant", ["gemma3", "mistral, window", "deepseek v3", "deepseek v32", "qwen3.5", "nemotron h"]
)
def test_so_do_those_of_drafts_in_every_kind_of_cache_group(tmp_path, variant):
    folder = save_model(tmp_path, **VARIANTS[variant])
    few_tokens = {"logit_bias": ((7, 30.0), (8, 30.0), (9, 30.0))}
    world = check_against_a_plain_run(folder, ("prefill", "decode"), True, 9, 7, 1, 6, few_tokens)
    assert 0 < world.total("accepted_draft_tokens") < world.total("drafted_tokens")
    assert bool(world.rare_events[invariants.WINDOW_MOVED]) == (
        variant in ("gemma3", "mistral, window")
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_so_do_those_of_published_formats_through_every_kind_of_move(tmp_path, name):
    folder, _ = save_published(tmp_path, name)
    check_against_a_plain_run(folder, ("mixed",), True, 9, 33, 2)

    world = World()
    router = world.add_router()

    def add_worker(role):
        model = load(folder)
        blocks = model.memory_plan.blocks
        worker = world.add_worker(role, device=ModelDevice(model), blocks=blocks, budget=7)
        world.connect()
        return worker

    def generate(num_tokens):
        world.run_until(lambda: all(len(seq.output) >= num_tokens for seq in sequences))

    prefill, first = add_worker("prefill"), add_worker("decode")
    prompts = [random.Random(length).choices(range(2, 301), k=length) for length in (20, 50)]
    sequences = [
        router.submit(prompt, max_tokens=70, logprobs=3, **settings)
        for prompt, settings in zip(prompts, SETTINGS[2:], strict=True)
    ]
    generate(10)
    assert_moved(world, 2)
    second = add_worker("decode")
    prefill.drain()
    first.drain()
    world.run_until(lambda: not first.alive)
    generate(40)
    assert_moved(world, 4)
    second.kill()
    add_worker("mixed")
    world.finish()
    assert (world.total("migrations"), world.total("failovers")) == (2, 2)

    reference = ModelDevice(load(folder))
    for prompt, seq in zip(prompts, sequences, strict=True):
        assert invariants.output(seq) == plain_run(reference, prompt, seq.record.sampling)


def check_against_a_plain_run(
    folder, roles, overlap, blocks, budget, threads, drafts=0, sampling=(), **weights
):
    world, choose = World(), random.Random(budget)
    for role, isa in zip(roles, instruction_sets() * 2, strict=False):
        model = load(folder, threads=threads, kernels=isa, kv_cache_tokens=16 * blocks, **weights)
        device = ModelDevice(model)
        # Window groups need blocks of their own. A small pool still holds only one long sequence.
        groups = cache_groups(device.windows, budget, device.state_blocks)
        smallest = blocks_to_finish(groups, 16 * blocks)
        options = {
            "blocks": model.memory_plan.blocks if blocks == 64 else smallest,
            "budget": budget,
            "overlap": overlap,
            "speculative_tokens": drafts,
        }
        world.add_worker(role, device=device, **options)
    router = world.add_router()
    world.connect()
    stem = choose.choices(range(301), k=70)
    sequences = []
    # With only windows a sequence hardly grows, so it takes more of them to fill a pool.
    num_copies = 1 if None in device.windows else 2
    for _ in range(2):
        for length, settings in [*zip((1, 16, 33, 70), SETTINGS, strict=True)] * num_copies:
            sequences.append(
                router.submit(
                    stem[:length], max_tokens=70, logprobs=3, **settings, **dict(sampling)
                )
            )
        world.finish()

    reference = ModelDevice(load(folder, **weights))
    for seq in sequences:
        expected = plain_run(reference, stem[: seq.record.prompt_len], seq.record.sampling)
        assert invariants.output(seq) == expected
    if not device.state_blocks:
        assert world.total("prefix_cache_hit_tokens") > 0
    elif blocks == 64:  # in the smallest pool, two running sequences leave a checkpoint no room
        assert world.rare_events[invariants.CHECKPOINT_HIT] > 0
    assert (world.total("kv_transfer_bytes") > 0) == (len(roles) == 2)
    if blocks == 64:
        assert world.total("recomputed_tokens") == 0
    elif budget > 1:  # a budget of one runs a sequence at a time
        assert world.total("preemptions") > 0
    return world
