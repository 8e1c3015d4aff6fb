"""The tables of phases allow exactly the transitions that the code takes, and no unsafe one."""

from itertools import product

import pytest

from kvbaton.core.destination import IMPORT_TRANSITIONS, Import, ImportPhase
from kvbaton.core.sequence import SEQUENCE_TRANSITIONS, Sequence
from kvbaton.core.source import EXPORT_TRANSITIONS, Export, ExportPhase
from kvbaton.protocol import messages as m
from kvbaton.protocol.record import Record, Sampling
from kvbaton.protocol.transitions import IllegalTransition
from kvbaton_router.supervision.phases import (
    ASSIGNMENT_TRANSITIONS,
    HANDOFF_TRANSITIONS,
    TRANSFER_TRANSITIONS,
    HandoffPhase,
)
from kvbaton_router.supervision.state import Assignment, Handoff, Transfer
from tests.sim.chaos import run_seed
from tests.sim.nodes import fingerprint
from tests.sim.scenes import assert_exact, prompt, scene

TABLES = {
    Sequence: SEQUENCE_TRANSITIONS,
    Export: EXPORT_TRANSITIONS,
    Import: IMPORT_TRANSITIONS,
    Assignment: ASSIGNMENT_TRANSITIONS,
    Handoff: HANDOFF_TRANSITIONS,
    Transfer: TRANSFER_TRANSITIONS,
}
ALLOWED = {(old, new) for table in TABLES.values() for old in table for new in table[old]}


def in_phase(owner, phase):
    instance = owner.__new__(owner)
    instance.phase = phase
    return instance


def record_changes_of_phase(monkeypatch):
    """Returns a set that gains each (old, new) pair, whether or not `move_to` made the change."""
    taken = set()

    def set_attribute(instance, name, value):
        if name == "phase" and hasattr(instance, "phase"):
            taken.add((instance.phase, value))
        object.__setattr__(instance, name, value)

    for owner in TABLES:
        monkeypatch.setattr(owner, "__setattr__", set_attribute)
    return taken


@pytest.mark.parametrize("owner", TABLES, ids=lambda owner: owner.__name__)
def test_a_transition_that_is_not_in_the_table_raises_and_changes_nothing(owner):
    phases = type(next(iter(TABLES[owner])))
    for old, new in product(phases, repeat=2):
        instance = in_phase(owner, old)
        if (old, new) in ALLOWED:
            instance.move_to(new)
            assert instance.phase is new
        else:
            with pytest.raises(IllegalTransition):
                instance.move_to(new)
            assert instance.phase is old


@pytest.mark.parametrize(
    ("phase", "only_after"),
    [
        (ExportPhase.COMMITTED, ExportPhase.CUT),
        (ImportPhase.COMMITTED, ImportPhase.FETCHED),
        (ImportPhase.FETCHED, ImportPhase.READING),
        (ImportPhase.READING, ImportPhase.AWAITING_LEASE),
        (HandoffPhase.COMMITTING, HandoffPhase.CUT),
    ],
    ids=str,
)
def test_a_commit_follows_the_cut_and_one_whole_read(phase, only_after):
    assert {old for old, new in ALLOWED if new is phase} == {only_after}


def hand_off_to_another_fingerprint():
    world, router = scene("prefill", "decode")
    object.__setattr__(world.workers[1].engine.config, "fingerprint", fingerprint(1))
    seq = router.submit(prompt(40), max_tokens=5)
    world.finish()
    assert_exact(seq)


def cut_before_the_first_lease():
    """Export and Cut come in one frame, while the sequence is in no step."""
    world, router = scene("mixed")
    (worker,) = world.workers
    seq = router.submit(prompt(40), max_tokens=50)
    world.run_until(lambda: seq.output)
    engine, link, epoch = worker.engine, router.links[worker.name], seq.assignment.epoch
    engine.on_congestion(link.id, True)
    while worker.plans:
        engine.on_step(worker.device.runner.step(worker.plans.popleft()), 0.01)
    engine.on_message(link.id, m.Export(epoch))
    engine.on_message(link.id, m.Cut(epoch))
    messages = engine.poll(worker.clock).messages[link.id]
    assert [each.final for each in messages if isinstance(each, m.Lease)] == [True]


def send_a_final_lease_unasked():
    world, router = scene("mixed", "mixed")
    seq = router.submit(prompt(40), max_tokens=500)
    world.run_until(lambda: seq.output)
    source_id = seq.assignment.worker.hello.id
    router.act(router.supervisor.drain, source_id)
    world.run_until(lambda: seq.handoff)
    router.supervisor.on_message(source_id, m.Lease(seq.assignment.epoch, [], 0, final=True))
    assert seq.handoff.phase is HandoffPhase.CUT


def lose_the_blocks_between_the_last_read_and_the_commit():
    world, router = scene("prefill", ("decode", {"blocks": 4}))
    seq = router.submit(prompt(40), max_tokens=5)
    world.run_until(lambda: world.seen(m.Fetched, final=True))
    router.links["prefill-0"].delay(router, 1)
    earlier = Record((-1.0, ""), prompt(60), 60, Sampling(1))
    router.links["decode-1"].to_worker([m.Run(999, earlier)])
    world.finish()
    assert_exact(seq)


def test_the_code_takes_every_transition_in_the_tables_and_no_other(monkeypatch):
    taken = record_changes_of_phase(monkeypatch)
    # No seed leads to these four.
    hand_off_to_another_fingerprint()
    cut_before_the_first_lease()
    send_a_final_lease_unasked()
    lose_the_blocks_between_the_last_read_and_the_commit()
    for seed in range(1500):
        run_seed(seed)
        if taken >= ALLOWED:
            break
    assert taken == ALLOWED
