"""Work goes by age, blocks by arrival, and steps leave room for newcomers.

Each test names a fault, and runs a second time to show that it catches it.
"""

import pytest

from kvbaton.core.budget import TokenBudget
from kvbaton.core.engine import Engine
from kvbaton.core.overlap import OverlapRule
from kvbaton.core.queues import Queues
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.step_time import StepTimeModel
from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import Record, Sampling
from kvbaton_router.supervision.deadlines import Deadlines
from tests.sim.catching import catches
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene


def timed_scene(fixed_s, token_s, **options):
    """One prefill worker, and a list that gets the lengths of each step's chunks."""
    steps = []

    def step_s(chunks):
        if chunks:
            steps.append([chunk.length for chunk in chunks])
        return fixed_s + token_s * sum(chunk.length for chunk in chunks)

    world, router = scene("prefill", step_s=step_s, **options)
    world.spread = 0
    return world, router, steps


@catches(TokenBudget.divide, "sorted(runnable, key=lambda seq: seq.place_in_line)", "runnable")
def test_a_short_prompt_passes_a_long_one_that_is_being_computed():
    world, router = scene("mixed", budget=B)
    long = router.submit(prompt(30 * B), max_tokens=1)
    world.run_until(lambda: world.total("steps") == 2)
    short = router.submit(prompt(B), max_tokens=1)
    world.run_until(lambda: short.output)
    assert world.total("steps") <= 6
    world.finish()
    assert_exact(long, short)


@catches(Deadlines.set_age, "record.arrived_at = arrived_at", "pass")
def test_short_streams_that_fill_the_pool_never_take_a_long_prompts_kv():
    world, router = scene("mixed", blocks=24, budget=4)
    long = router.submit(prompt(19 * B), max_tokens=1)
    world.run_until(lambda: world.total("steps") == 2)
    (held,) = world.workers[0].engine.scheduler.queues.running
    streams = [router.submit(prompt(B - 1, i), max_tokens=3 * B) for i in range(3)]
    world.run_until(lambda: not held.block_table)
    assert held.has_output
    world.finish()
    assert_exact(long, *streams)


@catches(Queues.outranks_all_running, "all(place < _place_in_line(other)", "all(True")
def test_a_long_prompt_does_not_preempt_the_stream_that_passed_it():
    world, router = scene("mixed", blocks=8)
    long = router.submit(prompt(7 * B), max_tokens=1)
    stream = router.submit(prompt(B), max_tokens=2 * B)
    world.run_until(lambda: long.output)
    assert not stream.num_tokens_left
    assert world.total("preemptions") == 0


@catches(Queues._computed_next_without, "[:1]", "[:0]")
def test_a_slightly_shorter_prompt_waits_for_the_prefix_that_it_shares():
    world, router = scene("mixed", budget=B)
    router.submit(prompt(20 * B) + prompt(4 * B), max_tokens=1)
    world.run_until(lambda: world.total("steps") == 1)
    shorter = router.submit([*prompt(20 * B), 1], max_tokens=1)
    world.finish()
    assert shorter.cached_tokens == 20 * B


@catches(OverlapRule.allows_another_step, "self._budget.is_long_prefill(steps[0])", "False")
def test_a_newcomer_waits_for_one_long_step_at_most():
    world, router, steps = timed_scene(0, 0.002, budget=512)
    router.submit(prompt(900), max_tokens=1)
    world.run_until(lambda: len(steps) == 2)
    router.submit(prompt(20), max_tokens=1)
    world.finish()
    assert steps[2][0] == 20
    assert max(map(sum, steps)) == pytest.approx(0.25 / 0.002, abs=1)


@catches(TokenBudget._take_time, "and remaining.has_first_token", "and False")
def test_a_short_prompts_step_is_not_filled_up_with_a_long_one():
    world, router, steps = timed_scene(0, 0.002, budget=512)
    router.submit(prompt(900), max_tokens=1)
    router.submit(prompt(20), max_tokens=1)
    world.finish()
    assert steps[0] == [20]


