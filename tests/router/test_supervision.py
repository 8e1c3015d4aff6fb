"""Failover, drain and placement, with real engines on virtual time."""

import itertools

import pytest

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.placement import Placement
from tests.sim.devices import VOCAB
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene

SAMPLED = {"temperature": 1.0, "seed": 5, "presence_penalty": 0.5}
FAULTS = {
    "kill": lambda worker: worker.kill(),
    "freeze": lambda worker: worker.freeze(),
    "drain": lambda worker: worker.drain(),
    "partition": lambda worker: [link.partition() for link in worker.links.values()],
    "reset": lambda worker: [link.close() for link in worker.links.values()],
}


@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_after_any_message_changes_nothing(fault, victim):
    for messages in itertools.count():
        world, router = scene("prefill", "decode", "decode", budget=B)
        world.trace.clear()
        neighbour = router.submit(prompt(3), max_tokens=12, **SAMPLED)
        seq = router.submit(prompt(2 * B + 3), max_tokens=12, **SAMPLED)
        world.run_until(
            lambda w=world, n=messages, s=seq: len(w.trace) >= n or not s.num_tokens_left
        )
        if not seq.num_tokens_left:
            break
        FAULTS[fault](world.workers[victim])
        world.run_until(lambda router=router: not router.supervisor.sequences, within_s=5)
        assert_exact(seq, neighbour)
        world.workers[victim].thaw()
        world.assert_clean(within_s=11)
        if fault == "drain":
            assert not world.workers[victim].alive
            assert world.total("recomputed_tokens") == 0
    assert_moved(world, 2)


@pytest.mark.parametrize("length", [B, 60 * B])
def test_a_drain_moves_streams_while_they_decode(length):
    world, router = scene("mixed", blocks=200, budget=500)
    sequences = [router.submit(prompt(length, i), max_tokens=200) for i in range(2)]
    world.run_until(lambda: all(seq.output for seq in sequences))
    world.add_worker("decode", blocks=200)
    world.connect()
    world.hold_reads = True
    world.workers[0].drain()
    world.workers[0].drain()
    before = len(sequences[0].output)
    world.run_for(0.5)
    assert len(sequences[0].output) > before + 20
    world.release_reads()
    world.run_until(lambda: not world.workers[0].alive, within_s=0.3)
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 2)
    assert (world.total("migrations"), world.total("failovers")) == (2, 0)


def test_a_moving_stream_waits_for_one_step_of_a_busy_destination_at_most():
    world, router = scene("mixed", "mixed")
    seq, other = (router.submit(prompt(B, i), max_tokens=60) for i in range(2))
    world.run_until(lambda: seq.output and other.output)
    (source,) = [worker for worker in world.workers if worker.hello is seq.assignment.worker.hello]
    source.drain()
    world.run_until(lambda: world.seen(m.Resume))
    moved_at, ahead = len(seq.output), len(other.output)
    world.run_until(lambda: len(seq.output) > moved_at)
    assert len(other.output) - ahead <= 2  # the step in flight, and the one that they share
    world.finish()
    assert_exact(seq, other)
    assert_moved(world, 1)


@pytest.mark.parametrize("peer", ["none", "too small", "full", "draining", "foreign"])
def test_with_no_peer_that_has_room_a_drain_finishes_in_place(peer):
    world, router = scene("mixed", blocks=20)
    seq = router.submit(prompt(8 * B), max_tokens=2 * B)
    world.run_until(lambda: seq.output)
    if peer != "none":
        blocks = 9 if peer == "too small" else 20
        world.add_worker("mixed", blocks=blocks, weights=int(peer == "foreign"))
        world.connect()
    if peer in ("full", "draining"):
        other = router.submit(prompt(13 * B), max_tokens=5 * B)
        world.run_until(lambda: world.workers[1].engine.pool.num_used)
        if peer == "draining":
            world.workers[1].drain()
    world.workers[0].drain()
    world.finish()
    assert_exact(seq, *([other] if peer in ("full", "draining") else []))
    world.run_until(lambda: world.workers[0].engine.state == "stopped", within_s=0.2)
    assert world.total("migrations") + world.total("preemptions") + world.total("failovers") == 0


def test_a_draining_source_stays_until_its_kv_has_been_read():
    world, router = scene("prefill", "decode")
    world.hold_reads = True
    seq = router.submit(prompt(2 * B), max_tokens=9)
    world.run_until(lambda: seq.output)
    world.workers[0].drain()
    world.run_for(5)
    assert world.workers[0].alive
    world.release_reads()
    world.finish()
    assert not world.workers[0].alive
    assert_exact(seq)
    assert_moved(world, 1)


