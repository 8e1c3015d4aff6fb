"""The destination's half of a handoff: read leased blocks, and use them only after a commit."""

import itertools
from dataclasses import dataclass

from kvbaton.core.actions import Outbox, Read
from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence
from kvbaton.protocol.messages import Endpoint, Fetched, FetchFailed, Lease, Resume
from kvbaton.protocol.record import BLOCK_TOKENS


@dataclass(slots=True)
class _Import:
    source: Endpoint
    leased: list[int] | None = None  # until the first lease
    final: bool = False
    held: int = 0  # leading blocks that are here, from the cache or from reads
    read: Read | None = None
    has_read: bool = False
    reported: Fetched | None = None  # the latest word to the router that it has caught up
    # Reading has ended, well or badly. A commit covers only the reads before it was asked for,
    # so nothing is read after this, even if eviction takes the blocks.
    over: bool = False
    complete: bool = False


class Destination:
    """Reads the blocks that other workers have leased to this one.

    A read cannot be cancelled, so the blocks of one that is given up stay in quarantine until it
    ends. Reads in flight therefore hold at most half of the blocks outside quarantine, and a source
    with a read that hangs is read one block at a time until a read of it succeeds.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        pool: BlockPool,
        outbox: Outbox,
        counters: Counters,
        block_bytes: int,
        timeout_s: float,
    ) -> None:
        self.imports: dict[Sequence, _Import] = {}
        self.reading: dict[int, Sequence] = {}
        self.abandoned: dict[int, Read] = {}
        self.hung_sources: set[str] = set()
        # By read, abandoned or not, until it ends or is overdue.
        self._deadlines: dict[int, float] = {}
        self._read_ids = itertools.count()
        self._scheduler = scheduler
        self._pool = pool
        self._outbox = outbox
        self._counters = counters
        self._block_bytes = block_bytes
        self._timeout_s = timeout_s

    def receive(self, seq: Sequence, source: Endpoint) -> None:
        self.imports[seq] = _Import(source)

    def expects_stream(self) -> bool:
        """Whether a sequence that has output already waits only for its cut-over."""
        return any(
            state.reported and len(seq.record.tokens) > seq.record.prompt_len
            for seq, state in self.imports.items()
        )

    def on_lease(self, seq: Sequence, lease: Lease) -> None:
        if state := self.imports.get(seq):
            state.leased = (state.leased or []) + lease.blocks
            state.final = seq.may_preempt = lease.final
            seq.expected = min(lease.tokens, seq.record.max_len)

    def on_read(self, read_id: int, ok: bool) -> None:
        """The read has ended, and will write no more."""
        self._deadlines.pop(read_id, None)
        if abandoned := self.abandoned.pop(read_id, None):
            self._pool.lift(abandoned.local_blocks)
            self.hung_sources &= {read.source.name for read in self.abandoned.values()}
            return
        seq = self.reading.pop(read_id)
        state = self.imports[seq]
        assert state.read
        state.held += len(state.read.local_blocks)
        state.read = None
        if ok:
            state.has_read = True
            self.hung_sources.discard(state.source.name)
        else:
            self.fail(seq)

    def fail(self, seq: Sequence) -> None:
        self.imports[seq].over = True
        self._outbox.reply(seq, FetchFailed(seq.epoch))

    def resume(self, seq: Sequence, resume: Resume) -> None:
        if (state := self.imports.get(seq)) is None:
            return
        if state.read:
            self._scheduler.evict(seq)
        del self.imports[seq]
        seq.record.tokens = resume.tokens
        seq.record.computed_before = resume.computed_before
        seq.record.unscored = resume.unscored
        computed = seq.computed
        if resume.commit and state.complete:
            computed = max(computed, min(seq.expected, len(resume.tokens) - 1))
            blocks_read = state.held - seq.computed // BLOCK_TOKENS
            self._counters.kv_transfer_bytes += blocks_read * self._block_bytes
            self._counters.kv_transfers += 1
        else:
            self._counters.kv_transfer_failures += 1
        self._scheduler.resume(seq, computed)

    def admitted(self, seq: Sequence) -> None:
        self.imports[seq].held = seq.computed // BLOCK_TOKENS

    def evicting(self, seq: Sequence) -> None:
        if (state := self.imports.get(seq)) is None:
            return
        state.complete = False
        if read := state.read:
            # Nothing can cancel a read: its bytes may land at any later time.
            self._pool.quarantine(read.local_blocks)
            self.abandoned[read.id] = read
            del self.reading[read.id]
            state.read = None

    def drop(self, seq: Sequence) -> None:
        self.evicting(seq)
        self.imports.pop(seq, None)

    def expire(self, now: float) -> None:
        for read_id in [each for each, deadline in self._deadlines.items() if now >= deadline]:
            del self._deadlines[read_id]
            if seq := self.reading.get(read_id):
                self._scheduler.evict(seq)
                self.fail(seq)
            self.hung_sources.add(self.abandoned[read_id].source.name)

    def fetch(self, running: list[Sequence], now: float) -> None:
        for seq in running if self.imports else ():
            state = self.imports.get(seq)
            if state is None or state.leased is None or state.read or state.over:
                continue
            end = min(len(state.leased), len(seq.blocks))
            if state.held < end:
                self._start_read(seq, state, state.leased[state.held : end], now)
            elif state.held >= len(state.leased):
                self._report_caught_up(seq, state)

    def _start_read(self, seq: Sequence, state: _Import, remote: list[int], now: float) -> None:
        usable_blocks = self._pool.size - len(self._pool.quarantined)
        in_flight = (self.imports[each].read for each in self.reading.values())
        room = (usable_blocks + 1) // 2 - sum(len(read.local_blocks) for read in in_flight if read)
        if state.source.name in self.hung_sources:
            room = min(room, 1)
        if room <= 0:
            return  # a read in flight will end or time out
        remote = remote[:room]
        local = seq.blocks[state.held : state.held + len(remote)]
        state.read = Read(next(self._read_ids), state.source, remote, local)
        self._deadlines[state.read.id] = now + self._timeout_s
        self.reading[state.read.id] = seq
        self._outbox.actions.reads.append(state.read)

    def _report_caught_up(self, seq: Sequence, state: _Import) -> None:
        report = Fetched(seq.epoch, state.final, state.has_read)
        if report != state.reported:
            state.reported = report
            state.over = state.complete = state.final
            self._outbox.reply(seq, report)
