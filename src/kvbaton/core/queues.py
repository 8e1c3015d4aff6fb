"""A scheduler's queues, and the rules that say whose turn it is."""

from bisect import insort

from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.sequence import Sequence, SequencePhase
from kvbaton.protocol.record import BLOCK_TOKENS, Age


def _arrival(seq: Sequence) -> Age:
    return seq.record.arrival


def _place_in_line(seq: Sequence) -> Age:
    return seq.place_in_line


def _prefill_demand(seq: Sequence) -> int:
    """A window's blocks can limit a prefill to less than a step has room for."""
    if not seq.block_table.window_tables:
        return seq.num_tokens_to_compute
    return min(seq.num_tokens_to_compute, seq.block_table.capacity - seq.num_computed_tokens)


class Queues:
    """Keeps a worker's sequences in order, and says which is admitted next and which may preempt.

    A sequence is in the list for its phase, so it must be removed before its phase changes to that
    of another list, and added again afterwards. Nothing here changes a sequence or a block.
    """

    def __init__(self, prefix_cache: PrefixCache, max_batch_tokens: int) -> None:
        # Those that have a slot, RUNNING and RECEIVING, in the order of their arrival.
        self.running: list[Sequence] = []
        # These two lists are sorted by `_place_in_line`.
        self.waiting: list[Sequence] = []
        self.waiting_to_receive: list[Sequence] = []  # these need blocks, but no tokens of a step
        self._prefix_cache = prefix_cache
        self._max_batch_tokens = max_batch_tokens

    def add(self, seq: Sequence) -> None:
        queue = self._queue_of(seq)
        insort(queue, seq, key=_arrival if queue is self.running else _place_in_line)

    def remove(self, seq: Sequence) -> None:
        self._queue_of(seq).remove(seq)

    def running_that_arrived_before(self, seq: Sequence) -> list[Sequence]:
        return [other for other in self.running if _arrival(other) < _arrival(seq)]

    def outranks_all_running(self, seq: Sequence) -> bool:
        """Whether a waiting sequence may take its room from the running ones.

        It must have arrived before all of them. It must also be older than all, or a long prompt
        would preempt the streams that had passed it.

        For an incoming sequence, arrival is enough if one here waits for another worker in turn.
        Otherwise two workers could each be full of sequences that wait for room on the other.
        """
        if seq.awaits_cut:
            return False
        if self.running and _arrival(self.running[0]) <= _arrival(seq):
            return False
        if seq.is_incoming and any(other.awaits_destination for other in self.running):
            return True
        place = _place_in_line(seq)
        return all(place < _place_in_line(other) for other in self.running)

    def next_in_line(self) -> Sequence | None:
        """Returns the first sequence in line that is ready, unless an incoming one may preempt."""
        heads = self.waiting_to_receive[:1]
        first = next(filter(self._may_start, self.waiting), None)
        if first and self._step_has_room_for(first) and not self._awaits_shared_prefix(first):
            heads.append(first)
        if any(map(self.outranks_all_running, self.waiting_to_receive)):
            # Only the first arrival keeps the room. Any other would be preempted for it again.
            outranking = filter(self.outranks_all_running, heads + self.waiting_to_receive)
            return min(outranking, key=_arrival)
        return min(heads, key=_place_in_line, default=None)

    def _may_start(self, seq: Sequence) -> bool:
        """A sequence that may not start is passed over, and holds up none behind it."""
        if seq.awaits_grammar:
            return False
        if seq.isolated:  # one runs at a time
            return not any(other.isolated for other in self.running)
        return True

    def _step_has_room_for(self, seq: Sequence) -> bool:
        """A prompt that was admitted before its turn would only hold blocks and miss cache hits."""
        demands = (_prefill_demand(other) for other in self._running_before(seq))
        num_prefill_tokens = sum(num_tokens for num_tokens in demands if num_tokens > 1)
        return num_prefill_tokens < self._max_batch_tokens

    def _awaits_shared_prefix(self, seq: Sequence) -> bool:
        """Whether another sequence is about to compute this one's first uncached block."""
        hashes = seq.reusable_hashes()
        index = self._prefix_cache.match(hashes, seq.block_table.groups)
        if index == len(hashes):
            return False
        block_end = (index + 1) * BLOCK_TOKENS
        for other in self._computed_next_without(seq):
            if index < len(other.block_hashes) and other.block_hashes[index] == hashes[index]:
                will_reach = other.num_planned_tokens + other.num_tokens_to_compute
                if other.num_computed_tokens < block_end <= will_reach:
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
            return self.waiting
        if seq.phase is SequencePhase.WAITING_TO_RECEIVE:
            return self.waiting_to_receive
        return self.running
