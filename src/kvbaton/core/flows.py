"""How a worker shares itself among flows. docs/scheduling.md has the rules in words."""

from collections import defaultdict
from dataclasses import dataclass

from kvbaton.protocol.record import PRIORITY_STEP_S, Flow, Record

# A flow's priority, and whether it is heavy. The smaller is served first.
Standing = tuple[int, bool]

# A heavy flow's sequences count as having arrived this much later, so they come after the others
# of their priority and before those of the next.
HEAVY_DELAY_S = PRIORITY_STEP_S / 2
_MAX_REMEMBERED = 1024  # flows of each priority that have left


@dataclass(eq=False, slots=True)
class FlowShare:
    """One flow on this worker, for as long as it has a sequence here. Only `Flows` writes it."""

    priority: int = 0
    weight: float = 1.0
    num_sequences: int = 0  # running and waiting
    service: float = 0.0  # the tokens that it has been charged, over its weight
    is_ahead: bool = False  # when it last began to wait, it had had more than a waiting rival
    is_heavy: bool = False  # it has more sequences here than its share of those that run

    @property
    def standing(self) -> Standing:
        return self.priority, self.is_heavy


class Flows:
    """Keeps the accounts by which a worker's queues are fair.

    The worker keeps them, and not a router, since only the worker sees the work of all routers. A
    flow earns no credit while it has nothing waiting, so it cannot save up for a burst. Nor does it
    lose a debt between two requests, as long as other flows of its priority are here.
    """

    def __init__(self) -> None:
        self.shares: dict[Flow, FlowShare] = {}
        # The service of the flows that have left, by priority and tenant, the latest last.
        self._past_service: dict[int, dict[str, float]] = {}

    def join(self, record: Record) -> FlowShare:
        share = self.shares.setdefault(record.flow, FlowShare(record.priority))
        if not share.num_sequences:
            share.service = self._past_service.get(record.priority, {}).pop(record.tenant, 0.0)
        share.weight = record.weight
        share.num_sequences += 1
        return share

    def leave(self, record: Record) -> None:
        share = self.shares[record.flow]
        share.num_sequences -= 1
        if not share.num_sequences:
            del self.shares[record.flow]
            self._remember(record.flow, share.service)

    def _remember(self, flow: Flow, service: float) -> None:
        if not any(other.priority == flow.priority for other in self.shares):
            self._past_service.pop(flow.priority, None)
            return
        past = self._past_service.setdefault(flow.priority, {})
        past[flow.tenant] = service
        if len(past) > _MAX_REMEMBERED:
            del past[next(iter(past))]

    def begin_waiting(self, share: FlowShare, waiting: list[FlowShare]) -> None:
        """Call when a flow with nothing waiting gets something. `waiting` are those that have."""
        rivals = [other.service for other in waiting if other.priority == share.priority]
        share.service = max(share.service, min(rivals)) if rivals else self._most_service(share)
        share.is_ahead = bool(rivals) and share.service > min(rivals)

    def charge(self, share: FlowShare, num_tokens: int) -> None:
        share.service += num_tokens / share.weight

    def find_heavy(self, num_running: int) -> bool:
        """Says whether that has changed any flow's standing."""
        total_weights: dict[int, float] = defaultdict(float)  # by priority
        for share in self.shares.values():
            total_weights[share.priority] += share.weight
        has_changed = False
        for share in self.shares.values():
            fraction = share.weight / total_weights[share.priority]
            # However small its weight, a flow that owes nothing may have one sequence.
            num_allowed = max(0 if share.is_ahead else 1, fraction * num_running)
            is_heavy = fraction < 1 and share.num_sequences > num_allowed
            has_changed = has_changed or is_heavy != share.is_heavy
            share.is_heavy = is_heavy
        return has_changed

    def _most_service(self, share: FlowShare) -> float:
        return max(each.service for each in self.shares.values() if each.priority == share.priority)
