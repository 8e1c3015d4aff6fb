"""Slots, full queues, failing transfers and expected waits, with real engines on virtual time."""

from itertools import pairwise

import pytest

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import Record, Sampling
from kvbaton_router.supervision.phases import AssignmentPhase
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.supervision.state import Worker
from tests.sim.catching import catches
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene


def watch_gaps(*routers):
    """Returns a function that gives a sequence's longest time between two tokens."""

    def longest_gap_s(seq):
        (router,) = (each for each in routers if seq in each.submitted)
        return max(later - earlier for earlier, later in pairwise(router.update_times[seq]))

    return longest_gap_s


def expected_wait_s(router, length=B, **fields):
    age = (router.world.now, "")
    record = Record(age, prompt(length, 99), length, Sampling(max_tokens=5), **fields)
    return router.supervisor.expected_wait_s(record, router.clock)


@pytest.mark.parametrize("placement", Placement)
def test_streams_past_decodes_slots_go_on_where_they_are_and_move_when_one_is_free(placement):
    world, _ = scene("prefill", ("decode", {"max_running": 4}), blocks=400)
    routers = [world.add_router(placement) for _ in range(2)]
    world.connect()
    longest_gap_s = watch_gaps(*routers)
    sequences = [
        routers[i % 2].submit(prompt(5 * B, i), max_tokens=150 if i < 4 else 400) for i in range(7)
    ]
    world.finish()
    assert_exact(*sequences)
    assert max(map(longest_gap_s, sequences)) < 0.25
    assert world.total("recomputed_tokens") == 0
    assert world.total("kv_transfers") == 7 or placement is Placement.ADAPTIVE


def test_a_drain_moves_streams_to_a_worker_whose_slots_have_a_queue():
    world, router = scene("mixed", max_running=4, blocks=400)
    streams = [router.submit(prompt(B, i), max_tokens=1500) for i in range(2)]
    world.run_until(lambda: all(seq.output for seq in streams))
    world.add_worker("mixed", max_running=4, blocks=400)
    world.connect()
    world.workers[0].drain()
    queue = [router.submit(prompt(5, i), max_tokens=30) for i in range(60)]
    router.links["mixed-0"].delay(router, 0.2)  # so that the queue is there first
    world.run_until(lambda: not world.workers[0].alive, within_s=3)
    world.finish()
    assert_exact(*streams, *queue)
    assert world.total("migrations") >= 2


def test_choices_past_most_of_a_workers_slots_go_to_other_workers():
    world, router = scene(*["mixed"] * 4, max_running=8)
    choices = router.submit_choices(prompt(B), 24, max_tokens=20)
    world.run_for(0.1)
    assert [len(worker.engine.sequences) for worker in world.workers] == [6] * 4
    world.finish()
    assert_exact(*choices)


def test_sequences_wait_for_a_full_worker_past_the_worker_timeout():
    world, _ = scene("mixed", max_sequences=2)
    routers = [world.add_router(worker_timeout_s=1) for _ in range(2)]
    world.connect()
    sequences = [routers[i % 2].submit(prompt(5, i), max_tokens=200) for i in range(8)]
    world.run_for(0.1)
    assert [expected_wait_s(router) for router in routers] == [None, None]
    world.finish()
    assert_exact(*sequences)
    assert world.now > 5


def test_hanging_reads_pause_one_request_and_a_probe_finds_their_end():
    world, router = scene("prefill", "decode")
    longest_gap_s, breakers = watch_gaps(router), router.supervisor.fleet.breakers
    world.hold_reads = True
    first = router.submit(prompt(3 * B), max_tokens=20)
    world.run_until(first.record.finish_reason)
    assert longest_gap_s(first) > 10
    later = []
    for number in range(200):
        later.append(router.submit(prompt(3 * B, number + 1), max_tokens=20))
        world.run_for(1)
    assert max(map(longest_gap_s, later)) < 0.1
    assert breakers.open_pairs == [("prefill-0", "decode-1")]
    assert world.total("transfer_breaker_trips") == 1
    assert world.workers[1].engine.state == "ready"
    assert len(world.workers[1].engine.pool.quarantined) <= 3 + 10  # a block for each probe

    world.release_reads()
    world.run_for(30)
    healed = [router.submit(prompt(3 * B, 1000), max_tokens=20)]
    world.finish()
    healed.append(router.submit(prompt(3 * B, 1001), max_tokens=20))
    world.finish()
    assert_exact(first, *later, *healed)
    assert (breakers.open_pairs, world.total("kv_transfers")) == ([], 2)


def test_a_burst_of_hanging_reads_leaves_decode_half_of_its_pool():
    world, router = scene(("prefill", {"blocks": 200, "budget": 500}), "decode")
    longest_gap_s = watch_gaps(router)
    world.hold_reads = True
    sequences = [router.submit(prompt(3 * B, i), max_tokens=20) for i in range(30)]
    world.run_until(lambda: not router.supervisor.sequences, within_s=15)
    assert max(map(longest_gap_s, sequences)) < 11
    world.run_for(100)
    assert world.workers[1].engine.state == "ready"
    assert 32 <= len(world.workers[1].engine.pool.quarantined) < 40  # a block for each probe

    world.hold_reads = False  # the reads that hang never end, but new ones work
    world.workers[0].kill()
    world.add_worker("prefill")
    world.connect()
    sequences.append(router.submit(prompt(3 * B, 99), max_tokens=20))
    world.run_until(sequences[-1].record.finish_reason, within_s=1)
    assert world.total("kv_transfers") == 1
    assert_exact(*sequences)


