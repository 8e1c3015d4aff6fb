"""What a worker keeps of resumable streams, and for how long."""

from kvbaton.core import kept_streams
from kvbaton.protocol import messages as m
from kvbaton_router.telemetry.timeline import ObservedRequest, Timeline
from tests.sim.nodes import fingerprint
from tests.sim.world import World


def world_with_routers(*roles, **options):
    world = World()
    for role in roles or ["mixed"]:
        world.add_worker(role, **options)
    routers = world.add_router(), world.add_router()
    world.connect()
    return world, *routers


def finished(world, router, stream_id, max_tokens=10):
    seq = router.submit([1, 2, 3], max_tokens=max_tokens, stream=(stream_id, 0))
    world.run_until(seq.record.finish_reason)
    return seq


def recalled(world, router, stream_id):
    recall = router.supervisor.recalls.open(stream_id, router.clock)
    world.run_until(lambda: recall in router.answered)
    return recall


def kept_tokens(world, router, stream_id, weights=0):
    recall = recalled(world, router, stream_id)
    earlier = recall.earlier_output(0, fingerprint(weights), 0, prompt_len=3, limit=999)
    return [token.token for token in earlier.tokens]


def test_only_a_resumable_stream_is_kept_and_only_for_a_while():
    world, first, second = world_with_routers()
    finished(world, first, "")
    assert world.workers[0].engine.kept_streams.num_tokens == 0
    seq = finished(world, first, "a")
    world.run_for(kept_streams.KEEP_S - 1)
    assert kept_tokens(world, second, "a") == seq.record.tokens[3:]
    assert kept_tokens(world, second, "a", weights=1) == []
    world.run_for(kept_streams.KEEP_S + 1)
    assert world.workers[0].engine.kept_streams.num_tokens == 0
    assert kept_tokens(world, second, "a") == []


def test_the_oldest_streams_make_room(monkeypatch):
    monkeypatch.setattr(kept_streams, "MAX_TOKENS", 25)
    world, first, second = world_with_routers()
    for stream_id in "abc":
        finished(world, first, stream_id)
    assert [len(kept_tokens(world, second, each)) for each in "abc"] == [0, 10, 10]
    monkeypatch.setattr(kept_streams, "MAX_STREAMS", 1)
    world.run_for(1)
    assert world.workers[0].engine.kept_streams.num_tokens == 10


def test_the_worker_that_decoded_has_the_most_and_gets_the_sequence_back():
    world, first, second = world_with_routers("prefill", "decode", "decode")
    seq = first.submit([1, 2, 3], max_tokens=200, stream=("a", 0))
    world.run_until(lambda: len(seq.output) > 100)
    decoder = seq.assignment.worker.hello.id
    first.kill()
    earlier = recalled(world, second, "a").earlier_output(
        0, fingerprint(), 0, prompt_len=3, limit=999
    )
    resumed = second.submit([1, 2, 3], max_tokens=200, stream=("a", 0))
    second.supervisor.restore(resumed, earlier)
    world.run_until(lambda: resumed.assignment)
    assert resumed.assignment.worker.hello.id == decoder
    world.run_until(resumed.record.finish_reason)
    assert world.total("recomputed_tokens") < 16


def test_usage_that_is_counted_after_a_recall_still_reaches_the_new_router():
    world, first, second = world_with_routers("mixed", "mixed")
    seq = finished(world, first, "a")
    recall = recalled(world, second, "a")
    billed = m.Billed("a", prompt_tokens=3, output_tokens=7)
    first.act(first.supervisor.recalls.report_billed, billed, [seq])
    world.run_for(0.1)
    assert recall.billed == billed
    first.act(first.supervisor.recalls.report_billed, m.Billed("a", 3, 0, 2), [seq])
    assert recalled(world, first, "a").billed == billed


def test_a_silent_worker_holds_a_recall_up_only_briefly():
    world, first, second = world_with_routers("mixed", "mixed")
    seq = finished(world, first, "a")
    next(worker for worker in world.workers if worker.name != seq.last_worker_id).freeze()
    asked_at = world.now
    assert len(kept_tokens(world, second, "a")) == 10
    assert world.now - asked_at < 1


def test_a_worker_of_the_first_release_is_not_asked():
    world, first, second = world_with_routers(features=())
    seq = finished(world, first, "a")
    first.act(first.supervisor.recalls.report_billed, m.Billed("a", 3, 0, 10), [seq])
    assert kept_tokens(world, second, "a") == []
    world.run_for(0.1)
    assert not world.seen(m.Recall | m.Billed)


def test_a_choice_that_is_restored_whole_settles_no_debt_and_is_not_late():
    world, first, second = world_with_routers()
    finished(world, first, "a")
    earlier = recalled(world, second, "a").earlier_output(
        0, fingerprint(), 0, prompt_len=3, limit=99
    )
    running = second.submit([4], max_tokens=500, tenant="t")
    account = second.supervisor.accounts._accounts[running.record.flow]
    account.debt = 5000
    seq = second.submit([1, 2, 3], max_tokens=10, tenant="t")
    second.supervisor.restore(seq, earlier)
    assert (seq.record.finish_reason(), account.debt) == ("length", 5000)

    request = ObservedRequest("id", "route", {}, arrived_at=1, admitted_at=1.5, ended_at=60)
    request.timelines = [Timeline(request, seq, 0), Timeline(request, running, 1, first_token_at=2)]
    assert request.first_token_s() == 1


def test_a_fingerprint_is_expected_back_only_for_a_while():
    world, router, _ = world_with_routers()
    fleet, short = router.supervisor.fleet, fingerprint().short
    world.run_for(1)
    world.workers[0].kill()
    world.run_for(50)
    assert fleet.expects_back(short)
    assert not fleet.expects_back(fingerprint(1).short)
    world.run_for(20)
    assert not fleet.expects_back(short)
