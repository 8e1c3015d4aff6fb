"""Who is blamed when workers die, with real engines on virtual time."""

from itertools import pairwise

import pytest

from kvbaton.core.routers import Routers
from kvbaton.core.suspect_pause import SuspectPause
from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import Record, Sampling
from kvbaton_router.supervision.phases import AssignmentPhase
from tests.sim.catching import catches
from tests.sim.devices import VOCAB
from tests.sim.scenes import assert_exact, prompt, scene

FATAL = VOCAB - 1


def busy_with(world, seq):
    """Runs until the sequence is in a step and its router could know, and returns that worker."""

    def find():
        for worker in world.workers:
            chunks = (each for step in worker.engine.scheduler.steps_in_flight for each, _ in step)
            if worker.alive and any(each.record.age == seq.record.age for each in chunks):
                return (
                    worker
                    if seq.assignment and seq.assignment.phase is AssignmentPhase.RUNNING
                    else None
                )
        return None

    world.run_until(find, within_s=60)
    return find()


def scene_with_replacements(*roles, **options):
    """Each worker that exits is replaced by a mixed one."""

    def replace(_):
        world.after(0.5, lambda: world.add_worker("mixed", on_exit=replace, **options))

    world, router = scene(*roles, on_exit=replace, **options)
    return world, router


def deaths(world):
    return sum(not worker.alive for worker in world.workers)


def test_a_link_that_breaks_again_and_again_blames_nobody():
    world, router = scene("mixed", budget=B)
    seq = router.submit(prompt(40 * B), max_tokens=5)
    for _ in range(6):
        busy_with(world, seq)
        router.links["mixed-0"].close()
        world.run_for(0.01)
    world.finish(within_s=1)
    assert_exact(seq)
    assert not world.seen(m.Run, alone=True)


