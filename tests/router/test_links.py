"""Back-pressure, unreadable messages and clocks on links, on virtual time."""

import pytest

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import Record, Sampling
from kvbaton_router import backlog
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.send_queue import SendQueue
from tests.sim import nodes
from tests.sim.links import GARBLED, Network
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene
from tests.sim.world import World


def slow_scene(*roles, bytes_per_s, **options):
    world = World(network=Network(bytes_per_s))
    for role in roles:
        world.add_worker(role, **options)
    router = world.add_router()
    world.connect()
    return world, router


def run(epoch, grammar_bytes):
    return m.Run(epoch, Record((0.0, ""), [1], 1, Sampling(1, grammar="x" * grammar_bytes)))


def test_records_of_many_buffers_fail_over_once_each():
    world, router = slow_scene("mixed", bytes_per_s=1_000_000, blocks=400)
    sequences = [router.submit(prompt(5, i), max_tokens=99, grammar="x" * 4000) for i in range(40)]
    world.run_until(lambda: all(seq.output for seq in sequences))
    open_sequences = len(router.supervisor.sequences)
    assert open_sequences * 4000 > 3 * world.network.buffer_bytes
    world.workers[0].kill()
    world.add_worker("mixed", blocks=400)
    world.finish()
    assert_exact(*sequences)
    assert world.total("failovers") == open_sequences


def test_small_messages_pass_the_records_that_wait_and_each_epoch_keeps_its_order():
    queue, big = SendQueue(1 << 20), 1 << 20
    resume = m.Resume(9, [1] * big, 0, commit=False)
    for message in [run(1, big), run(2, big), m.Export(2), run(3, big), run(4, 10), m.Cut(1)]:
        queue.put(message)
    for message in [m.Cancel(3), resume, m.Cancel(9), run(5, big)]:
        queue.put(message)
    assert queue.take() == [run(1, big), run(4, 10), m.Cut(1), m.Cancel(9)]
    for expected in ([run(2, big), m.Export(2)], [run(5, big)], []):
        assert queue.is_full
        queue.on_flushed()
        assert queue.take() == expected
    assert not queue.is_full


def test_a_worker_computes_no_faster_than_its_router_reads():
    world, router = slow_scene("mixed", bytes_per_s=5000, blocks=400)
    sequences = [router.submit(prompt(5, i), max_tokens=200) for i in range(10)]
    world.finish(clean_within_s=1)
    assert_exact(*sequences)
    assert world.total("failovers") == 0


@pytest.mark.parametrize(
    "fields",
    [{"cache_salt": GARBLED}, {"top_k": 40.0}, {"seed": 1 << 70}, {"cache_salt": "\ud800"}],
    ids=["garbled on its way", "a float for an integer", "too large", "no UTF-8"],
)
def test_a_record_that_cannot_be_read_fails_alone(fields):
    world, router = scene("prefill", "decode")
    bad = router.submit_choices(prompt(B), 2, max_tokens=9, **fields)
    good = router.submit(prompt(B, 1), max_tokens=9)
    world.finish(within_s=1)
    assert {seq.failure.code for seq in bad} == {"worker_error"}
    assert_exact(good)
    assert_moved(world, 1)
    assert world.total("failovers") == 0


def test_a_message_that_the_router_cannot_read_fails_only_the_sequence_that_it_names():
    world, router = scene("mixed")
    bad, good = (router.submit(prompt(B, i), max_tokens=50) for i in range(2))
    world.run_until(lambda: bad.output)
    token = {"type": "Token", "epoch": bad.assignment.epoch, "position": 0, "token": -1}
    router.links["mixed-0"].to_router([{"type": "Novelty"}, 7, token])
    world.finish()
    assert "the router cannot read a message" in bad.failure.message
    assert_exact(good)
    assert world.total("failovers") == 0


def test_a_slow_readers_sequence_pauses_only_when_the_router_holds_too_much(monkeypatch):
    monkeypatch.setattr(nodes, "CHECKED", False)  # the checks count on output that nobody takes
    world, router = scene("mixed")
    slow, quick = (router.submit(prompt(5, i), max_tokens=900) for i in range(2))
    watch, taken = backlog.Backlog(router.supervisor), {slow: [], quick: []}

    def read_for(duration_s, *readers):
        for _ in range(int(duration_s * 10)):
            world.run_for(0.1)
            for seq in readers:
                taken[seq] += seq.output
                seq.output.clear()
            router.act(watch.check, [slow, quick])

    read_for(2, quick)
    assert len(slow.output) > 150
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 1000)
    read_for(0.1, quick)
    held, read = len(slow.output), len(taken[quick])
    read_for(1, quick)
    assert len(slow.output) == held
    assert len(taken[quick]) > read + 50
    read_for(30, slow, quick)
    world.finish()
    for seq in (slow, quick):
        seq.output += taken[seq]
    assert_exact(slow, quick)


def test_skew_goes_by_the_median_worker_and_not_by_a_late_heartbeat():
    clock = FleetClock()
    clock.update()
    assert clock.skew_s == 0
    for name, error_s in {"a": 0, "b": 0, "wrong": -3600}.items():
        for second, delay_s in enumerate([3, 0, 2]):
            clock.on_heartbeat(name, second + error_s, second + 60 + delay_s)
    clock.update()
    assert clock.skew_s == 60
    for name in ("a", "b", "wrong"):
        clock.forget(name)
    clock.update()
    assert clock.skew_s == 60
