"""Turns a choice's timeline into the phases that a trace shows."""

from dataclasses import dataclass

from kvbaton.protocol.messages import Hello
from kvbaton_router.supervision.events import Change
from kvbaton_router.telemetry.timeline import Mark, Timeline


@dataclass
class Phase:
    name: str  # queue, prefill, transfer, recompute or decode
    worker: Hello | None
    start: float
    tokens_before: int
    end: float = 0.0
    tokens: int = 0  # that came during it
    source: Hello | None = None  # of a transfer
    result: Change | None = None  # of a transfer, or FAILOVER for a phase whose worker was lost


def phases(timeline: Timeline, end: float) -> list[Phase]:
    """A transfer runs beside the others, which follow one another."""
    found = [current := Phase("queue", None, timeline.request.arrived_at, 0)]
    transfer: Phase | None = None
    for mark in timeline.marks:
        if mark.change is Change.TRANSFER:
            transfer = Phase("transfer", mark.worker, mark.at, mark.tokens, source=current.worker)
            found.append(transfer)
            continue
        if transfer and mark.worker is transfer.worker and mark.change:
            transfer.end, transfer.result, transfer = mark.at, mark.change, None
        if (name := _name_after(mark, current.name)) == current.name == "queue":
            current.worker = mark.worker if mark.change is Change.PLACED else None
        elif name:
            tokens = mark.tokens + (mark.change is None)
            current.end, current.tokens = mark.at, tokens - current.tokens_before
            current.result = mark.change if mark.change is Change.FAILOVER else None
            worker = None if current.result else mark.worker
            found.append(current := Phase(name, worker, mark.at, tokens))
    current.end, current.tokens = end, timeline.tokens - current.tokens_before
    if transfer:
        transfer.end, transfer.result = end, Change.ABANDONED
    # A prefill worker only waits between its token and the handoff.
    kept = [each for each in found if each.name != "decode" or each.tokens or each.result]
    return [each for each in kept if each.end > each.start or each.name != "queue"]


def _name_after(mark: Mark, current: str) -> str | None:
    match mark.change:
        case Change.PLACED | Change.FAILOVER:
            return "queue"
        case Change.STARTED | Change.RECOMPUTE:
            again = mark.tokens or mark.change is Change.RECOMPUTE
            return "recompute" if again else "prefill"
        case Change.HANDOFF | Change.MIGRATION:
            return "decode" if mark.tokens else "prefill"
        case None if current != "decode":
            return "decode"
    return None