def test_a_worker_whose_pool_is_mostly_in_quarantine_drains_and_stops():
    world, router = scene("prefill", ("decode", {"blocks": 16}))
    world.hold_reads = True
    sequences = []
    while world.workers[1].alive:
        sequences.append(router.submit(prompt(B + 1, len(sequences)), max_tokens=9))
        world.run_for(10)
        assert world.now < 600
    assert len(world.workers[1].engine.pool.quarantined) > 12
    assert_exact(*sequences[:-1])


@catches(Worker.is_starved_for, "bool(self.status.hung_sources)", "False")
def test_no_request_waits_for_a_worker_whose_blocks_are_in_quarantine():
    world, router = scene("prefill", "decode", blocks=8, budget=4 * B, quarantine_timeout_s=600)
    world.hold_reads = True
    first = router.submit(prompt(4 * B), max_tokens=9)
    world.run_until(lambda: world.workers[1].engine.destination.hung_sources)
    router.cancel(first)
    world.workers[0].kill()
    world.add_worker("prefill")
    world.connect()
    for number in range(1, 4):
        seq = router.submit(prompt(4 * B, number), max_tokens=9)
        world.run_until(seq.record.finish_reason, within_s=1)
        assert_exact(seq)


def test_an_open_breaker_leaves_the_sources_other_pairs_alone():
    world, router = scene("prefill", "decode", "decode")
    fleet = router.supervisor.fleet
    fleet.breakers.trip(fleet.workers["prefill-0"], fleet.workers["decode-1"], router.clock)
    sequences = [router.submit(prompt(3 * B, i), max_tokens=20) for i in range(4)]
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 4)
    assert world.workers[2].engine.counters.kv_transfers == 4


def test_three_failed_reads_in_a_row_open_a_breaker_and_fewer_do_not():
    world, router = scene("prefill", "decode")
    breakers = router.supervisor.fleet.breakers
    for number, fails in enumerate([True, True, False, True, True, True]):
        assert not breakers.open_pairs
        world.fail_reads = fails
        seq = router.submit(prompt(3 * B, number), max_tokens=5)
        world.finish()
        assert_exact(seq)
    assert breakers.open_pairs == [("prefill-0", "decode-1")]


@pytest.mark.parametrize(
    ("options", "length", "max_tokens"),
    [({"budget": B}, 10 * B, 1), ({"max_running": 2}, 5, 50), ({"blocks": 8}, 2 * B, 20)],
    ids=["compute", "slots", "blocks"],
)
def test_the_expected_wait_is_near_the_real_one_whatever_is_short(options, length, max_tokens):
    world, router = scene("mixed", **options)
    for number in range(100):
        router.submit(prompt(length, number), max_tokens=max_tokens)
    world.run_for(4)
    expected_s, sent_at = expected_wait_s(router), world.now
    seq = router.submit(prompt(B, 99), max_tokens=5)
    world.run_until(lambda: seq.assignment and seq.assignment.phase is AssignmentPhase.RUNNING)
    assert expected_s == pytest.approx(world.now - sent_at, rel=0.35)


def test_a_burst_that_has_only_just_come_is_no_reason_to_expect_a_long_wait():
    world, router = scene("mixed", blocks=1000, budget=1000, step_s=lambda _: 1)
    router.submit(prompt(5), max_tokens=9)
    world.run_for(0.1)
    for number in range(200):
        router.submit(prompt(1, number), max_tokens=1)
    world.run_for(0.3)
    assert len(router.supervisor.unstarted) == 200
    assert expected_wait_s(router) < 4


def test_a_queue_behind_one_long_prompt_is_no_reason_to_expect_a_long_wait():
    world, router = scene("mixed", blocks=1000, budget=B, step_s=lambda _: 0.1)
    router.submit_choices(prompt(80 * B), 16, max_tokens=1)
    world.run_for(7)
    assert len(router.supervisor.unstarted) == 15
    assert expected_wait_s(router) < 8


def test_a_request_that_only_a_dead_worker_fits_makes_nobody_else_wait():
    world, router = scene(("mixed", {"blocks": 4}), "mixed")
    world.workers[1].kill()
    router.submit(prompt(20 * B), max_tokens=5)
    world.run_for(100)
    assert expected_wait_s(router) == 0


def test_an_urgent_request_that_started_long_ago_makes_nobody_wait():
    world, router = scene("mixed")
    router.submit(prompt(B), max_tokens=5, priority=-1)
    world.run_for(100)
    router.submit(prompt(B, 1), max_tokens=5)  # with none unstarted, no queue is looked at
    assert expected_wait_s(router) == 0


def test_urgent_requests_that_start_at_once_make_nobody_wait_however_long_they_keep_coming():
    world, router = scene("mixed")
    for number in range(100):
        world.run_for(1)
        router.submit(prompt(B, number), max_tokens=5, priority=-1)
    world.run_until(lambda: all(seq.assignment for seq in router.supervisor.unstarted))
    assert router.supervisor.unstarted
    assert expected_wait_s(router) < 1


def test_a_record_goes_only_to_workers_with_the_features_that_it_needs():
    able = {"features": ("future",)}
    world, router = scene("prefill", "decode", ("prefill", able), ("decode", able))
    sequences = [router.submit(prompt(B, i), max_tokens=9, needs=("future",)) for i in range(4)]
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 4)
    assert [worker.engine.counters.steps > 0 for worker in world.workers] == [0, 0, 1, 1]

    router.links["decode-1"].to_worker([m.Run(999, sequences[0].record)])
    world.run_for(0.1)
    assert world.seen(m.Failed, epoch=999, reason="the worker lacks the feature 'future'")
