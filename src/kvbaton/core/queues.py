"""A scheduler's queues, and the rules that say whose turn it is."""

from bisect import insort
from functools import partial
from itertools import islice, takewhile

from kvbaton.core.flows import Flows, FlowShare
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence, SequencePhase
from kvbaton.core.state_table import StateTable
from kvbaton.protocol.record import BLOCK_TOKENS, Age


def _precedence(seq: Sequence) -> Age:
    return seq.precedence


def _place_in_line(seq: Sequence) -> Age:
    return seq.place_in_line


def _prefill_demand(seq: Sequence) -> int:
    """A window's blocks can limit a prefill to less than a step has room for."""
    if not seq.block_table.window_tables:
        return seq.num_tokens_to_compute
    return min(seq.num_tokens_to_compute, seq.block_table.capacity - seq.num_computed_tokens)


def _shares(seq: Sequence, hashes: list[bytes], end: int) -> bool:
    """Whether a running sequence begins with the first `end` tokens of those blocks."""
    index = end // BLOCK_TOKENS - 1
    own = seq.block_hashes
    return index < len(own) and index < len(hashes) and own[index] == hashes[index]


def _will_reach(seq: Sequence, end: int) -> bool:
    """Whether a running sequence has yet to compute up to that position, and is about to."""
    return seq.num_computed_tokens < end <= seq.num_planned_tokens + seq.num_tokens_to_compute


def _may_yield(seq: Sequence, running: Sequence, *, outranks_all: bool) -> bool:
    """Whether a running sequence may be preempted for one that waits."""
    if running.share.standing > seq.share.standing:
        return not seq.awaits_cut and _precedence(running) > _precedence(seq)
    # Flows take turns to start their sequences, so one that arrived later may rightly be running.
    is_new = not (seq.is_incoming or seq.is_in_mid_stream)
    if is_new and running.share is not seq.share:
        return False
    return outranks_all


def _whose_turn(firsts: list[Sequence]) -> Sequence | None:
    """Chooses among the flows' first sequences. Of equal standings, the least served wins."""
    oldest = min(firsts, key=_place_in_line, default=None)
    if oldest is None or oldest.is_in_mid_stream:
        return oldest
    peers = [seq for seq in firsts if seq.share.standing == oldest.share.standing]
    return min(peers, key=lambda seq: (seq.share.service, seq.place_in_line))


