"""Audits of sound fleets, through the real router and engines on a simulated model."""

import pytest
from msgspec.structs import replace

from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.supervision.audits import auditor
from kvbaton_router.supervision.audits.investigation import Result
from tests.sim.audited import LONG, SPLIT, audited, results
from tests.sim.devices import adapter
from tests.sim.scenes import prompt, run, run_on


def test_the_share_is_kept_and_an_audit_counts_as_no_request():
    world, router = audited(*SPLIT, audit_rate=0.1)
    for seed in range(200):
        router.submit(prompt(9, seed), max_tokens=3)
    world.finish()
    assert results(router) == {Result.MATCH: pytest.approx(20, abs=1)}
    assert (world.total("prompt_tokens"), world.total("generated_tokens")) == (200 * 9, 200 * 3)


def test_a_reader_gets_no_logprobs_that_it_did_not_ask_for():
    world, router = audited(*SPLIT)
    seq = run(world, router, LONG, max_tokens=4, logprobs=None)
    assert [(token.logprob, token.top) for token in seq.output] == [(None, None)] * 4
    assert seq.record.sampling.logprobs is None
    assert len(seq.trail.scores) == 4
    assert results(router) == {Result.MATCH: 1}


def test_a_sequence_that_fills_the_context_or_has_one_token_or_an_adapter_is_audited():
    world, router = audited(*SPLIT, context=4 * B, max_adapters=1, adapter_values=16)
    run(world, router, prompt(3 * B), max_tokens=B)
    run(world, router, prompt(1), max_tokens=1)
    run(world, router, prompt(B), max_tokens=5, adapter=adapter(1))
    assert results(router) == {Result.MATCH: 3}


def test_it_runs_at_the_lowest_priority_on_another_host_and_leaves_no_kv():
    world, router = audited("mixed", "mixed", "mixed")
    for worker, node in zip(router.supervisor.fleet.workers.values(), "aab", strict=True):
        worker.hello = replace(worker.hello, node=node)
    run_on(world, router, next(w for w in world.workers if node_of(router, w) == "a"), LONG)
    world.finish()
    checker, audit = [each for each in world.trace if isinstance(each[1], m.Run)][-1]
    assert node_of(router, checker) == "b"
    assert audit.record.priority == MAX_PRIORITY
    assert not checker.engine.prefix_cache.entries


def node_of(router, worker):
    return router.supervisor.fleet.workers[worker.name].hello.node


@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_an_audit_outlives_its_worker(fault):
    world, router = audited("mixed", "mixed")

    def is_audit(message):
        return isinstance(message, m.Run) and message.record.is_audit

    world.ambush(is_audit, lambda worker: getattr(worker, fault)(), for_s=5)
    run(world, router, LONG)
    assert not world.ambushes
    assert results(router) == {Result.MATCH: 1}


def test_it_is_skipped_for_inexact_workers_a_request_with_no_token_and_a_full_queue():
    inexact = tuple(each for each in FEATURES if each != Feature.AUDITS)
    world, router = audited("prefill", ("decode", {"features": inexact}))
    run(world, router, LONG)
    router.cancel(router.submit(LONG, max_tokens=2))
    assert results(router) == {Result.SKIPPED: 2}

    world, router = audited("mixed", max_running=1)
    for seed in range(auditor.MAX_OPEN + 5):
        router.submit(prompt(3, seed), max_tokens=2)
    world.finish()
    assert results(router) == {Result.SKIPPED: 5, Result.MATCH: auditor.MAX_OPEN}


def test_audits_preempt_no_request_and_do_not_fill_a_busy_workers_queue():
    world, router = audited("mixed", max_running=2)
    engine, num_audits = world.workers[0].engine, []
    for number in range(40):
        router.submit(prompt(50, number), max_tokens=50)
        world.run_for(0.3)
        num_audits.append(sum(seq.record.is_audit for seq in engine.sequences.values()))
    world.finish()
    assert results(router) == {Result.MATCH: 40}
    assert max(num_audits) <= 2
    assert all(message.epoch not in request_epochs(world) for message in world.seen(m.Preempted))


def request_epochs(world):
    return {each.epoch for each in world.seen(m.Run) if not each.record.is_audit}
