"""Preemption, release and chunking, each also with a known fault put back in."""

import pytest

from kvbaton.core.budget import TokenBudget
from kvbaton.core.plan import Chunk
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import SequencePhase
from kvbaton.core.step_time import Costs, StepTimeModel
from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.phases import HandoffPhase
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene
from tests.support.planting import plant

SAMPLED = {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
fleets = pytest.mark.parametrize("roles", [("mixed",), ("prefill", "decode")], ids="+".join)
overlaps = pytest.mark.parametrize("overlap", [True, False])


@fleets
@overlaps
def test_a_full_pool_preempts_and_every_output_is_unchanged(roles, overlap):
    world, router = scene(*roles, blocks=8, overlap=overlap)
    sequences = [router.submit(prompt(B, i), max_tokens=5 * B, **SAMPLED) for i in range(4)]
    world.finish(within_s=20)
    assert_exact(*sequences)
    assert world.workers[-1].engine.counters.preemptions > 0
    assert 0 < world.total("recomputed_tokens") <= 3 * 6 * B  # never the oldest; others about once
    assert (world.total("kv_transfer_bytes") > 0) == (len(roles) == 2)


@fleets
@pytest.mark.parametrize(
    ("method", "right", "wrong"),
    [
        (Scheduler._preempt_for, "if victim is seq or", "if True or"),
        (Scheduler._introduce_to_runner, "record.prompt_len", "len(record.tokens)"),
    ],
    ids=["nothing is preempted", "the output becomes part of the prompt"],
)
def test_the_full_pool_test_catches(monkeypatch, roles, method, right, wrong):
    plant(monkeypatch, method, right, wrong)
    with pytest.raises(AssertionError):
        test_a_full_pool_preempts_and_every_output_is_unchanged(roles, True)


def local(worker, seq):
    found = (s for s in worker.engine.sequences.values() if s.record.age == seq.record.age)
    return next(found, None)


STATES = {
    "finished": lambda p, d, seq: seq.record.finish_reason(),
    "queued": lambda p, d, seq: p and not p.block_table,
    "mid-chunk": lambda p, d, seq: (
        p and p.num_steps_in_flight and 0 < p.num_computed_tokens < 2 * B
    ),
    "leased": lambda p, d, seq: seq.handoff and seq.handoff.phase is HandoffPhase.CUT,
    "awaiting KV": lambda p, d, seq: d and d.is_incoming and d.block_table,
    "committing": lambda p, d, seq: seq.handoff and seq.handoff.phase is HandoffPhase.COMMITTING,
    "decoding": lambda p, d, seq: d and d.num_samples_in_flight,
    "preempted": lambda p, d, seq: d and not d.is_incoming and not d.block_table,
}


@overlaps
@pytest.mark.parametrize("state", STATES)
def test_an_ended_sequence_is_released_without_more_traffic(state, overlap):
    world, router = scene("prefill", "decode", blocks=9, budget=B, overlap=overlap)
    for attempt in range(90):  # ten times the pool
        older = router.submit(prompt(2 * B, attempt), max_tokens=6 * B)
        seq = router.submit(prompt(2 * B + 1, attempt), max_tokens=4 * B)
        world.run_until(
            lambda seq=seq: STATES[state](*(local(w, seq) for w in world.workers), seq), 10
        )
        router.cancel(seq)
        router.cancel(older)
        world.assert_clean()


@pytest.mark.parametrize(
    "wrong",
    ["if not scheduled:", "if not scheduled and not self._released_ids.clear():"],
    ids=["releases wait for traffic", "releases are dropped on an empty step"],
)
def test_the_release_test_catches(monkeypatch, wrong):
    plant(monkeypatch, Scheduler.schedule, "if not scheduled and not self._released_ids:", wrong)
    with pytest.raises(AssertionError, match="runner"):
        test_an_ended_sequence_is_released_without_more_traffic("finished", True)


@fleets
@overlaps
@pytest.mark.parametrize("blocks", [64, 7], ids=["roomy", "preempting"])
def test_unfinished_chunks_beside_decodes_sample_nothing(roles, overlap, blocks):
    c, preemptions = 20, 0
    for seed in range(8):
        world, router = scene(*roles, seed=seed, blocks=blocks, budget=c, overlap=overlap)
        sequences = [router.submit(prompt(2, seed), max_tokens=100, **SAMPLED)]
        world.run_until(lambda first=sequences[0]: len(first.output) > 1)
        for length in world.random.sample([c - 1, c, c + 1, 2 * c, 3 * c + 1] * 2, 10):
            tokens = prompt(length, len(sequences))
            sequences.append(router.submit(tokens, max_tokens=40, **SAMPLED))
        world.run_for(world.random.uniform(0, 0.2))
        router.cancel(sequences.pop(world.random.randrange(len(sequences))))
        world.finish()
        assert_exact(*sequences)
        preemptions += world.total("preemptions")
    assert (preemptions > 0) == (blocks == 7)


@pytest.mark.parametrize(
    ("method", "right", "wrong"),
    [
        (TokenBudget.divide, "samples=length == num_tokens", "samples=True"),
        (Scheduler.complete_step, "by_position[seq.id, end]", "results[step.index((seq, chunk))]"),
    ],
    ids=["an unfinished chunk samples", "results are matched by row"],
)
def test_the_chunk_test_catches(monkeypatch, method, right, wrong):
    plant(monkeypatch, method, right, wrong)
    with pytest.raises((AssertionError, IndexError, KeyError)):
        test_unfinished_chunks_beside_decodes_sample_nothing(("mixed",), True, 64)


@overlaps
def test_a_second_preemption_during_a_chunked_recompute_changes_nothing(overlap):
    world, router = scene("mixed", budget=8, overlap=overlap)
    (worker,) = world.workers
    seq = router.submit(prompt(5), max_tokens=80, **SAMPLED)
    for due in (lambda s: len(s.record.tokens) > 50, lambda s: 0 < s.num_computed_tokens < 40):
        world.run_until(lambda due=due: (s := local(worker, seq)) and due(s))
        held = local(worker, seq)
        worker.engine.scheduler.pause(held)
        world.run_until(lambda held=held: not held.num_steps_in_flight)
        worker.engine.scheduler.unpause(held)
        worker.engine.scheduler.evict(held)
        worker.engine.pool.release(worker.engine.pool.allocate(64))  # empties the cache
    world.finish()
    assert_exact(seq)
    assert [token.position for token in world.seen(m.Token)] == list(range(5, 85))
    assert world.total("recomputed_tokens") > 50


def test_a_sequence_that_stops_with_a_step_in_flight_keeps_its_blocks_until_that_ends():
    world, router = scene("prefill", ("decode", {"blocks": 3}))
    probe = router.submit(prompt(20), max_tokens=9)
    world.finish()
    stop = frozenset([probe.output[5].token])
    first = router.submit(prompt(20), max_tokens=9, stop_token_ids=stop)
    second = router.submit(prompt(30), max_tokens=9)
    engine = world.workers[1].engine

    def one_is_closing():
        in_steps = (seq for step in engine.scheduler.steps_in_flight for seq, _ in step)
        return any(seq.phase is SequencePhase.CLOSING for seq in in_steps)

    world.run_until(one_is_closing)
    assert engine.scheduler.queues.waiting_to_receive
    assert engine.pool.num_used
    assert not engine.destination.reading
    world.finish()
    assert_exact(first, second)
    assert_moved(world, 3)


def test_an_older_sequence_takes_its_room_from_a_younger_one():
    world, router = scene("mixed", blocks=6)
    younger = router.submit(prompt(3 * B), max_tokens=3 * B)
    world.run_until(lambda: younger.output)
    older = router.submit(prompt(4 * B), max_tokens=2, arrived_at=-100.0)
    world.run_until(older.record.finish_reason)
    assert not younger.record.finish_reason()
    world.finish()
    assert_exact(younger, older)


@pytest.mark.parametrize("gap_s", [0.1, 0.3])
def test_beside_a_stream_decode_sizes_chunks_by_the_measured_time_of_its_steps(gap_s):
    world, router = scene("mixed", blocks=400, budget=1000, gap_s=gap_s)
    world.duration = lambda usual_s: usual_s  # 10 ms, and 0.5 ms a token
    router.submit(prompt(1000), max_tokens=200)
    world.run_until(lambda: world.total("computed_tokens") >= 1000)
    late = router.submit(prompt(3000), max_tokens=1)
    sizes = set()
    plans = world.workers[0].plans
    world.run_until(lambda: sizes.update(c.length for p in plans for c in p.chunks) or late.output)
    assert 0.45 * gap_s < 0.01 + 0.0005 * max(sizes) < 0.6 * gap_s


def test_prompts_keep_a_share_of_steps_that_streams_have_filled():
    step_time = StepTimeModel(Costs())
    step_time.observe_step([Chunk(0, 0, 1, [], True)], 0.001)
    step_time.observe_step([Chunk(0, 0, 1, [], True)] * 200 + [Chunk(1, 0, 16, [], False)], 0.216)
    for gap_s, work in ((0.15, 400), (0.25, 250), (0.4, 300), (1, 400)):
        assert step_time.work_budget(0.1, gap_s) == pytest.approx(work)


def test_a_chunk_shrinks_with_its_context_and_one_paused_step_changes_little():
    step_time = StepTimeModel(Costs(key=0.001))
    for start in (0, 4000):
        length = step_time.max_chunk_len(start, 500)
        assert step_time.chunk_work(start, length) <= 500 < step_time.chunk_work(start, length + 1)
    for took_s in (0.1, 60):
        step_time.observe_step([Chunk(0, 0, 100, [], False)], took_s)
    assert step_time.work_budget(0.1, 0.25) == pytest.approx(105 / 1.75)


@pytest.mark.parametrize(
    ("tokens", "sampling", "cause"),
    [
        ([1, 50], {}, "vocabulary"),
        ([1], {"logit_bias": ((50, 1.0),)}, "vocabulary"),
        ([1], {"stop_token_ids": frozenset([99]), "min_tokens": 1}, "vocabulary"),
    ],
)
def test_a_record_that_a_step_could_not_run_fails_alone(tokens, sampling, cause):
    world, router = scene("mixed")
    bad, good = router.submit(tokens, max_tokens=3, **sampling), router.submit([1], max_tokens=3)
    world.finish()
    assert cause in bad.failure.message
    assert_exact(good)
