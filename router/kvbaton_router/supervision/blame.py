"""Tells a request that crashes workers from one that was merely there when they died."""

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import combinations

from kvbaton.protocol.features import Feature
from kvbaton_router.supervision.state import Crash, Sequence, Stay, Worker

# Deaths closer together than this are one wave. It is also the time that a worker whose link
# broke has to come back before a sequence can be blamed for it.
QUIET_S = 3.0
_LONGEST_HOLD_S = 30.0
_CRASHES_TO_SUSPECT = 4  # wherever they happened
_ISOLATED_CRASHES_TO_CONVICT = 3  # wherever and whenever they happened
_REMEMBERED_DEATHS = 1024


class Verdict(Enum):
    CLEAR = auto()
    HOLD = auto()  # a suspect, which must wait until no worker has died for a while
    ISOLATE = auto()  # a suspect, which is to run in steps of its own
    GUILTY = auto()


class Blame:
    """Keeps the evidence against each sequence, which its next token wipes out.

    A token is a pure function of the record, so a request that crashes a worker does so at the
    same position every time. Two crashes at one position make a sequence a suspect. It is guilty
    if a third worker dies at that position too, in a step that held nothing else, while no other
    worker died for QUIET_S before and after. A wave of kills cannot give that evidence, and a
    broken link gives none at all: the same worker id comes back.
    """

    def __init__(self) -> None:
        # The times of the deaths that no suspect's step explains, by worker id and oldest first.
        self._unexplained: OrderedDict[str, float] = OrderedDict()

    def on_link_broken(self, worker: Worker, now: float) -> None:
        """Takes the worker for dead until `on_worker_back`. Call it while the stays are open."""
        sources = [stay for stay in worker.stays.values() if stay is stay.sequence.source]
        positions = _positions_in_flight(worker, sources)
        # A draining worker exits by itself once a broken link has taken its sequences.
        on_trial = [stay for stay in positions if stay.alone and worker.ready]
        if on_trial:
            _mark(on_trial, positions, worker, now, isolated=True)
            return
        _mark(sources, positions, worker, now, isolated=False)
        if worker.ready or worker.stays:  # otherwise it has merely finished its drain
            self._unexplained[worker.hello.id] = now
            if len(self._unexplained) > _REMEMBERED_DEATHS:
                self._unexplained.popitem(last=False)

    def on_worker_back(self, worker_id: str, sequences: Iterable[Sequence]) -> None:
        self._unexplained.pop(worker_id, None)
        for seq in sequences:
            if seq.crashes:
                seq.crashes = [crash for crash in seq.crashes if crash.worker_id != worker_id]

    def is_suspect(self, seq: Sequence) -> bool:
        if len(seq.crashes) >= _CRASHES_TO_SUSPECT:
            return True
        return any(_at_one_position(*pair) for pair in combinations(seq.crashes, 2))

    def verdict(self, seq: Sequence, now: float) -> Verdict:
        """Says what may be done with a sequence that has no worker."""
        if not self.is_suspect(seq):
            return Verdict.CLEAR
        waited_s = now - seq.crashes[-1].at
        if waited_s < QUIET_S:
            return Verdict.HOLD
        if self._is_guilty(seq.crashes):
            return Verdict.GUILTY
        if waited_s < _LONGEST_HOLD_S and not self._was_quiet_around(now):
            return Verdict.HOLD
        return Verdict.ISOLATE

    def _is_guilty(self, crashes: list[Crash]) -> bool:
        *earlier, latest = crashes
        repeats = sum(_at_one_position(latest, crash) for crash in earlier)
        if latest.isolated and repeats >= 2 and self._was_quiet_around(latest.at):
            return True
        return sum(crash.isolated for crash in crashes) >= _ISOLATED_CRASHES_TO_CONVICT

    def _was_quiet_around(self, moment: float) -> bool:
        """Looks at the latest death that came before the quiet time's end."""
        for died_at in reversed(self._unexplained.values()):
            if died_at < moment + QUIET_S:
                return died_at <= moment - QUIET_S
        return True


def _mark(
    stays: list[Stay], positions: dict[Stay, range], worker: Worker, now: float, *, isolated: bool
) -> None:
    for seq, interrupted in _by_sequence(stays, positions).items():
        seq.crashes.append(Crash(worker.hello.id, now, interrupted, isolated))


def _at_one_position(first: Crash, second: Crash) -> bool:
    start = max(first.positions.start, second.positions.start)
    return start < min(first.positions.stop, second.positions.stop)


def _positions_in_flight(worker: Worker, sources: list[Stay]) -> dict[Stay, range]:
    """Has an entry for each stay that was in a step of the worker."""
    positions: dict[Stay, range] = {}
    for epoch, start, end in worker.computing:
        if stay := worker.stays.get(epoch):
            positions[stay] = _span(positions.get(stay), range(start, end))
    reports_steps = Feature.STEP_REPORTS in worker.hello.features
    for stay in sources:
        length = len(stay.sequence.record.tokens)
        if stay.has_output:
            positions.setdefault(stay, range(length - 1, length + 1))
        elif stay.start_confirmed and not reports_steps:
            positions[stay] = range(length)
    return positions


def _by_sequence(stays: list[Stay], positions: dict[Stay, range]) -> dict[Sequence, range]:
    """Until their first tokens, the choices of a prompt are the same work and share its blame."""
    found: dict[Sequence, range] = {}
    prompts: dict[Sequence, range] = {}  # by the first choice
    for stay in stays:
        seq, interrupted = stay.sequence, positions.get(stay, range(0))
        if seq.num_generated:
            found[seq] = interrupted
        else:
            prompts[seq.siblings[0]] = _span(prompts.get(seq.siblings[0]), interrupted)
    for first, interrupted in prompts.items():
        for seq in first.siblings:
            if not (seq.num_generated or seq.paused):
                found[seq] = interrupted
    return found


def _span(first: range | None, second: range) -> range:
    if not (first and second):
        return first or second
    return range(min(first.start, second.start), max(first.stop, second.stop))
