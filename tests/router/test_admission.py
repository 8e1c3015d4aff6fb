"""Admission by a request's own room and memory, in front of simulated workers."""

import asyncio
import dataclasses
from types import SimpleNamespace

import pytest

from kvbaton.protocol.features import Feature
from kvbaton_router.api import admission as module
from kvbaton_router.api.catalog import Target
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.spec.types import Scheduling
from kvbaton_router.tenants import limits
from kvbaton_router.tenants.file import Tenant
from tests.router.rig import CHAT, pool_of, spec_of
from tests.sim.scenes import prompt, scene
from tests.support.templates import HELLO, JSON_FORMAT, served

SETTINGS = SimpleNamespace(initial_workers=1, max_sequences=4096, max_queue_wait_s=60)
ANYONE = Tenant("")


@pytest.fixture(scope="module")
def model(tiny):
    return served(tiny)


def admission_of(router, **settings):
    pools = [pool_of(None, router.supervisor)]
    return module.Admission(pools, SimpleNamespace(**vars(SETTINGS) | settings))


def admit(admission, model, tenant=ANYONE, priority=0, is_takeover=False, **fields):
    async def on_loop():
        ticket = admission.enter(tenant, is_takeover=is_takeover)
        scheduling = Scheduling(priority=priority, tenant=tenant.name, weight=tenant.weight)
        spec = spec_of(CHAT, model, messages=HELLO, **fields)
        spec = dataclasses.replace(spec, scheduling=scheduling)
        try:
            admission.admit(ticket, spec, Target("tiny", admission._pools[0]))
        except ApiError:
            ticket.leave()
            raise
        return ticket

    return asyncio.run(on_loop())


def refusal(action, *arguments, **fields):
    with pytest.raises(ApiError) as caught:
        action(*arguments, **fields)
    return caught.value.status, caught.value.code


def test_a_worker_that_another_router_has_filled_gives_429(model):
    world, other = scene("mixed", blocks=512, max_sequences=2)
    admission = admission_of(world.add_router())
    world.connect()
    other.submit_choices(prompt(5), 2, max_tokens=50)
    world.run_for(0.1)
    assert refusal(admit, admission, model) == (429, "overloaded")
    world.finish()
    admit(admission, model)


def test_a_grammar_that_released_workers_would_mask_otherwise_waits_for_an_upgrade(model):
    model = dataclasses.replace(model, grammar_needs=(Feature.WHOLE_TOKENIZER,))
    world, router = scene("mixed", blocks=512, features=())
    admission = admission_of(router)
    admit(admission, model)
    assert refusal(admit, admission, model, response_format=JSON_FORMAT) == (503, "unavailable")
    world.add_worker("mixed", blocks=512)
    world.connect()
    admit(admission, model, response_format=JSON_FORMAT)


def test_a_reply_grows_past_its_reservation_up_to_its_own_limit_and_the_routers(model, monkeypatch):
    admission = admission_of(scene("mixed", blocks=512)[1])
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


def test_at_the_limit_of_sequences_the_heaviest_tenant_and_the_lowest_priority_stop_first(model):
    _, router = scene("mixed", blocks=512)
    admission = admission_of(router, max_sequences=8)
    for _ in range(8):
        router.submit(prompt(5), max_tokens=50, tenant="heavy")
    assert refusal(admit, admission, model, Tenant("heavy")) == (429, "overloaded")
    assert refusal(admit, admission, model, Tenant("light"), priority=1) == (429, "overloaded")
    admit(admission, model, Tenant("light"))
    admit(admission, model, Tenant("heavy"), priority=-1)
    router.submit_choices(prompt(5), 2, max_tokens=50, tenant="light")
    assert refusal(admit, admission, model, Tenant("third")) == (429, "overloaded")


def test_a_worker_whose_queue_another_routers_tenant_has_filled_takes_a_light_one(model):
    world, other = scene("mixed", blocks=512, max_sequences=16, max_running=2)
    router = world.add_router()
    world.connect()
    other.submit_choices(prompt(5), 16, max_tokens=500, tenant="heavy")
    world.run_for(0.1)
    assert refusal(admit, admission_of(other), model, Tenant("heavy")) == (429, "overloaded")
    admit(admission_of(router), model, Tenant("light"))
    light = router.submit(prompt(5), max_tokens=2, tenant="light")
    world.run_for(0.3)
    assert light.num_generated == 2


@pytest.mark.parametrize("limit", ["max_open_requests", "tokens_per_minute"])
def test_a_takeover_counts_against_its_tenants_limit_and_is_not_refused_for_it(model, limit):
    admission = admission_of(scene("mixed", blocks=512)[1])
    tenant = Tenant("a", **{limit: 1})
    admit(admission, model, tenant, is_takeover=True)
    assert refusal(admit, admission, model, tenant) == (429, "rate_limit_exceeded")
    admit(admission, model, tenant, is_takeover=True)


def test_a_tenants_tokens_refill_evenly_and_an_overdraft_is_paid_back(model, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: now[0]))
    admission = admission_of(scene("mixed", blocks=512)[1])
    tenant = Tenant("a", tokens_per_minute=60)
    prompt_len = len(spec_of(CHAT, model, messages=HELLO).prompts[0].token_ids)
    ticket = admit(admission, model, tenant)
    assert ticket.headers()["x-ratelimit-remaining-tokens"] == str(60 - prompt_len)
    ticket.count_tokens(100)
    with pytest.raises(ApiError, match="60 tokens a minute") as caught:
        admit(admission, model, tenant)
    wait_s = 40 + 2 * prompt_len
    assert caught.value.headers == {
        "x-ratelimit-limit-tokens": "60",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": f"{100 + prompt_len}s",
        "Retry-After": str(wait_s),
    }
    admit(admission, model, Tenant("b", tokens_per_minute=1))  # a full bucket takes any prompt
    now[0] = wait_s - 0.5
    assert refusal(admit, admission, model, tenant) == (429, "rate_limit_exceeded")
    now[0] = wait_s
    admit(admission, model, tenant)


def test_an_open_stream_does_not_refill_the_bucket_at_a_limit_that_was_lowered(model):
    admission = admission_of(scene("mixed", blocks=512)[1])
    ticket = admit(admission, model, Tenant("a", tokens_per_minute=10**12))
    lowered = Tenant("a", tokens_per_minute=1000)
    admit(admission, model, lowered).count_tokens(5000)
    ticket.count_tokens(1)
    assert refusal(admit, admission, model, lowered) == (429, "rate_limit_exceeded")


def test_one_tenants_bodies_and_open_requests_leave_room_for_anothers():
    admission = admission_of(scene("mixed")[1], max_sequences=16)
    tickets = [admission.enter(Tenant("heavy")) for _ in range(20)]
    tickets[0].count_body_bytes(256 << 20)
    assert refusal(admission.enter, Tenant("heavy")) == (429, "overloaded")
    assert refusal(tickets[1].count_body_bytes, 1 << 20) == (429, "overloaded")
    admission.enter(Tenant("light")).count_body_bytes(1 << 20)


def test_a_malformed_priority_is_ignored_as_in_the_first_release(model):
    assert spec_of(CHAT, model, messages=HELLO, service_tier=3, priority="high").prompts
