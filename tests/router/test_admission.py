"""Admission by a request's own room and memory, in front of simulated workers."""

import asyncio
import dataclasses
from types import SimpleNamespace

import pytest

from kvbaton.protocol.features import Feature
from kvbaton_router.api import admission as module
from kvbaton_router.api.errors import ApiError
from kvbaton_router.supervision.clock import FleetClock
from tests.router.rig import CHAT, spec_of
from tests.sim.scenes import prompt, scene
from tests.support.templates import HELLO, JSON_FORMAT, served

SETTINGS = SimpleNamespace(initial_workers=1, max_sequences=4096, max_queue_wait_s=60)


@pytest.fixture(scope="module")
def model(tiny):
    return served(tiny)


def admit(admission, model, **fields):
    async def on_loop():
        ticket = admission.enter()
        admission.admit(ticket, spec_of(CHAT, model, messages=HELLO, **fields))
        return ticket

    return asyncio.run(on_loop())


def refusal(action, *arguments, **fields):
    with pytest.raises(ApiError) as caught:
        action(*arguments, **fields)
    return caught.value.status, caught.value.code


def test_a_worker_that_another_router_has_filled_gives_429(model):
    world, other = scene("mixed", blocks=512, max_sequences=2)
    admission = module.Admission(world.add_router().supervisor, FleetClock(), SETTINGS)
    world.connect()
    other.submit_choices(prompt(5), 2, max_tokens=50)
    world.run_for(0.1)
    assert refusal(admit, admission, model) == (429, "overloaded")
    world.finish()
    admit(admission, model)


def test_a_grammar_that_released_workers_would_mask_otherwise_waits_for_an_upgrade(model):
    model = dataclasses.replace(model, grammar_needs=(Feature.WHOLE_TOKENIZER,))
    world, router = scene("mixed", blocks=512, features=())
    admission = module.Admission(router.supervisor, FleetClock(), SETTINGS)
    admit(admission, model)
    assert refusal(admit, admission, model, response_format=JSON_FORMAT) == (503, "unavailable")
    world.add_worker("mixed", blocks=512)
    world.connect()
    admit(admission, model, response_format=JSON_FORMAT)


def test_a_reply_grows_past_its_reservation_up_to_its_own_limit_and_the_routers(model, monkeypatch):
    admission = module.Admission(scene("mixed", blocks=512)[1].supervisor, FleetClock(), SETTINGS)
    first, second = (admit(admission, model, n=8, logprobs=True, top_logprobs=20) for _ in range(2))
    reserved = admission.reply_bytes
    first.count_tokens(8 * 1024)
    assert admission.reply_bytes == reserved
    first.count_tokens(149_000)
    assert admission.reply_bytes > 512 << 20
    assert refusal(first.count_tokens, 2000) == (400, "reply_too_large")

    monkeypatch.setattr(module, "_MAX_ALL_REPLY_BYTES", 512 << 20)
    second.count_tokens(8 * 1024)
    assert refusal(second.count_tokens, 1) == (429, "overloaded")
    first.leave()
    second.count_tokens(1)
    second.leave()
    assert admission.reply_bytes == 0
