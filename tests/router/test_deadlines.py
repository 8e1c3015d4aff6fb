"""A sequence's deadline, and the placement and expected wait that follow from it.

Each test names a fault, and runs a second time to show that it catches it.
"""

import pytest

from kvbaton.core.step_time import Costs
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.deadlines import DELAY_PER_COST, Deadlines
from kvbaton_router.supervision.prefill_queue import PrefillQueue
from kvbaton_router.supervision.start_queue import StartQueue
from kvbaton_router.supervision.supervisor import Supervisor
from tests.router.test_capacity import expected_wait_s
from tests.sim.catching import catches
from tests.sim.scenes import prompt, scene


@catches(Deadlines._delay_s, "record.prompt_len - num", "record.max_len - num")
def test_the_delay_is_for_uncached_work_at_the_measured_speed():
    def step_s(chunks):
        return sum(0.01 * c.length * (1 + 0.01 * (c.start + c.length / 2)) for c in chunks)

    world, router = scene("mixed", step_s=step_s, costs=Costs(key=0.01))
    world.spread = 0
    router.submit(prompt(128), max_tokens=1)
    world.finish()
    seq = router.submit(prompt(128) + prompt(44), max_tokens=500)
    assert seq.record.arrived_at == world.now
    assert seq.record.max_delay_s == pytest.approx(DELAY_PER_COST * 0.44 * 2.5)


@catches(Supervisor._set_first_age, "if seq is first:", "if True:")
def test_the_choices_of_a_prompt_share_a_deadline_that_no_failover_changes():
    world, router = scene("mixed", "mixed")
    choices = router.submit_choices(prompt(200), 1, max_tokens=50)
    age = choices[0].record.age
    world.run_until(lambda: choices[0].output)
    router.submit(prompt(200), siblings=choices, choice=1, max_tokens=5)
    router.links[choices[0].assignment.worker.hello.id].worker.kill()
    world.finish()
    assert world.total("failovers")
    assert [seq.record.age[0] for seq in choices] == [age[0]] * 2


@catches(Supervisor.start_deferred, "self._set_age(seq, arrived_at)", "pass")
def test_a_deferred_choice_queues_as_if_it_had_just_arrived():
    world, router = scene("mixed")
    deferred = router.submit(prompt(B), max_tokens=1)
    router.supervisor.suspend(deferred)
    world.run_for(5)
    other = router.submit(prompt(B, 1), max_tokens=1)
    router.supervisor.start_deferred(deferred, world.now + 0.001)
    assert other.record.age < deferred.record.age


@catches(PrefillQueue.delay_tokens, "num_tokens_ahead + num_passed * num_tokens", "1e9")
def test_a_short_prompt_is_placed_by_the_queue_that_it_cannot_pass():
    world, router = scene("mixed", "mixed")
    long = router.submit(prompt(900), max_tokens=1)
    shorts = [router.submit(prompt(100 + i), max_tokens=1) for i in range(4)]
    world.run_until(lambda: long.assignment)
    assert long.assignment.worker in [seq.assignment.worker for seq in shorts]


@catches(PrefillQueue.delay_tokens, " + num_passed * num_tokens", "")
def test_a_prompt_does_not_join_one_that_it_would_only_just_pass():
    queue = PrefillQueue()
    queue.add((10.0, ""), 0, 8000)
    assert queue.delay_tokens((9.9, ""), 7900) == 7900


@catches(StartQueue.expected_wait_s, " if entry.age < record.age", "")
def test_a_short_request_expects_no_wait_for_the_long_prompts_that_it_would_pass():
    world, router = scene("mixed", blocks=200, budget=B, step_s=lambda _: 0.2)
    for number in range(3):
        router.submit(prompt(60 * B, number), max_tokens=1)
    world.run_for(5)
    assert expected_wait_s(router, B) == 0
    assert expected_wait_s(router, 60 * B) > 4


@catches(StartQueue.expected_wait_s, "min(passed_for_s, record.max_delay_s)", "0")
def test_short_requests_that_keep_starting_do_not_hide_the_wait_of_long_ones():
    world, router = scene("mixed", blocks=200, budget=B, step_s=lambda _: 0.2)
    for number in range(3):
        router.submit(prompt(60 * B, number), max_tokens=1)
    for number in range(6):
        router.submit(prompt(4, number), max_tokens=1)
        world.run_for(1)
    assert expected_wait_s(router, 60 * B) > 4
