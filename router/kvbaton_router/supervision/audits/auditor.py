"""Chooses the sequences to audit, runs their investigations, and acts on what they find."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.protocol import messages as m
from kvbaton.protocol.features import Feature
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.audits.computation import Computation, known_answer_test
from kvbaton_router.supervision.audits.investigation import Finding, Investigation, Result, Steps
from kvbaton_router.supervision.audits.runner import ComputationRunner
from kvbaton_router.supervision.audits.trail import Trail
from kvbaton_router.supervision.fleet import GOLDEN_RATIO_FRACTION, Fleet
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Sequence, Worker

MAX_OPEN = 64
TIMEOUT_S = 600.0  # for each step of an investigation
_MAX_REPEATED_DISTRUSTS = 64
_AFTER_ALL_ARRIVALS = 1e12  # a time, so that a first test takes no sequence's place


class EndedAudit(NamedTuple):
    sequence: Sequence
    finding: Finding


@dataclass(eq=False, slots=True)
class _Audit:
    sequence: Sequence
    steps: Steps
    awaited: list[Computation]
    deadline: float = 0.0


class Auditor:
    """Gives each sequence that it has chosen exactly one finding, some time after its end.

    Its computations are no sequences of the supervisor's. So they count toward no limit, tenant or
    statistic of requests, and none is ever blamed for a crash.
    """

    def __init__(self, fleet: Fleet, assignments: Assignments, outbox: Outbox, rate: float) -> None:
        self.open: list[_Audit] = []
        self.runner = ComputationRunner(fleet, assignments, outbox)
        self._ended: list[EndedAudit] = []
        # The latest, for workers that join later or were cut off at the time.
        self._distrusts: deque[m.Distrust] = deque(maxlen=_MAX_REPEATED_DISTRUSTS)
        self._first_tests: dict[Worker, Computation] = {}  # that will give their known answers
        self._draws = itertools.count()
        self._fleet = fleet
        self._outbox = outbox
        self._rate = rate

    def on_submitted(self, seq: Sequence) -> None:
        """It chooses evenly among prompts, in an order that follows no period of the load."""
        if seq is seq.siblings[0] and (next(self._draws) * GOLDEN_RATIO_FRACTION) % 1 < self._rate:
            seq.trail = Trail()

    def on_ended(self, seq: Sequence) -> None:
        trail = seq.trail
        if trail is None:
            return
        is_exact = all(Feature.AUDITS in leg.worker.features for leg in trail.legs)
        if not (trail.scores and is_exact and seq.fingerprint) or len(self.open) >= MAX_OPEN:
            self._ended.append(EndedAudit(seq, Finding(Result.SKIPPED)))
            return
        investigation = Investigation(seq.record, trail, seq.fingerprint, self._fleet.workers)
        self.open.append(_Audit(seq, investigation.steps(), awaited=[]))

    def on_worker(self, worker: Worker) -> None:
        """A worker's first answer is taken to be right, since it has passed its start-up probe."""
        if Feature.AUDITS not in worker.hello.features:
            return
        for distrust in self._distrusts:
            self._outbox.send(worker, distrust)
        if self._rate and not worker.status.known_answer:
            self._first_tests[worker] = known_answer_test(worker, _AFTER_ALL_ARRIVALS, priority=0)
            self.runner.add(self._first_tests[worker])

    def poll(self, now: float) -> list[EndedAudit]:
        """Returns the audits that have ended since the last call."""
        if self.open or self._first_tests:
            for audit in list(self.open):
                self._advance(audit, now)
            self.runner.advance(now)
            self._note_known_answers()
        ended, self._ended = self._ended, []
        return ended

    def _note_known_answers(self) -> None:
        for worker, test in list(self._first_tests.items()):
            if test.has_ended:
                del self._first_tests[worker]
                if test.is_complete:
                    self._outbox.send(worker, m.KnownAnswer(test.digest()))

    def _advance(self, audit: _Audit, now: float) -> None:
        if now >= audit.deadline:
            for computation in audit.awaited:
                self.runner.give_up(computation)
        while all(computation.has_ended for computation in audit.awaited):
            try:
                audit.awaited = next(audit.steps)
            except StopIteration as stop:
                self._end(audit, stop.value)
                return
            audit.deadline = now + TIMEOUT_S
            for computation in audit.awaited:
                self.runner.add(computation)

    def _end(self, audit: _Audit, finding: Finding) -> None:
        self.open.remove(audit)
        self._ended.append(EndedAudit(audit.sequence, finding))
        for suspect in finding.suspects:
            distrust = m.Distrust(suspect.origin, finding.is_proven)
            self._distrusts.append(distrust)
            for worker in self._fleet.workers.values():
                if Feature.AUDITS in worker.hello.features:
                    self._outbox.send(worker, distrust)
