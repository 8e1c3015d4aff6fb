"""Tells a request that crashes workers from one that was merely there when they died."""

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import combinations

from kvbaton.protocol.features import Feature
from kvbaton_router.supervision.state import Assignment, Crash, Sequence, Worker

# Deaths closer together than this are one wave. It is also the time that a worker whose link
# broke has to come back before a sequence can be blamed for it.
QUIET_S = 3.0
_MAX_HOLD_S = 30.0
_CRASHES_TO_SUSPECT = 4  # at any positions
_EARLIER_CRASHES_TO_CONVICT = 2  # at the position of an isolated crash
_ISOLATED_CRASHES_TO_CONVICT = 3  # at any positions, and in a wave or not
_REMEMBERED_DEATHS = 1024


class Verdict(Enum):
    CLEAR = auto()
    HOLD = auto()  # a suspect, which must wait until no worker has died for a while
    ISOLATE = auto()  # a suspect, which is to run in steps of its own
    GUILTY = auto()


class Blame:
    """Gathers the evidence against each sequence in its `crashes`, which its next token wipes out.

    A token is a pure function of the record, so a request that crashes a worker does so at the
    same position every time. Two crashes at one position make a sequence a suspect. It is guilty
    if a third worker dies at that position too, in a step that held nothing else, while no other
    worker died for QUIET_S before and after. A wave of kills cannot give that evidence, and a
    broken link gives none at all: the same worker id comes back.
    """

    def __init__(self) -> None:
        # The times of the deaths that no isolated step explains, by worker id and oldest first.
        self._unexplained_deaths: OrderedDict[str, float] = OrderedDict()

    def on_link_broken(self, worker: Worker, now: float) -> None:
        """Takes the worker for dead until `on_worker_back`. Its assignments must still be open."""
        # A handoff's destination has computed nothing for the sequence.
        present = [each for each in worker.assignments.values() if each is each.sequence.assignment]
        positions = _positions_in_flight(worker, present)
        # A draining worker exits by itself once a broken link has taken its sequences.
        on_trial = [each for each in positions if each.isolated and worker.ready]
        for seq, interrupted in _by_sequence(on_trial or present, positions).items():
            seq.crashes.append(Crash(worker.hello.id, now, interrupted, isolated=bool(on_trial)))
        has_finished_drain = not worker.ready and not worker.assignments
        if not on_trial and not has_finished_drain:
            self._unexplained_deaths[worker.hello.id] = now
            if len(self._unexplained_deaths) > _REMEMBERED_DEATHS:
                self._unexplained_deaths.popitem(last=False)

    def on_worker_back(self, worker_id: str, sequences: Iterable[Sequence]) -> None:
        """A worker's id is new at each start, so one that comes back had only lost its link."""
        self._unexplained_deaths.pop(worker_id, None)
        for seq in sequences:
            if seq.crashes:
                seq.crashes = [crash for crash in seq.crashes if crash.worker_id != worker_id]

    def is_suspect(self, seq: Sequence) -> bool:
        if len(seq.crashes) >= _CRASHES_TO_SUSPECT:
            return True
        pairs = combinations(seq.crashes, 2)
        return any(_share_a_position(first, second) for first, second in pairs)

    def verdict(self, seq: Sequence, now: float) -> Verdict:
        """Says what may be done with a sequence that has no worker."""
        if not self.is_suspect(seq):
            return Verdict.CLEAR
        waited_s = now - seq.crashes[-1].at
        if waited_s < QUIET_S:
            return Verdict.HOLD
        if self._is_guilty(seq.crashes):
            return Verdict.GUILTY
        if waited_s < _MAX_HOLD_S and not self._was_quiet_around(now):
            return Verdict.HOLD
        return Verdict.ISOLATE

    def _is_guilty(self, crashes: list[Crash]) -> bool:
        *earlier, latest = crashes
        alike = [crash for crash in earlier if _share_a_position(latest, crash)]
        is_repeated = len(alike) >= _EARLIER_CRASHES_TO_CONVICT
        if latest.isolated and is_repeated and self._was_quiet_around(latest.at):
            return True
        isolated = [crash for crash in crashes if crash.isolated]
        return len(isolated) >= _ISOLATED_CRASHES_TO_CONVICT

    def _was_quiet_around(self, moment: float) -> bool:
        """Whether no worker died unexplained within QUIET_S of that moment, before or after."""
        for died_at in reversed(self._unexplained_deaths.values()):
            if died_at < moment + QUIET_S:
                return died_at <= moment - QUIET_S
        return True


def _share_a_position(first: Crash, second: Crash) -> bool:
    start = max(first.positions.start, second.positions.start)
    return start < min(first.positions.stop, second.positions.stop)


def _positions_in_flight(worker: Worker, present: list[Assignment]) -> dict[Assignment, range]:
    """Returns what the worker's steps were computing, for each assignment that was in one."""
    positions: dict[Assignment, range] = {}
    for epoch, start, end in worker.chunks_in_flight:
        if assignment := worker.assignments.get(epoch):
            positions[assignment] = _covering(positions.get(assignment), range(start, end))
    reports_steps = Feature.STEP_REPORTS in worker.hello.features
    for assignment in present:
        length = len(assignment.sequence.record.tokens)
        if assignment.has_output:  # decodes are not reported, and two may have been in flight
            positions.setdefault(assignment, range(length - 1, length + 1))
        elif assignment.has_reported_start and not reports_steps:
            positions[assignment] = range(length)
    return positions


def _by_sequence(
    assignments: list[Assignment], positions: dict[Assignment, range]
) -> dict[Sequence, range]:
    """Until their first tokens, the choices of a prompt are the same work and share its blame."""
    by_sequence: dict[Sequence, range] = {}
    by_first_choice: dict[Sequence, range] = {}
    for assignment in assignments:
        seq = assignment.sequence
        interrupted = positions.get(assignment, range(0))
        if seq.num_generated:
            by_sequence[seq] = interrupted
        else:
            first = seq.siblings[0]
            by_first_choice[first] = _covering(by_first_choice.get(first), interrupted)
    for first, interrupted in by_first_choice.items():
        for seq in first.siblings:
            if not (seq.num_generated or seq.suspended):
                by_sequence[seq] = interrupted
    return by_sequence


def _covering(first: range | None, second: range) -> range:
    """Returns the shortest range that has the positions of both."""
    if not first:
        return second
    if not second:
        return first
    return range(min(first.start, second.start), max(first.stop, second.stop))