@catches(StepTimeModel.prefill_only_work_budget, "max(efficient_work,", "max(0,")
def test_a_slow_worker_keeps_its_chunks_large_enough_to_be_efficient():
    world, router, steps = timed_scene(0, 0.1, budget=512)
    router.submit(prompt(256), max_tokens=1)
    world.finish()
    assert steps == [[64]] * 4


@catches(StepTimeModel._observe_speed, "took_s / work, weight", "took_s / work")
def test_a_gpu_that_has_timed_only_small_steps_soon_fills_its_token_budget():
    world, router, steps = timed_scene(0.008, 0.00002, blocks=900, budget=4096, overlap=False)
    router.submit(prompt(B), max_tokens=1)
    world.finish()
    router.submit(prompt(8000), max_tokens=1)
    world.finish()
    assert [4096] in steps[1:4]


@catches(Queues.outranks_all_running, "if seq.is_incoming and any", "if False and any")
def test_a_sequence_that_waits_to_leave_yields_to_an_earlier_one_that_waits_to_come():
    world, router = scene(("prefill", {"blocks": 4}), "decode", budget=200)
    source, other = world.workers
    world.hold_reads = True
    router.submit(prompt(2 * B + 1), max_tokens=9)
    world.run_until(lambda: world.seen(m.Lease, final=True))
    earlier = Record((100.0, ""), prompt(3 * B), 3 * B, Sampling(9), arrived_at=-1.0)
    receive = m.Receive(999, earlier, other.hello.endpoint, other.hello.fingerprint)
    router.links[source.name].to_worker([receive, m.Lease(999, [0, 1, 2], 3 * B, final=True)])
    world.run_for(0.1)
    assert [seq.epoch for seq in source.engine.scheduler.queues.running] == [999]


def test_a_stream_that_is_recomputed_is_not_passed_by_newcomers():
    world, router = scene("mixed", "mixed", blocks=64, budget=B, max_running=2)
    long = router.submit(prompt(30 * B), max_tokens=50)
    world.run_until(lambda: long.num_generated > 2)
    next(worker for worker in world.workers if worker.engine.scheduler.queues.running).kill()
    world.run_until(lambda: world.total("recomputed_tokens") > 0)
    num_before = long.num_generated
    newcomers = [router.submit(prompt(B, i), max_tokens=1) for i in range(5)]
    world.run_until(lambda: long.num_generated > num_before)
    assert all(seq.record.age < long.record.age for seq in newcomers)
    assert not all(seq.output for seq in newcomers)
    world.finish()
    assert_exact(long, *newcomers)


def hand_off_beside_a_long_prompt(prompt_tokens):
    def step_s(chunks):  # the shortest chunk takes 160 ms
        return 0.01 * sum(chunk.length for chunk in chunks)

    world, router = scene("decode", step_s=step_s, blocks=400, budget=512)
    world.spread = 0
    long = router.submit(prompt(60 * B), max_tokens=1)
    world.run_until(lambda: world.total("steps") == 3)
    world.add_worker("prefill", step_s=step_s)
    world.connect()
    streams = []
    for seed in range(8):
        streams.append(router.submit(prompt(prompt_tokens, seed), max_tokens=3))
        world.run_for(0.73)  # each meets the long prompt's steps at another point
    assert not long.output
    world.finish()
    assert_moved(world, 8)
    first_gaps_s = [router.update_times[seq][1] - router.update_times[seq][0] for seq in streams]
    assert max(first_gaps_s) < 0.25
    assert_exact(long, *streams)


@catches(Scheduler._choose_chunks, "if self._last_step_was_too_long and", "if False and")
def test_a_moved_sequence_that_waited_for_a_long_step_then_shares_none_with_a_prefill():
    hand_off_beside_a_long_prompt(prompt_tokens=B)


@catches(OverlapRule.allows_another_step, "if self._budget.expects_handoffs and", "if False and")
def test_a_handoff_waits_for_one_step_with_a_prefill_at_most():
    hand_off_beside_a_long_prompt(prompt_tokens=2)


@catches(Engine._plan_steps, "self.scheduler.admit_incoming()", "pass")
def test_a_handoff_that_begins_during_a_long_step_is_read_during_that_step():
    hand_off_beside_a_long_prompt(prompt_tokens=2)