def test_streams_wait_for_a_worker_with_their_fingerprint_and_then_fail():
    world, router = scene("mixed")
    saved = router.submit(prompt(B), max_tokens=50)
    world.run_until(lambda: saved.output)
    world.workers[0].kill()
    world.add_worker("mixed", weights=1)
    world.run_for(100)
    world.add_worker("decode")
    world.finish()
    assert_exact(saved)
    assert world.total("failovers") == 1

    lost = router.submit(prompt(B), max_tokens=50)
    world.run_until(lambda: lost.output)
    for worker in world.workers:
        worker.kill()
    world.run_for(119)
    assert not lost.failure
    world.finish(within_s=2)
    assert lost.failure.code == "no_worker"


@pytest.mark.parametrize("n", [1, 2, 9])
def test_a_request_that_crashes_workers_is_failed_after_three_and_harms_no_other(n):
    world, router = scene(*["mixed"] * 4, fatal_token=VOCAB - 1)
    others = [router.submit(prompt(B, i), max_tokens=60, **SAMPLED) for i in range(12)]
    fatal = router.submit_choices([*prompt(3 * B), VOCAB - 1], n, max_tokens=5)
    world.finish()
    assert {seq.failure.code for seq in fatal} == {"worker_crash"}
    assert sum(worker.alive for worker in world.workers) == 1
    assert_exact(*others)


def test_a_stream_that_makes_progress_outlives_any_number_of_crashes():
    world, router = scene("mixed")
    seq = router.submit(prompt(B), max_tokens=30)
    for count in range(1, 11):
        world.run_until(lambda count=count: len(seq.output) >= 2 * count)
        world.workers[-1].kill()
        world.add_worker("mixed")
    world.finish()
    assert_exact(seq)
    assert world.total("failovers") == 10


def test_workers_with_different_fingerprints_are_never_paired():
    world, router = scene("prefill", ("decode", {"weights": 1}))
    alone = router.submit(prompt(B), max_tokens=5)
    world.finish()
    assert not world.seen(m.Receive)
    world.add_worker("decode")
    world.add_worker("prefill", weights=1)
    world.connect()
    sequences = [router.submit(prompt(B, i), max_tokens=5) for i in range(1, 7)]
    world.finish()
    assert_exact(alone, *sequences)
    assert {seq.fingerprint.weights for seq in sequences} == {"0", "1"}
    assert_moved(world, 6)


def test_a_stream_on_prefill_moves_to_a_decode_worker_that_turns_up():
    world, router = scene("prefill")
    seq = router.submit(prompt(B), max_tokens=100)
    world.run_until(lambda: len(seq.output) > 5)
    world.add_worker("decode")
    world.finish()
    assert_exact(seq)
    assert_moved(world, 1)


def test_routers_share_workers_and_a_dead_one_leaves_nothing_behind():
    world, first = scene("prefill", "decode")
    second = world.add_router()
    world.connect()
    doomed, seq = (r.submit(prompt(B, i), max_tokens=60) for i, r in enumerate((first, second)))
    world.run_until(lambda: len(doomed.output) > 5 and len(seq.output) > 5)
    first.kill()
    world.finish()
    assert_exact(seq)
    assert_moved(world, 2)
    assert world.total("computed_tokens") < 2 * (B + 40) + 20


def test_a_destination_with_room_comes_before_one_with_fewer_sequences():
    world, router = scene(("prefill", {"blocks": 400, "budget": 500}), "decode", "decode")
    running = [router.submit(prompt(40 * B), max_tokens=20 * B)]
    world.run_until(lambda: len(running[0].output) > 3)
    running.append(router.submit(prompt(B), max_tokens=20 * B))
    world.run_until(lambda: len(running[1].output) > 3)
    seq = router.submit(prompt(30 * B), max_tokens=5)
    world.run_until(lambda: not seq.num_tokens_left, within_s=1)
    world.finish()
    assert_exact(seq, *running)
    assert_moved(world, 3)


def test_load_is_spread_and_adaptive_splits_only_long_prompts():
    world, _ = scene("prefill", "prefill", "decode", "decode")
    router = world.add_router(Placement.ADAPTIVE)
    world.connect()
    sequences = [router.submit(prompt(n, i), max_tokens=40) for i in range(4) for n in (10, 100)]
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 4)
    assert [w.engine.counters.computed_tokens for w in world.workers[:2]] == [200, 200]
    assert [w.engine.counters.kv_transfers for w in world.workers[2:]] == [2, 2]


def test_the_choices_of_a_prompt_count_it_once_as_usage_does():
    world, router = scene("mixed")
    router.submit_choices(prompt(100), 4, max_tokens=2)
    world.finish()
    assert (world.total("prompt_tokens"), world.total("cached_prompt_tokens")) == (100, 0)
