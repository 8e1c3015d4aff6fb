"""The handoff between two engines, on every path. The simulator checks each event's invariants."""

import msgspec
import pytest
import torch

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import Record, Sampling
from kvbaton_router.supervision.phases import HandoffPhase
from tests.sim.nodes import fingerprint
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene


def test_reads_overlap_the_prompt_and_the_first_token_does_not_wait_for_them():
    world, router = scene("prefill", "decode", budget=B)
    seq = router.submit(prompt(20 * B), max_tokens=5)
    world.run_until(lambda: world.workers[1].reads)
    assert world.total("computed_tokens") < 3 * B
    world.hold_reads = True
    world.run_until(lambda: seq.output)
    world.run_for(1)
    assert len(seq.output) == 1
    world.release_reads()
    world.finish()
    assert_exact(seq)
    assert_moved(world, 1)
    assert [worker.engine.counters.computed_tokens for worker in world.workers] == [20 * B, 4]


def test_transfers_that_end_in_reverse_order_reach_their_own_sequences():
    world, router = scene("prefill", "decode")
    world.hold_reads = True
    sequences = [router.submit(prompt(10, i), max_tokens=5) for i in range(2)]
    world.run_until(lambda: len(world.held_reads) == 2)
    world.after(0.5, world.held_reads.pop(0))
    world.release_reads()
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 2)


def test_control_messages_hold_ids_and_cannot_hold_tensors():
    sizes = []
    for length in (10, 1000):
        world, router = scene("prefill", "decode", budget=1000, gap_s=60)
        router.submit(prompt(length), max_tokens=2)
        world.finish()
        sizes.append(sum(len(msgspec.msgpack.encode(message)) for _, message in world.trace))
    assert sizes[1] - sizes[0] < 4 * 990  # three records at a byte a token, and the block ids
    with pytest.raises(TypeError):
        msgspec.msgpack.encode(m.Lease(0, torch.zeros(3), 1))


def test_arrivals_that_would_fill_the_pool_together_both_finish():
    world, router = scene("prefill", ("decode", {"blocks": 7}), budget=200)
    sequences = [router.submit(prompt(n * B), max_tokens=B) for n in (4, 3)]
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 2)


def test_overload_on_decode_computes_no_prompt_twice():
    world, router = scene(("prefill", {"blocks": 12}), ("decode", {"blocks": 4}))
    sequences = [router.submit(prompt(2 * B, i), max_tokens=B) for i in range(30)]
    world.finish()
    assert_exact(*sequences)
    assert_moved(world, 30)


def test_a_sequence_preempted_after_its_transfer_is_recomputed_where_it_is():
    world, router = scene("prefill", ("decode", {"blocks": 6}))
    sequences = [router.submit(prompt(2 * B, i), max_tokens=4 * B) for i in range(2)]
    world.finish()
    assert_exact(*sequences)
    decode = world.workers[1].engine.counters
    assert (decode.kv_transfers, decode.preemptions) == (2, 1)
    assert decode.recomputed_tokens == world.total("recomputed_tokens") > 0


def test_a_cancelled_read_stays_in_quarantine_until_it_lands():
    world, router = scene("prefill", ("decode", {"blocks": 5}))
    pool = world.workers[1].engine.pool
    world.hold_reads = True
    doomed = router.submit(prompt(2 * B), max_tokens=5)
    world.run_until(lambda: world.held_reads)
    late, world.hold_reads = world.held_reads.pop(), False
    router.cancel(doomed)
    seq = router.submit(prompt(B), max_tokens=2 * B)
    world.run_until(lambda: len(seq.output) > 3)
    assert len(pool.quarantined) == 2
    late()
    world.finish()
    assert_exact(seq)
    assert_moved(world, 1)


def test_a_cancelled_read_from_a_dead_source_ends_by_itself():
    world, router = scene("prefill", "decode")
    world.hold_reads = True
    seq = router.submit(prompt(2 * B), max_tokens=5)
    world.run_until(lambda: world.held_reads)
    router.cancel(seq)
    world.workers[0].kill()
    world.release_reads()
    world.finish()
    assert world.workers[1].forgotten == {"prefill-0"}


