"""Audits through the real router and engines, on a simulated model that tests can corrupt."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kvbaton.core.destination import Destination
from kvbaton.core.distrust import DistrustedKv
from kvbaton.core.engine import Engine
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.sequence import Sequence
from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.supervision.audits import auditor
from kvbaton_router.supervision.audits.auditor import Auditor
from kvbaton_router.supervision.audits.investigation import Investigation, Result
from tests.sim.catching import catches
from tests.sim.devices import adapter
from tests.sim.scenes import assert_exact, prompt, run, run_on, scene
from tests.sim.tiers import SimTier

LONG = prompt(10 * B + 5)
SPLIT = ("prefill", "decode")


def audited(*roles, audit_rate=1, **options):
    world, router = scene(*roles, audit_rate=audit_rate, **{"blocks": 200} | options)
    world.run_for(1)  # for the known answers
    return world, router


def corrupt_cached_block(worker, index=3):
    block = list(worker.engine.prefix_cache.entries)[index]
    worker.device.memory[block][5] += 1


def corrupt_next_read(worker):
    write = worker.device.write

    def write_wrongly(block, data):
        worker.device.write = write
        write(block, [data[0] + 1, *data[1:]])

    worker.device.write = write_wrongly


def corrupt_weights(worker):
    worker.device.weights += 7


def named(router):
    """Returns the workers that the last audit has proven to be at fault."""
    finding = router.findings[-1]
    assert finding.result is Result.MISMATCH
    assert finding.is_proven, finding
    return [suspect.id for suspect in finding.suspects]


def results(router):
    return Counter(finding.result for finding in router.findings)


def assert_right_again(world, router):
    world.run_for(1)
    assert_exact(run(world, router, LONG, max_tokens=8))
    assert router.findings[-1].result is Result.MATCH


# Sound fleets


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


# Faults

FLEETS = [SPLIT, (*SPLIT, "decode")]


@pytest.mark.parametrize("roles", FLEETS)
def test_a_value_corrupted_in_a_handoff_is_traced_to_its_destination(roles):
    world, router = audited(*roles)
    for worker in world.workers:
        corrupt_next_read(worker)
    seq = run(world, router, LONG, max_tokens=8)
    assert named(router) == [seq.last_worker_id]
    path = f"prefill-0 (0 tokens cached), handoff to {seq.last_worker_id}"
    assert router.findings[-1].kv_path == path
    world.run_for(0.1)
    has_cache = {each.name for each in world.workers if each.engine.prefix_cache.entries}
    assert has_cache == {"prefill-0"}


@pytest.mark.parametrize("roles", [("mixed",), *FLEETS])
def test_a_corrupted_cached_block_is_traced_to_its_worker_and_dropped(roles):
    world, router = audited(*roles)
    run(world, router, LONG)
    corrupt_cached_block(world.workers[0])
    run(world, router, LONG, max_tokens=8)
    assert named(router) == [world.workers[0].name]
    assert_right_again(world, router)
    assert world.workers[0].engine.state is State.READY


@catches(Sequence.reusable_hashes, "if self.record.is_audit:", "if False:")
def test_an_audit_does_not_use_the_cache_that_it_checks():
    world, router = audited("mixed")
    run(world, router, LONG)
    corrupt_cached_block(world.workers[0])
    run(world, router, LONG)
    assert named(router) == ["mixed-0"]


@catches(DistrustedKv._is_in_doubt, " or not undropped.isdisjoint(origins)", "")
def test_a_block_that_was_bad_on_a_peer_is_traced_to_that_peer_and_its_copies_go():
    world, router = audited("mixed", "mixed", "mixed")
    holder, fetcher, _ = world.workers
    for worker, tokens in ((holder, LONG), (fetcher, prompt(5 * B))):
        run_on(world, router, worker, tokens)
        world.finish()
    corrupt_cached_block(holder)
    run_on(world, router, fetcher, LONG)
    world.finish()
    assert named(router) == [holder.name]
    assert router.findings[-1].kv_path == "mixed-1 (160 tokens cached, 160 from a peer)"
    world.run_for(0.1)
    assert len(fetcher.engine.prefix_cache.entries) == 5  # its own
    assert_right_again(world, router)


def test_a_value_corrupted_in_a_fetch_is_traced_to_the_fetcher():
    world, router = audited("mixed", "mixed")
    holder, fetcher = world.workers
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_next_read(fetcher)
    run_on(world, router, fetcher, LONG)
    world.finish()
    assert named(router) == [fetcher.name]


def test_bad_kv_from_a_worker_that_has_gone_leaves_the_disk_and_costs_no_other_a_fault():
    disk = SimTier(100)
    world, router = audited("mixed", tier=disk)
    run(world, router, LONG)
    world.run_for(1)
    data, _ = next(iter(disk.entries.values()))
    data[0][0] += 1
    world.workers[0].kill()
    loader = world.add_worker(blocks=200, tier=disk)
    run(world, router, LONG)
    assert router.findings[-1].at_fault == "one of mixed-1, mixed-0"
    assert_right_again(world, router)
    assert loader.engine.num_audit_faults == 0


@pytest.mark.parametrize("roles", [("mixed",), *FLEETS])
@pytest.mark.parametrize("index", [0, -1])
def test_corrupted_weights_are_traced_to_their_worker_which_is_drained_the_second_time(
    roles, index
):
    world, router = audited(*roles)
    culprit = world.workers[index]
    corrupt_weights(culprit)
    for seed in range(2):
        assert culprit.engine.state is State.READY
        run(world, router, prompt(3 * B, seed), max_tokens=8)
        assert named(router) == [culprit.name]
        world.run_for(1)
    assert not culprit.alive
    assert [each.engine.num_audit_faults for each in world.workers if each.alive] == [0] * (
        len(roles) - 1
    )


@catches(Investigation._explain, " and _hello_of(third).id not in self._involved", "")
def test_a_worker_with_bad_weights_cannot_outvote_its_only_peer():
    world, router = audited("mixed", "mixed")
    corrupt_weights(world.workers[0])
    run_on(world, router, world.workers[0], LONG)
    world.finish()
    assert named(router) == ["mixed-0"]


def test_several_audits_of_one_fault_count_once_on_any_router():
    world, router = audited("mixed", "mixed")
    routers = [router, world.add_router(audit_rate=1)]
    world.run_for(1)
    holder = world.workers[0]
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_cached_block(holder)
    for each in routers * 2:
        run_on(world, each, holder, LONG)
    world.finish()
    world.run_for(1)
    assert [results(each)[Result.MISMATCH] for each in routers] == [2, 2]
    assert holder.engine.num_audit_faults == 1


@catches(DistrustedKv.drop, "self._scheduler.evict(seq)", "pass")
def test_a_running_sequence_does_not_bring_dropped_kv_back():
    world, router = audited("mixed", "mixed")
    holder = world.workers[0]
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_cached_block(holder)
    running = run_on(world, router, holder, LONG, max_tokens=20 * B)
    run_on(world, router, holder, LONG)
    world.run_until(lambda: not running.num_tokens_left)
    assert holder.engine.num_audit_faults == 1
    assert holder.engine.counters.recomputed_tokens > len(LONG)


# Faults that cross other work


def set_rate(router, rate):
    router.supervisor.auditor._rate = rate


def distrust(router, origin):
    for worker in router.supervisor.fleet.workers.values():
        router.supervisor._outbox.send(worker, m.Distrust(origin, is_proven=True))
    router.act()


def faults(world):
    return [worker.engine.num_audit_faults for worker in world.workers]


@catches(Engine._on_resume, "if resume.reports_origins and", "if False and")
def test_bad_kv_that_a_destination_had_cached_is_traced_to_where_it_came_from():
    world, router = audited("prefill", "prefill", "decode")
    good, bad, _ = world.workers
    set_rate(router, 0)
    for worker in (good, bad):
        run_on(world, router, worker, LONG, max_tokens=1)
        world.finish()
    corrupt_cached_block(bad)
    for worker, rate in ((bad, 0), (good, 1)):
        set_rate(router, rate)
        run_on(world, router, worker, LONG, max_tokens=8)
        world.finish()
    assert named(router) == [bad.name]


@catches(Investigation._trace_bad_kv, "if dropped := sorted(", "if dropped := not True and sorted(")
def test_a_fault_that_was_found_already_is_not_held_against_a_worker_that_had_copied_it():
    world, router = audited("mixed", "mixed", "mixed")
    holder, fetcher, _ = world.workers
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_cached_block(holder)
    run_on(world, router, fetcher, LONG, max_tokens=300)
    run_on(world, router, holder, LONG)
    world.run_until(lambda: holder.engine.num_audit_faults)
    run_on(world, router, holder, LONG)  # so that its cache is right again
    world.finish()
    assert results(router)[Result.MISMATCH] == 2
    assert faults(world) == [1, 0, 0]
    assert fetcher.engine.status().cache_generation == 0


@catches(Engine._drop_distrusted_kv, "list(self.sequences.values())", "[]")
def test_a_worker_that_leaves_for_its_faults_passes_on_no_kv():
    world, router = audited("mixed", "mixed", tier=SimTier(1000))
    culprit = world.workers[0]
    corrupt_weights(culprit)
    run_on(world, router, culprit, prompt(40, 1))
    world.finish()
    world.run_for(1)
    set_rate(router, 0)
    run_on(world, router, culprit, LONG, max_tokens=400)
    set_rate(router, 1)
    run_on(world, router, culprit, prompt(40, 2))
    world.finish(clean_within_s=2)
    assert not culprit.alive
    assert_right_again(world, router)


@catches(Prefetcher.on_loaded, " and self._trust.accepts(loaded.origins)", "")
def test_kv_is_refused_from_a_holder_that_has_yet_to_drop_it():
    world, router = audited(("mixed", {"step_s": lambda _: 0.5}), "mixed", audit_rate=0)
    holder, fetcher = world.workers
    run_on(world, router, holder, LONG)
    world.finish(clean_within_s=2)
    corrupt_cached_block(holder)
    run_on(world, router, holder, prompt(5), max_tokens=10)
    world.run_for(0.05)
    distrust(router, holder.name)
    world.run_for(0.02)
    seq = run_on(world, router, fetcher, LONG)
    world.finish(clean_within_s=2)
    assert world.seen(f.FetchEnded, commit=True)
    assert_exact(seq)


@catches(Destination.on_resume, "if not self._trust.accepts(origins):", "if False:")
def test_kv_is_refused_from_a_handoff_whose_commit_has_crossed_the_distrust():
    world, router = audited(*SPLIT, audit_rate=0)
    run(world, router, LONG, max_tokens=1)
    corrupt_cached_block(world.workers[0])
    world.ambush(
        lambda each: isinstance(each, m.Commit), lambda _: distrust(router, "prefill-0"), 5
    )
    run(world, router, LONG, max_tokens=8)
    assert world.seen(m.Resume, commit=True)
    assert_exact(run(world, router, LONG, max_tokens=8))


@catches(Auditor.on_worker, "self._outbox.send(worker, distrust)", "pass")
def test_a_worker_that_was_cut_off_hears_of_the_fault_when_it_is_back():
    world, router = audited("mixed", "mixed", "mixed")
    holder, fetcher, _ = world.workers
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_cached_block(holder)
    set_rate(router, 0)
    run_on(world, router, fetcher, LONG)
    world.finish()
    set_rate(router, 1)
    fetcher.freeze()
    world.run_for(5)
    run_on(world, router, holder, LONG)
    world.finish()
    fetcher.thaw()
    world.run_for(2)
    assert not fetcher.engine.prefix_cache.entries


def test_many_audits_of_one_fault_cost_other_streams_one_recompute():
    world, router = audited("mixed", "mixed", blocks=600)
    holder = world.workers[0]
    run_on(world, router, holder, LONG)
    world.finish()
    corrupt_cached_block(holder)
    bystander = run_on(world, router, holder, prompt(600), max_tokens=900)
    world.run_for(1)
    for _ in range(12):
        run_on(world, router, holder, LONG)
    world.finish()
    assert results(router)[Result.MISMATCH] == 12
    assert len(bystander.trail.legs) == 2
    assert faults(world) == [1, 0]


def test_a_new_router_does_not_learn_a_known_answer_from_weights_that_have_gone_bad():
    world, router = audited("mixed")
    router.kill()
    corrupt_weights(world.workers[0])
    router = world.add_router(audit_rate=1)
    world.run_for(1)
    run(world, router, LONG)
    assert named(router) == ["mixed-0"]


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


@pytest.mark.parametrize("seed", range(40))
def test_under_load_only_the_culprit_is_ever_at_fault_and_the_fleet_ends_right(seed):
    roles = [("mixed",) * 3, (*SPLIT, *SPLIT), SPLIT][seed % 3]
    world, router = audited(*roles, seed=seed, tier=SimTier(1000) if seed % 2 else None)
    choose = world.random
    culprit = choose.choice(world.workers)
    stems = [prompt(12 * B, number) for number in range(3)]

    def submit():
        router.submit(choose.choice(stems)[: choose.randrange(70, 12 * B)], max_tokens=8)

    def corrupt():
        if culprit.engine.prefix_cache.entries and seed % 4 < 2:
            corrupt_cached_block(culprit, index=0)
        else:
            corrupt_weights(culprit)

    for _ in range(30):
        world.after(choose.uniform(0, 6), submit)
    world.after(choose.uniform(1, 3), corrupt)
    world.run_for(6)
    world.finish(clean_within_s=2)
    culprit.kill()
    innocents = [worker for worker in world.workers if worker is not culprit]
    assert [worker.engine.num_audit_faults for worker in innocents] == [0] * len(innocents)
    for tokens in stems:
        run(world, router, tokens, max_tokens=8)  # an audit may still find what no request used
        world.run_for(1)
        assert_exact(run(world, router, tokens, max_tokens=8))
