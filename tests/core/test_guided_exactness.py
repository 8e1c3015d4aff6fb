"""The real model and the real grammar, with a fault at every position of the output."""

import pytest

from kvbaton.protocol import messages as m
from kvbaton_router.text.grammars import json_value
from tests.sim import invariants
from tests.sim.devices import ModelDevice, plain_prompt_logprobs, plain_run
from tests.sim.world import World
from tests.support.templates import SCHEMA
from tests.support.tiny_model import EOS, load

PROMPT = list(range(20, 60))
SAMPLING = {
    "max_tokens": 80,
    "seed": 5,
    "temperature": 1.0,
    "logprobs": 2,
    "stop_token_ids": frozenset([EOS]),
    "grammar": f"start: {json_value(SCHEMA)}",
}


def run(tiny, roles, fault=None, when=None, blocks=64):
    world = World()
    for role in roles:
        device = ModelDevice(load(tiny, kv_cache_tokens=16 * blocks))
        world.add_worker(role, device=device, blocks=blocks, budget=16)
    router = world.add_router()
    world.connect()
    if fault:
        world.ambush(when, lambda worker: getattr(worker, fault)(), for_s=600)
    choices = router.submit_choices(PROMPT, 3, prompt_logprobs=True, **SAMPLING)
    world.finish()
    assert not world.ambushes
    results = [(invariants.prompt_logprobs(seq), invariants.output(seq)) for seq in choices]
    return world, results, choices


@pytest.fixture(scope="module")
def expected(tiny):
    world, results, choices = run(tiny, ["prefill", "decode"])
    reference = ModelDevice(load(tiny))
    for seq, (logprobs, output) in zip(choices, results, strict=True):
        assert output == plain_run(reference, PROMPT, seq.record.sampling)
        assert logprobs == plain_prompt_logprobs(reference, PROMPT, seq.record.sampling)
        assert output[-1][0] == EOS
    assert (world.total("kv_transfers"), world.total("recomputed_tokens")) == (3, 0)
    assert len({str(output) for _, output in results}) == 3
    return results


@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_a_fault_at_any_position_changes_nothing(tiny, expected, fault):
    last, moved = len(PROMPT) + max(len(output) for _, output in expected), 0
    for position in [1, 17, *range(len(PROMPT) - 1, last)]:

        def when(message, position=position):
            return isinstance(message, m.Token) and message.position == position

        world, results, _ = run(tiny, ["prefill", "decode", "decode"], fault, when)
        assert results == expected, position
        assert fault == "kill" or world.total("recomputed_tokens") == 0
        moved += world.total("failovers" if fault == "kill" else "migrations") > 0
    assert moved > (last - len(PROMPT)) * 0.7


def test_preemption_changes_nothing(tiny, expected):
    world, results, _ = run(tiny, ["mixed"], blocks=8)
    assert results == expected
    assert world.total("preemptions") > 0