class Queues:
    """Keeps a worker's sequences in order, and says which is admitted next and which may preempt.

    A sequence belongs to its flow from `join` to `leave`. It is in the list for its phase, so it
    must be removed before its phase changes to that of another list, and added again afterwards.
    Nothing here changes a block.
    """

    def __init__(self, prefix_cache: PrefixCache, max_batch_tokens: int) -> None:
        # Those that have a slot, RUNNING and RECEIVING, sorted by `_precedence`.
        self.running: list[Sequence] = []
        # These lists are sorted by `_place_in_line`. A flow with nothing waiting has none.
        self.waiting: dict[FlowShare, list[Sequence]] = {}
        self.waiting_to_receive: list[Sequence] = []  # these need blocks, but no tokens of a step
        self.flows = Flows()
        self.admits_isolated = True  # written by SuspectPause
        self._prefix_cache = prefix_cache
        self._max_batch_tokens = max_batch_tokens

    def join(self, seq: Sequence) -> None:
        seq.share = self.flows.join(seq.record)
        self.add(seq)
        self._update_standings()

    def leave(self, seq: Sequence) -> None:
        self.remove(seq)
        self.flows.leave(seq.record)
        self._update_standings()

    def _update_standings(self) -> None:
        """Only arrivals and ends change the order, or preemptions could undo each other."""
        if self.flows.find_heavy(len(self.running)):
            self.running.sort(key=_precedence)
            self.waiting_to_receive.sort(key=_place_in_line)

    def add(self, seq: Sequence) -> None:
        if seq.phase is SequencePhase.WAITING and seq.share not in self.waiting:
            self.flows.begin_waiting(seq.share, list(self.waiting))
            self.waiting[seq.share] = []
        queue = self._queue_of(seq)
        insort(queue, seq, key=_precedence if queue is self.running else _place_in_line)

    def remove(self, seq: Sequence) -> None:
        queue = self._queue_of(seq)
        queue.remove(seq)
        if seq.phase is SequencePhase.WAITING and not queue:
            del self.waiting[seq.share]

    def running_that_precede(self, seq: Sequence) -> list[Sequence]:
        return [other for other in self.running if _precedence(other) < _precedence(seq)]

    def preemptible_for(self, seq: Sequence) -> list[Sequence]:
        """Returns the last running sequences, as far as a waiting one may take their room."""
        outranks_all = self.outranks_all_running(seq)
        may_yield = partial(_may_yield, seq, outranks_all=outranks_all)
        return list(takewhile(may_yield, reversed(self.running)))

    def outranks_all_running(self, seq: Sequence) -> bool:
        """Whether a waiting sequence may take its room from the running ones.

        It must have arrived before all of them. It must also be older than all, or a long prompt
        would preempt the streams that had passed it.

        For an incoming sequence, arrival is enough if one here waits for another worker in turn.
        Otherwise two workers could each be full of sequences that wait for room on the other.
        """
        if seq.awaits_cut:
            return False
        if self.running and _precedence(self.running[0]) <= _precedence(seq):
            return False
        if seq.is_incoming and any(other.awaits_destination for other in self.running):
            return True
        place = _place_in_line(seq)
        return all(place < _place_in_line(other) for other in self.running)

    def next_in_line(self, *, only_base_model: bool = False) -> Sequence | None:
        """Returns the first sequence in line that is ready, unless an incoming one may preempt."""
        may_start = partial(self._may_start, only_base_model=only_base_model)
        heads = list(islice(filter(may_start, self.waiting_to_receive), 1))
        firsts = (next(filter(may_start, queue), None) for queue in self.waiting.values())
        first = _whose_turn([seq for seq in firsts if seq])
        if first and self._step_has_room_for(first) and not self._awaits_shared_prefix(first):
            heads.append(first)
        if not only_base_model and any(map(self.outranks_all_running, self.waiting_to_receive)):
            # Only the first arrival keeps the room. Any other would be preempted for it again.
            outranking = filter(self.outranks_all_running, heads + self.waiting_to_receive)
            return min(outranking, key=_precedence)
        return min(heads, key=_place_in_line, default=None)

    def _may_start(self, seq: Sequence, *, only_base_model: bool) -> bool:
        """A sequence that may not start is passed over, and holds up none behind it."""
        if only_base_model and seq.record.adapter:
            return False
        if seq.is_incoming:
            return True
        if seq.awaits_grammar or seq.awaits_prefix:
            return False
        if seq.isolated:  # one runs at a time
            return self.admits_isolated and not any(other.isolated for other in self.running)
        return True

    def _step_has_room_for(self, seq: Sequence) -> bool:
        """A prompt that was admitted before its turn would only hold blocks and miss cache hits."""
        demands = (_prefill_demand(other) for other in self._running_before(seq))
        num_prefill_tokens = sum(num_tokens for num_tokens in demands if num_tokens > 1)
        return num_prefill_tokens < self._max_batch_tokens

    def _awaits_shared_prefix(self, seq: Sequence) -> bool:
        """Whether another sequence is about to compute this one's first uncached block."""
        hashes = seq.reusable_hashes()
        if state := seq.block_table.state:
            return self._awaits_shared_state(seq, hashes, state)
        num_hits = self._prefix_cache.match(hashes, seq.block_table.groups)
        if num_hits == len(hashes):
            return False
        end = (num_hits + 1) * BLOCK_TOKENS
        others = self._computed_next_without(seq)
        return any(_will_reach(other, end) for other in others if _shares(other, hashes, end))

    def _awaits_shared_state(self, seq: Sequence, hashes: list[bytes], state: StateTable) -> bool:
        """It waits for a checkpoint that it could start from.

        It also waits for the KV that it shares. That shows where the two part, so that this one
        saves a checkpoint there for the next.
        """
        groups, interval = seq.block_table.groups, state.group.checkpoint_interval
        num_hit_tokens = self._prefix_cache.match(hashes, groups) * BLOCK_TOKENS
        num_shared_tokens = self._prefix_cache.match_full_groups(hashes, groups) * BLOCK_TOKENS
        next_position = state.group.last_checkpoint(num_shared_tokens) + interval
        for other in self._computed_next_without(seq):
            if not _shares(other, hashes, num_hit_tokens + interval):
                continue  # as most do, and this is asked at every poll
            for position in [*other.checkpoint_positions(after=num_hit_tokens), next_position]:
                if _shares(other, hashes, position) and _will_reach(other, position):
                    return True
        return False

    def _computed_next_without(self, seq: Sequence) -> list[Sequence]:
        """Returns the older running sequences, and the prefill that is next after those."""
        younger_prefills = [
            other
            for other in self.running
            if other.place_in_line > seq.place_in_line
            and other.num_computed_tokens < len(other.record.tokens) - 1
        ]
        return self._running_before(seq) + sorted(younger_prefills, key=_place_in_line)[:1]

    def _running_before(self, seq: Sequence) -> list[Sequence]:
        place = seq.place_in_line
        return [other for other in self.running if other.place_in_line < place]

    def _queue_of(self, seq: Sequence) -> list[Sequence]:
        if seq.phase is SequencePhase.WAITING:
            return self.waiting[seq.share]
        if seq.phase is SequencePhase.WAITING_TO_RECEIVE:
            return self.waiting_to_receive
        return self.running
