"""Decides which of a handoff's two workers keeps the prompt, once the sequence has ended."""

from kvbaton.protocol.fetch_messages import MarkCopy
from kvbaton.protocol.prefixes import PREFIX_KEY_TOKENS, extend_hashes, prefix_keys
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Sequence, Worker


class SpareCopies:
    """Lets all pools fill at one pace, so that together they forget as late as one large pool.

    It waits for the sequence's end, since until then the source's copy serves a failover.
    """

    def __init__(self, fleet: Fleet, rule: FetchRule, outbox: Outbox) -> None:
        self._fleet = fleet
        self._rule = rule
        self._outbox = outbox
        # For each worker: the tokens that it has been left to keep, over the size of its pool.
        self._turnover: dict[Worker, float] = {}

    def on_worker(self, worker: Worker) -> None:
        self._turnover[worker] = min(self._turnover.values(), default=0.0)

    def on_worker_lost(self, worker: Worker) -> None:
        del self._turnover[worker]

    def on_end(self, seq: Sequence, last_worker: Worker) -> None:
        """Call it after the sequence's Cancel has been sent."""
        keeper, source = last_worker, seq.handoff_source
        if source and self._has_two_copies(seq, source, last_worker):
            keeper, spare = sorted((last_worker, source), key=self._keeper_rank)
            last_hash = seq.block_hashes[seq.record.prompt_len // BLOCK_TOKENS - 1]
            # An earlier sequence with the same start may have made the keeper's copy spare.
            self._outbox.send(keeper, MarkCopy(last_hash, is_spare=False))
            self._outbox.send(spare, MarkCopy(last_hash, is_spare=True))
        self._count_kept(keeper, seq.record.prompt_len)
        self._count_kept(last_worker, seq.num_generated)

    def _has_two_copies(self, seq: Sequence, source: Worker, destination: Worker) -> bool:
        """Whether both have the prompt, and either could fetch it from the other."""
        record = seq.record
        if record.prompt_len < PREFIX_KEY_TOKENS or source.has_prefix_gaps or len(seq.siblings) > 1:
            return False
        if not (self._rule.allows(source, destination) and self._rule.allows(destination, source)):
            return False
        extend_hashes(seq.block_hashes, record, record.prompt_len // BLOCK_TOKENS)
        keys = prefix_keys(seq.block_hashes)
        return source.prefix_keys.issuperset(keys) and destination.prefix_keys.issuperset(keys)

    def _keeper_rank(self, worker: Worker) -> tuple[bool, bool, float]:
        return not worker.ready, worker.status.leaving, self._turnover[worker]

    def _count_kept(self, worker: Worker, num_tokens: int) -> None:
        self._turnover[worker] += num_tokens / (BLOCK_TOKENS * worker.hello.endpoint.blocks)
