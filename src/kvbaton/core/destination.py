"""The destination's half of a handoff: read leased blocks, and use them only after a commit."""

from dataclasses import dataclass, field
from enum import Enum, auto

from kvbaton.core.actions import Outbox, Read
from kvbaton.core.blocks import BlockPool
from kvbaton.core.counters import Counters
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence, SequencePhase
from kvbaton.core.trust import Trust
from kvbaton.protocol.cache_groups import num_leased_blocks
from kvbaton.protocol.messages import Endpoint, Fetched, FetchFailed, Lease, Resume
from kvbaton.protocol.origins import with_source
from kvbaton.protocol.transitions import transition


class ImportPhase(Enum):
    """Nothing leads back to READING: a commit covers only the reads before it was asked for."""

    AWAITING_LEASE = auto()
    READING = auto()  # it reads blocks as they are leased
    FETCHED = auto()  # it has every block of the final lease, and has told the router
    FAILED = auto()  # it cannot get the blocks, and has told the router
    EVICTED = auto()  # it had every block, and lost them to an earlier arrival
    COMMITTED = auto()  # the sequence goes on from the KV that was read
    RECOMPUTING = auto()  # the sequence goes on from its record


# In every phase but FETCHED, Resume leads to RECOMPUTING whether or not it brings a commit.
IMPORT_TRANSITIONS: dict[ImportPhase, set[ImportPhase]] = {
    ImportPhase.AWAITING_LEASE: {
        ImportPhase.READING,  # the first Lease comes
        ImportPhase.FAILED,  # the source has another fingerprint
        ImportPhase.RECOMPUTING,
    },
    ImportPhase.READING: {
        ImportPhase.FETCHED,  # it catches up with the final lease
        ImportPhase.FAILED,  # a read fails or passes its deadline, or the lease does not fit
        ImportPhase.RECOMPUTING,
    },
    ImportPhase.FETCHED: {
        ImportPhase.COMMITTED,  # Resume comes with a commit
        ImportPhase.RECOMPUTING,  # Resume comes without one
        ImportPhase.EVICTED,  # the sequence is preempted
    },
    ImportPhase.FAILED: {ImportPhase.RECOMPUTING},
    ImportPhase.EVICTED: {ImportPhase.RECOMPUTING},
    ImportPhase.COMMITTED: set(),
    ImportPhase.RECOMPUTING: set(),
}


@dataclass(slots=True)
class Import:
    """The KV of one incoming sequence, on its way here."""

    source: Endpoint
    phase: ImportPhase = ImportPhase.AWAITING_LEASE
    leased_blocks: list[int] = field(default_factory=list)  # of KV, in the source's pool
    leased_state: list[int] = field(default_factory=list)  # which only the final lease has
    lease_is_final: bool = False
    # These count since the sequence's admission, and with the read in flight.
    num_filled_blocks: int = 0  # the first leased ones, from the prefix cache or from reads
    num_read_blocks: int = 0  # of those
    num_state_pages: int = 0  # of this worker's, that reads have filled
    read: Read | None = None  # in flight; there is one at a time, and only while READING
    has_read: bool = False  # a read has succeeded, which shows that the transport works
    last_report: Fetched | None = None

    def move_to(self, phase: ImportPhase) -> None:
        self.phase = transition(IMPORT_TRANSITIONS, self.phase, phase)