@pytest.mark.parametrize("gap_s", [0.02, 0.5, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_wave_of_kills_fails_no_stream(seed, gap_s):
    world, router = scene(*["mixed"] * 6, seed=seed, blocks=600, step_s=lambda _: gap_s * 0.7)
    sequences = [router.submit(prompt(B, i), max_tokens=8) for i in range(64)]
    world.run_for(gap_s * 2)
    for worker in world.workers[:5]:
        worker.kill()
        world.run_for(gap_s)
    world.finish(clean_within_s=5)
    assert_exact(*sequences)


def test_kills_that_fall_on_different_parts_of_a_prompt_blame_nobody():
    world, router = scene(*["mixed"] * 5, budget=B, step_s=lambda _: 1)
    seq = router.submit(prompt(40 * B), max_tokens=5)
    for after_s in (5, 10, 15, 20):
        worker = busy_with(world, seq)
        world.run_for(after_s)
        worker.kill()
    world.finish(clean_within_s=2)
    assert_exact(seq)


def test_a_destination_that_dies_before_it_has_run_anything_is_no_evidence():
    world, router = scene("prefill", "decode", "mixed")
    seq = router.submit(prompt(10 * B), max_tokens=5)
    world.run_until(lambda: seq.handoff and seq.handoff.destination)
    destination = seq.handoff.destination.worker.hello
    destination = next(each for each in world.workers if each.hello is destination)
    destination.freeze()
    world.workers[0].kill()
    world.run_for(0.1)
    destination.kill()
    world.finish(within_s=1)
    assert_exact(seq)
    assert not world.seen(m.Run, alone=True)


def test_suspects_take_turns_with_the_streams_beside_them():
    world, router = scene("mixed", blocks=400, budget=B)
    stream = router.submit(prompt(5), max_tokens=900)
    world.run_until(lambda: stream.output)
    link = router.links["mixed-0"]
    for number in range(12):
        suspect = Record((-1.0, str(number)), prompt(20 * B, number), 20 * B, Sampling(1))
        link.to_worker([m.Run(1000 + number, suspect, alone=True)])
    world.run_until(lambda: len([t for t in world.seen(m.Token) if t.epoch >= 1000]) == 12)
    times = [*router.update_times[stream], world.now]
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.1
    world.finish()
    assert_exact(stream)


@pytest.mark.parametrize("features", [{}, {"features": ()}], ids=["today's", "released"])
@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode", "decode"]], ids="+".join)
def test_a_request_that_crashes_workers_costs_three_of_them(roles, features):
    options = {"fatal_token": FATAL, "budget": 2 * B, **features}
    world, router = scene_with_replacements(*roles, **options)
    others = [router.submit(prompt(B, i), max_tokens=60) for i in range(6)]
    fatal = router.submit_choices([*prompt(9 * B), FATAL, *prompt(B)], 3, max_tokens=5)
    world.finish(within_s=20)
    assert {seq.failure.code for seq in fatal} == {"worker_crash"}
    assert deaths(world) == 3
    assert_exact(*others)


def test_a_request_that_crashes_workers_is_contained_while_others_keep_dying():
    world, router = scene_with_replacements(*["mixed"] * 4, fatal_token=FATAL)
    fatal = router.submit([*prompt(B), FATAL], max_tokens=5)
    for _ in range(60):
        world.run_for(2)
        next(w for w in world.workers if w.alive and not w.engine.sequences).kill()
    assert fatal.failure.code == "worker_crash"
    assert world.rare_events["a request crashed a worker"] == 5


def test_a_grammar_that_crashes_workers_is_contained_and_frames_nobody():
    world, router = scene_with_replacements("mixed", fatal_grammar="fatal")
    others = [router.submit(prompt(3 * B, i), max_tokens=9, grammar="any") for i in range(6)]
    fatal = router.submit(prompt(B), max_tokens=5, grammar="fatal")
    world.finish(within_s=30)
    assert fatal.failure.code == "worker_crash"
    assert deaths(world) == 7  # four make it a suspect, and it is then tried three times
    assert_exact(*others)


def frame(world, seq):
    """Two kills at its first chunk make the sequence a suspect."""
    for _ in range(2):
        busy_with(world, seq).kill()
        world.run_for(0.01)


def is_isolated_on(worker):
    return worker.alive and any(seq.isolated for seq in worker.engine.scheduler.queues.running)


@catches(SuspectPause.on_router_lost, "self._ends_at = self._now + _PAUSE_S", "pass")
def test_a_suspect_whose_link_breaks_is_not_blamed_for_the_next_suspect():
    world, router = scene_with_replacements("mixed", fatal_token=FATAL)
    other = world.add_router()
    seq = router.submit(prompt(2 * B), max_tokens=5)
    frame(world, seq)
    world.run_until(lambda: is_isolated_on(world.workers[-1]))
    worker = world.workers[-1]
    fatal = Record((world.now, "fatal"), [FATAL], 1, Sampling(1))
    other.links[worker.name].to_worker([m.Run(1000, fatal, alone=True)])
    world.run_until(lambda: len(worker.engine.sequences) == 2 and seq.assignment.has_reported_start)
    router.links[worker.name].close()
    world.run_until(lambda: not worker.alive)
    world.finish()
    assert_exact(seq)


@catches(Routers.report_steps, "(seq.epoch, 0, 0)", "(seq.epoch, 0, 1)")
def test_a_crash_while_a_suspects_grammar_compiles_does_not_repeat_one_of_its_steps():
    world, router = scene_with_replacements("mixed")
    seq = router.submit(prompt(2 * B), max_tokens=5, grammar="any")
    frame(world, seq)
    world.run_until(lambda: is_isolated_on(world.workers[-1]))
    world.run_for(0.005)
    assert world.workers[-1].compiling
    world.workers[-1].kill()  # as another request's step could, since those go on meanwhile
    world.finish()
    assert_exact(seq)


def test_broken_links_fail_no_sequence_that_waits_on_a_worker_which_serves_others():
    world, router = scene("mixed", max_running=1, blocks=200, step_s=lambda _: 0.1)
    sequences = [router.submit(prompt(5, i), max_tokens=n) for i, n in enumerate([1500, 5])]
    while router.supervisor.sequences:
        world.run_for(15)
        router.links["mixed-0"].close()
    assert world.now > 135
    assert_exact(*sequences)


def test_a_host_whose_workers_die_of_any_step_frames_nobody():
    world, router = scene("decode")
    world.run_until(router.submit(prompt(5), max_tokens=2).record.finish_reason)

    def start_sick(_=None):
        world.add_worker("prefill", fatal_token=0, on_exit=lambda _: world.after(0, start_sick))

    start_sick()
    world.connect()
    seq = router.submit([0] * B, max_tokens=5)
    world.finish(within_s=10)
    assert_exact(seq)


def test_a_sequence_whose_every_placement_is_lost_ends_with_an_error():
    """As a worker does that ends its link at a record which it cannot read."""
    world, router = scene("mixed")

    def end_link(worker):
        router.links[worker.name].close()
        world.ambush(lambda message: isinstance(message, m.Run), end_link, for_s=600)

    end_link(world.workers[0])
    seq = router.submit(prompt(5), max_tokens=5)
    world.run_for(119)
    assert not seq.failure
    world.finish(within_s=3)
    assert seq.failure.code == "no_worker"
    assert "none gave a token" in seq.failure.message