def test_a_read_past_its_deadline_gives_way_to_recompute():
    world, router = scene("prefill", "decode", transfer_timeout_s=1)
    world.hold_reads = True
    seq = router.submit(prompt(2 * B), max_tokens=5)
    world.run_until(seq.record.finish_reason, within_s=2)
    assert (world.total("recomputed_tokens"), world.total("kv_transfer_bytes")) == (2 * B, 0)
    assert world.workers[0].engine.pool.num_used == 0
    world.release_reads()
    world.finish()
    assert_exact(seq)


def test_what_was_read_after_the_source_reused_its_blocks_is_neither_used_nor_cached():
    world, router = scene(("prefill", {"blocks": 4}), "decode", budget=200)
    world.hold_reads = True
    seq = router.submit(prompt(2 * B + 1), max_tokens=9)
    world.run_until(lambda: world.held_reads and seq.handoff.phase is HandoffPhase.CUT)
    router.links["prefill-0"].delay(router, 1)  # the router hears of the revocation late
    older = router.submit(prompt(3 * B), max_tokens=1, arrived_at=-100.0)
    world.run_for(0.2)
    world.release_reads()
    world.run_until(lambda: world.seen(m.Fetched, final=True))
    world.finish()
    assert world.total("kv_transfer_bytes") == 0
    again = router.submit(prompt(2 * B + 1), max_tokens=9)
    world.finish()
    assert_exact(seq, older, again)


def test_a_replayed_handoff_finds_nothing_to_harm():
    world, router = scene("prefill", "decode", blocks=8)
    first = router.submit(prompt(3 * B), max_tokens=3)
    world.finish()
    old = [each for each in world.trace if isinstance(each[1], m.Lease | m.Commit | m.Resume)]
    second = router.submit(prompt(5 * B), max_tokens=9)
    while second.num_tokens_left:
        for worker, message in old:
            router.links[worker.name].to_worker([message])
        world.run_for(0.01)
    world.finish()
    assert_exact(first, second)
    assert_moved(world, 2)


def test_leases_expire_one_by_one_on_an_idle_source_and_the_streams_go_on_there():
    world, router = scene(("prefill", {"lease_timeout_s": 2}), "decode", transfer_timeout_s=60)
    world.hold_reads = True
    first = router.submit(prompt(B), max_tokens=5)
    world.run_for(1)
    second = router.submit(prompt(B + 1), max_tokens=5)
    world.run_for(1.5)
    assert (len(first.output), len(second.output)) == (5, 1)
    world.run_for(1)
    assert len(second.output) == 5
    world.release_reads()
    world.finish()
    assert_exact(first, second)
    assert world.total("recomputed_tokens") == 0


@pytest.mark.parametrize("refusal", ["full", "draining", "foreign"])
def test_a_destination_that_refuses_does_not_leave_the_source_waiting(refusal):
    world, router = scene("prefill", ("decode", {"max_sequences": 1}))
    source, destination = world.workers
    seq = router.submit(prompt(3 * B), max_tokens=5)
    world.run_until(lambda: source.engine.sequences)
    if refusal == "foreign":
        object.__setattr__(destination.engine.config, "fingerprint", fingerprint(1))
    else:
        world.run_until(lambda: seq.handoff.destination)
        if refusal == "full":
            other = Record((0.0, ""), [1], 1, Sampling(max_tokens=9))
            link = router.links[destination.name]
            destination.act(destination.engine.on_message, link.id, m.Run(99, other))
        else:
            destination.drain()
    world.finish(within_s=1)
    assert_exact(seq)
    assert world.total("kv_transfer_bytes") == 0
    assert bool(world.seen(m.Refused)) == (refusal == "full")


def test_a_worker_that_quarantine_starves_drains_and_stops():
    world, router = scene("prefill", ("decode", {"blocks": 4}), transfer_timeout_s=1)
    world.hold_reads = True
    seq = router.submit(prompt(2 * B), max_tokens=B + 1)
    world.run_for(25)
    assert world.workers[1].alive
    world.finish(within_s=10)
    assert world.workers[1].engine.state == "stopped"
    assert_exact(seq)