class Destination:
    """Reads the blocks that other workers have leased to this one.

    A read of memory that the source has reused succeeds too. So nothing that was read is computed
    on, or enters the prefix cache, until Resume says that the source has committed. In every other
    case the sequence is recomputed from its record.

    A read cannot be cancelled, so the blocks of one that is abandoned stay in quarantine until it
    ends. Reads in flight therefore hold at most half of the blocks outside quarantine, and a source
    with a read that hangs is read one block at a time, until a read of it succeeds or none hangs.

    A Lease or a Resume for a sequence that is not incoming is ignored.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        outbox: Outbox,
        counters: Counters,
        trust: Trust,
        block_bytes: int,
        state_bytes: int,
        timeout_s: float,
    ) -> None:
        self.imports: dict[Sequence, Import] = {}
        self.reading: dict[int, Sequence] = {}  # by the id of its read in flight
        self.abandoned_reads: dict[int, Read] = {}  # by id
        self.hung_sources: set[str] = set()  # with an overdue read, and no success since
        self._deadlines: dict[int, float] = {}  # by read, abandoned or not, until it is overdue
        self._scheduler = scheduler
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._outbox = outbox
        self._counters = counters
        self._trust = trust
        self._block_bytes = block_bytes
        self._state_bytes = state_bytes
        self._timeout_s = timeout_s

    def expects_decode(self) -> bool:
        """Whether a sequence that is decoding elsewhere has caught up, and so is about to move."""
        return any(
            incoming.last_report and len(seq.record.tokens) > seq.record.prompt_len
            for seq, incoming in self.imports.items()
        )

    # What the router sends

    def begin(self, seq: Sequence, source: Endpoint, *, same_fingerprint: bool) -> None:
        self.imports[seq] = Import(source)
        self._scheduler.pause(seq)
        self._scheduler.reserve(seq, 0, is_cut=False)
        if not same_fingerprint:
            self._fail(seq)

    def on_lease(self, seq: Sequence, lease: Lease) -> None:
        incoming = self.imports.get(seq)
        if incoming is None or incoming.lease_is_final:
            return
        if incoming.phase is ImportPhase.AWAITING_LEASE:
            incoming.move_to(ImportPhase.READING)
        incoming.leased_blocks += lease.blocks
        incoming.lease_is_final = lease.final
        self._scheduler.reserve(seq, lease.tokens, is_cut=lease.final)
        if lease.final and incoming.phase is ImportPhase.READING:
            num_expected = num_leased_blocks(seq.block_table.groups, lease.tokens)
            incoming.leased_state = incoming.leased_blocks[num_expected:]
            del incoming.leased_blocks[num_expected:]
            agrees_on_state = bool(incoming.leased_state) == bool(seq.block_table.state)
            if len(incoming.leased_blocks) < num_expected or not agrees_on_state:
                # The source has other cache groups.
                if incoming.read:
                    self._scheduler.evict(seq)
                self._fail(seq)

    def on_resume(self, seq: Sequence, resume: Resume) -> None:
        incoming = self.imports.get(seq)
        if incoming is None:
            return
        is_committed = resume.commit and incoming.phase is ImportPhase.FETCHED
        origins = with_source(resume.origins, incoming.source.name)
        if not self._trust.accepts(origins):
            is_committed = False
        if seq.block_table.state and seq.num_leased_tokens >= len(resume.tokens):
            is_committed = False  # the last token must be computed, and a state cannot go back
        # Its hits in the full groups are of no use without the others. Admission will look for all.
        needs_more = seq.phase is SequencePhase.RECEIVING and not seq.block_table.all_are_full
        # No step may write to the blocks that a read can still write to.
        if incoming.read or (needs_more and not is_committed):
            self._scheduler.evict(seq)
        del self.imports[seq]
        num_valid_tokens = seq.num_computed_tokens  # from this worker's own prefix cache
        if is_committed:
            incoming.move_to(ImportPhase.COMMITTED)
            # The last token is always computed, since its logits are needed.
            num_read_tokens = min(seq.num_leased_tokens, len(resume.tokens) - 1)
            num_valid_tokens = max(num_valid_tokens, num_read_tokens)
            kv_bytes = incoming.num_read_blocks * self._block_bytes
            self._counters.kv_transfer_bytes += kv_bytes + self._state_bytes
            self._counters.kv_transfers += 1
            self._scheduler.add_origins(seq, origins)
        else:
            incoming.move_to(ImportPhase.RECOMPUTING)
            self._counters.kv_transfer_failures += 1
        self._scheduler.resume(seq, resume, num_valid_tokens)

    # What the scheduler does

    def on_admitted(self, seq: Sequence) -> None:
        incoming = self.imports[seq]
        incoming.num_filled_blocks = incoming.num_read_blocks = incoming.num_state_pages = 0

    def on_evicting(self, seq: Sequence) -> None:
        """An import that is still READING starts over when its sequence is admitted again."""
        incoming = self.imports.get(seq)
        if incoming is None:
            return
        self._abandon_read(incoming)
        if incoming.phase is ImportPhase.FETCHED:
            incoming.move_to(ImportPhase.EVICTED)

    def forget(self, seq: Sequence) -> None:
        """Call when a sequence ends, before its blocks are released."""
        if incoming := self.imports.pop(seq, None):
            self._abandon_read(incoming)

    # Reads

    def start_reads(self, now: float, num_fetch_blocks: int) -> None:
        """Reads what has been leased, and tells the router of each import that has caught up.

        `num_fetch_blocks` are under other reads, so they may end in quarantine too.
        """
        if not self.imports:
            return
        for seq in self._scheduler.queues.running:
            incoming = self.imports.get(seq)
            if incoming is None or incoming.phase is not ImportPhase.READING or incoming.read:
                continue
            if seq.awaits_adapter:  # the source must not be cut while no step here could go on
                continue
            if _lacks_blocks(seq, incoming):
                self._start_read(seq, incoming, now, num_fetch_blocks)
            if not (_lacks_blocks(seq, incoming) or incoming.read):
                self._report_caught_up(seq, incoming)

    def on_read(self, read_id: int, ok: bool) -> None:
        """Call once for each read, when it has ended and will write no more."""
        self._deadlines.pop(read_id, None)
        if abandoned := self.abandoned_reads.pop(read_id, None):
            self._pool.end_quarantine(abandoned.written_blocks)
            still_hanging = {read.source.name for read in self.abandoned_reads.values()}
            self.hung_sources &= still_hanging
            return
        seq = self.reading.pop(read_id)
        incoming = self.imports[seq]
        incoming.read = None
        if ok:
            incoming.has_read = True
            self.hung_sources.discard(incoming.source.name)
        else:
            self._fail(seq)

    def abandon_overdue(self, now: float) -> None:
        overdue = [read_id for read_id, deadline in self._deadlines.items() if now >= deadline]
        for read_id in overdue:
            del self._deadlines[read_id]
            if seq := self.reading.get(read_id):
                self._scheduler.evict(seq)  # which abandons the read
                self._fail(seq)
            self.hung_sources.add(self.abandoned_reads[read_id].source.name)

    def _start_read(
        self, seq: Sequence, incoming: Import, now: float, num_fetch_blocks: int
    ) -> None:
        """Passes over the blocks that the prefix cache has supplied, and reads the others."""
        start = incoming.num_filled_blocks
        own = seq.block_table.lease(0, seq.num_leased_tokens, is_final=incoming.lease_is_final)
        max_blocks = self._max_read_blocks(incoming.source, num_fetch_blocks)
        remote_blocks: list[int] = []
        local_blocks: list[int] = []
        for remote, local in zip(incoming.leased_blocks[start:], own[start:], strict=False):
            if local not in self._prefix_cache.entries:
                if len(local_blocks) >= max_blocks:
                    break
                remote_blocks.append(remote)
                local_blocks.append(local)
            incoming.num_filled_blocks += 1
        state_blocks = []
        if incoming.num_filled_blocks == len(incoming.leased_blocks):
            room = max(0, max_blocks - len(local_blocks))
            state_blocks = _unread_state(seq, incoming)[:room]
        if not (local_blocks or state_blocks):
            return  # any others wait until the table grows, or a read ends or is overdue
        read = Read(
            id=self._outbox.new_id(),
            source=incoming.source,
            remote_blocks=remote_blocks,
            local_blocks=local_blocks,
            remote_state=incoming.leased_state,
            state_blocks=state_blocks,
            first_state_page=incoming.num_state_pages,
        )
        incoming.num_read_blocks += len(local_blocks)
        incoming.num_state_pages += len(state_blocks)
        incoming.read = read
        self.reading[read.id] = seq
        self._deadlines[read.id] = now + self._timeout_s
        self._outbox.actions.reads.append(read)

    def _max_read_blocks(self, source: Endpoint, num_fetch_blocks: int) -> int:
        num_usable = self._pool.size - len(self._pool.quarantined) - num_fetch_blocks
        reads = (self.imports[seq].read for seq in self.reading.values())
        num_in_flight = sum(len(read.written_blocks) for read in reads if read)
        limit = (num_usable + 1) // 2 - num_in_flight
        return min(limit, 1) if source.name in self.hung_sources else limit

    def _abandon_read(self, incoming: Import) -> None:
        if read := incoming.read:
            self._pool.quarantine(read.written_blocks)
            self.abandoned_reads[read.id] = read
            del self.reading[read.id]
            incoming.read = None

    def _report_caught_up(self, seq: Sequence, incoming: Import) -> None:
        if incoming.lease_is_final:
            incoming.move_to(ImportPhase.FETCHED)
        report = Fetched(seq.epoch, incoming.lease_is_final, incoming.has_read)
        if report != incoming.last_report:
            incoming.last_report = report
            self._outbox.reply(seq, report)

    def _fail(self, seq: Sequence) -> None:
        self.imports[seq].move_to(ImportPhase.FAILED)
        self._outbox.reply(seq, FetchFailed(seq.epoch))


def _lacks_blocks(seq: Sequence, incoming: Import) -> bool:
    lacks_kv = incoming.num_filled_blocks < len(incoming.leased_blocks)
    return lacks_kv or bool(_unread_state(seq, incoming))


def _unread_state(seq: Sequence, incoming: Import) -> list[int]:
    """Returns the sequence's own blocks that a leased state has yet to be read into."""
    state = seq.block_table.state
    return state.blocks[incoming.num_state_pages :] if state and incoming.leased_state else []
