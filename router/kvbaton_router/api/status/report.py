"""What a router reports of itself, and the sum of all routers' reports that the page shows.

The fields' names are JSON keys. A router of the first release gives none that has a default.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from kvbaton.targets import Targets
from kvbaton_router.telemetry.activity import (
    KEPT_MOVES,
    KEPT_SECONDS,
    Errors,
    Move,
    Second,
    by_cause,
    slowest_of,
)
from kvbaton_router.telemetry.summary import Summary


class RouterIdentity(Struct, frozen=True):
    id: str  # new at each start, so that a router with several addresses counts once
    pod: str | None
    node: str | None
    version: str
    uptime_s: float


class WorkerReport(Struct):
    """The part of an entry of /admin/workers that the page shows."""

    id: str
    role: str
    state: str
    leaving: bool
    address: str
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int
    fingerprint: str
    transports: dict[str, str]
    weights: str | None = None
    kv_dtype: str | None = None
    model: str | None = None
    pod: str | None = None
    node: str | None = None


class RouterReport(Struct):
    """The reply to /admin/activity."""

    model: str
    state: str
    targets: Targets
    waiting: int
    running: int
    totals: dict[str, float]
    workers: list[WorkerReport]
    seconds: Annotated[list[Second], Meta(min_length=KEPT_SECONDS, max_length=KEPT_SECONDS)]
    handoffs: list[Move]
    other_moves: list[Move]
    router: RouterIdentity | None = None
    errors: list[Errors] = []
    slowest: list[Summary] = []


class Answer(Struct):
    """What came of asking one address."""

    address: str | None  # None for this router, if --routers does not name it
    report: RouterReport | None = None
    fault: str | None = None  # why there is no report


class RouterRow(Struct):
    address: str | None
    fault: str | None
    identity: RouterIdentity | None = None  # a router of the first release has none
    state: str | None = None
    running: int = 0
    waiting: int = 0
    ready_workers: int = 0
    tokens_per_s: float = 0.0


class Overview(Struct):
    """The reply to /admin/overview. Its figures are those of the routers that answered."""

    model: str
    targets: Targets
    routers: list[RouterRow]  # this one comes first
    waiting: int
    running: int
    totals: dict[str, float]
    workers: list[WorkerReport]
    seconds: list[Second]
    handoffs: list[Move]
    other_moves: list[Move]
    errors: list[Errors]
    slowest: list[Summary]
    router_of: dict[str, int]  # for each of `slowest` by its reply's id, an index into `routers`


def overview_of(answers: Sequence[Answer]) -> Overview:
    """Adds up the answers of distinct routers, of which the first must be this one's."""
    reports = [answer.report for answer in answers if answer.report]
    totals: Counter[str] = Counter()
    workers: dict[str, WorkerReport] = {}  # routers share them, and each reports a worker's whole
    for report in reports:
        totals.update(report.totals)
        for worker in report.workers:
            workers.setdefault(worker.id, worker)
    return Overview(
        model=reports[0].model,
        targets=reports[0].targets,
        routers=[_row_of(answer) for answer in answers],
        waiting=sum(report.waiting for report in reports),
        running=sum(report.running for report in reports),
        totals=dict(totals),
        workers=list(workers.values()),
        seconds=[_sum_of(each) for each in zip(*(r.seconds for r in reports), strict=True)],
        handoffs=_newest(move for report in reports for move in report.handoffs),
        other_moves=_newest(move for report in reports for move in report.other_moves),
        errors=by_cause(errors for report in reports for errors in report.errors),
        slowest=slowest_of([summary for report in reports for summary in report.slowest]),
        router_of={
            summary.reply_id or "": index
            for index, answer in enumerate(answers)
            for summary in (answer.report.slowest if answer.report else ())
        },
    )


def _row_of(answer: Answer) -> RouterRow:
    report = answer.report
    if report is None:
        return RouterRow(answer.address, answer.fault)
    last_seconds = report.seconds[-5:]
    ready_workers = [worker for worker in report.workers if worker.state == "ready"]
    return RouterRow(
        address=answer.address,
        fault=None,
        identity=report.router,
        state=report.state,
        running=report.running,
        waiting=report.waiting,
        ready_workers=len(ready_workers),
        tokens_per_s=sum(second.tokens for second in last_seconds) / len(last_seconds),
    )


def _sum_of(seconds: Sequence[Second]) -> Second:
    """Routers' clocks differ, so their seconds are matched by age."""
    total = Second(seconds[0].at)
    for name in Second.__struct_fields__:
        if name != "at":
            combine = max if name.endswith("_max_s") else sum
            setattr(total, name, combine([getattr(second, name) for second in seconds]))
    return total


def _newest(moves: Iterable[Move]) -> list[Move]:
    return sorted(moves, key=lambda move: move.time, reverse=True)[:KEPT_MOVES]
