"""Audits of fleets whose simulated model the tests corrupt: who is blamed, and what is dropped."""

import pytest

from kvbaton.core.destination import Destination
from kvbaton.core.distrust import DistrustedKv
from kvbaton.core.engine import Engine
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.sequence import Sequence
from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol import messages as m
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.audits.auditor import Auditor
from kvbaton_router.supervision.audits.investigation import Investigation, Result
from tests.sim.audited import LONG, SPLIT, audited, results
from tests.sim.catching import catches
from tests.sim.devices import adapter
from tests.sim.scenes import assert_exact, prompt, run, run_on
from tests.sim.tiers import SimTier

FLEETS = [SPLIT, (*SPLIT, "decode")]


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


def assert_right_again(world, router):
    world.run_for(1)
    assert_exact(run(world, router, LONG, max_tokens=8))
    assert router.findings[-1].result is Result.MATCH


# Faults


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


@pytest.mark.parametrize("group", [0, 1, 2], ids=["full", "window", "state"])
def test_an_adapters_bad_kv_of_any_cache_group_is_traced_to_its_peer_and_leaves_the_disk(group):
    model = {"windows": (None, 17), "state_blocks": 2}
    options = {"tier": SimTier(1000), "max_adapters": 1, "adapter_values": 16}
    world, router = audited("mixed", "mixed", "mixed", **model, **options)
    holder, fetcher, _ = world.workers
    run_on(world, router, holder, LONG, adapter=adapter(1))
    world.finish()
    for block, entry in holder.engine.prefix_cache.entries.items():
        if entry.group == group:
            holder.device.memory[block] = [value + 1 for value in holder.device.memory[block]]
    run_on(world, router, fetcher, LONG, adapter=adapter(1))
    world.finish()
    assert "from a peer" in router.findings[-1].kv_path
    assert named(router) == [holder.name]
    world.run_for(1)
    assert not options["tier"].entries
    for worker in world.workers:
        seq = run_on(world, router, worker, LONG, adapter=adapter(1))
        world.finish()
        assert_exact(seq, **model)


def test_bad_kv_from_a_worker_that_has_gone_leaves_the_disk_and_costs_no_other_a_fault():
    disk = SimTier(100)
    world, router = audited("mixed", tier=disk)
    run(world, router, LONG)
    world.run_for(1)
    data, _ = next(iter(disk.entries.values()))
    data[0] += 1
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
