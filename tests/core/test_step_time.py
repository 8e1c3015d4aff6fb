"""What a worker learns of its own speed, and what it tells the controller."""

import pytest

from kvbaton.core.plan import Chunk
from kvbaton.core.step_time import Costs, StepTimeModel
from tests.sim.scenes import prompt, scene


def streams(count):
    return [Chunk(i, 100, 1, [], True) for i in range(count)]


def test_the_streams_step_shrinks_with_them_while_prompts_keep_coming():
    step_time = StepTimeModel(Costs())
    step_time.observe_step(streams(150), 0.3)
    step_time.observe_step([*streams(3), Chunk(9, 0, 47, [], False)], 0.1)
    assert step_time.decode_step_s == pytest.approx(0.006)


def test_a_step_of_draft_tokens_is_no_prefill():
    step_time, chunk = StepTimeModel(Costs()), Chunk(0, 100, 16, [], True)
    chunk.draft_tokens = [1] * 15
    step_time.observe_step([chunk], 0.01)
    assert (step_time.work_unit_s, step_time.decode_step_s) == (0, 0.01)


def test_a_second_prompt_does_not_lengthen_a_step():
    rows = []

    def step_s(chunks):
        rows.append(sum(chunk.length for chunk in chunks))
        return 0.007 * rows[-1]

    world, router = scene("mixed", blocks=256, budget=512, step_s=step_s)
    world.spread = 0
    stream = router.submit(prompt(32), max_tokens=200)
    world.run_until(lambda: len(stream.output) > 5)
    rows.clear()
    for number in (1, 2):
        router.submit(prompt(300, number), max_tokens=1)
    world.finish()
    assert 16 <= max(rows) <= 0.125 / 0.007 + 1


def test_queued_work_counts_a_shared_or_cached_prefix_once_or_never():
    world, router = scene("prefill", blocks=256, budget=32)
    engine = world.workers[0].engine
    router.submit_choices(prompt(801), 8, max_tokens=1)
    world.run_until(lambda: len(engine.sequences) == 8)
    assert 800 <= engine.usage().queued_work < 820
    world.finish()
    router.submit(prompt(320, 1), max_tokens=1)
    router.submit([*prompt(801), *prompt(19, 2)], max_tokens=1)
    world.run_until(lambda: len(engine.sequences) == 2)
    assert engine.usage().queued_work == 340
