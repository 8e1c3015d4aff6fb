"""Decides how many workers each role should have. It does no I/O and reads no clock."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.protocol.lifecycle import Role, Usage
from kvbaton_controller.decisions import Replica
from kvbaton_controller.demand import Demand
from kvbaton_controller.needs import Size, decode_need, prefill_need

_SHRINK_MARGIN = 1.05  # a role shrinks only to a size that would also fit this much more demand


class Bounds(NamedTuple):
    min_replicas: int
    max_replicas: int


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The autoscaler's settings."""

    bounds: Mapping[Role, Bounds]  # of the roles that are scaled
    first_token_s: float  # the target for TTFT
    token_gap_s: float  # the target for inter-token latency
    startup_s: float  # how long a new worker takes until it serves
    window_s: float  # over which demand is averaged


class _PastNeed(NamedTuple):
    at: float
    replicas: int  # with the margin for shrinking


class Sizer:
    """Turns demand into a number of replicas for each role.

    A role grows at once. It shrinks only if all of these hold:

    - Every ready worker has reported for a whole window.
    - The worker that the role last gained has had time to start.
    - The smaller size would have been enough, with a margin, for the last half of a window.

    Routers use a mixed worker as they do a decode worker, so the two roles meet one need together.
    If both are scaled, decode grows first, and mixed takes what lies beyond decode's maximum.

    Call `observe` in every pass, and `size` at regular intervals, with one monotonic clock.
    """

    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._demand = Demand(scaling.window_s, scaling.token_gap_s)
        self._incomplete_at = -math.inf  # when a worker's report was last missing
        self._grown_at = dict.fromkeys(scaling.bounds, -math.inf)
        self._num_reporting = Counter[Role]()  # workers, by role
        self._past_needs = {role: deque[_PastNeed]() for role in scaling.bounds}

    def observe(self, replicas: Sequence[Replica], now: float) -> None:
        usages = {
            replica.uid: replica.report.usage
            for replica in replicas
            if replica.report and replica.report.usage
        }

        def usages_of(role: Role) -> dict[str, Usage]:
            uids = [replica.uid for replica in replicas if replica.role == role]
            return {uid: usages[uid] for uid in uids if uid in usages}

        decoding = usages_of(Role.DECODE) | usages_of(Role.MIXED)
        self._demand.observe(usages_of(Role.PREFILL), decoding, now)
        self._num_reporting = Counter({role: len(usages_of(role)) for role in Role})
        ready_workers = [replica for replica in replicas if replica.ready and not replica.is_router]
        any_silent = any(worker.uid not in usages for worker in ready_workers)
        if any_silent or not usages or not self._demand.history_s:
            self._incomplete_at = now

    def size(self, role: Role, current: int, now: float) -> Size:
        """The size for a role that has `current` replicas. The caller is assumed to apply it."""
        if self._demand.history_s < self._scaling.window_s / 8:
            need = Size(current, 0, "demand is not known yet")
            replicas = current
        else:
            need = self._need(role, margin=1)
            replicas = max(need.replicas, self._replicas_to_keep(role, current, now))
        bounds = self._scaling.bounds[role]
        replicas = min(max(replicas, bounds.min_replicas), bounds.max_replicas)
        if replicas > current:
            self._grown_at[role] = now
        return Size(replicas, need.demand, need.reason)

    def _replicas_to_keep(self, role: Role, current: int, now: float) -> int:
        """Notes the present need, and returns the size below which the role may not shrink yet."""
        scaling = self._scaling
        past_needs = self._past_needs[role]
        past_needs.append(_PastNeed(now, self._need(role, _SHRINK_MARGIN).replicas))
        while now - past_needs[0].at > scaling.window_s / 2:
            past_needs.popleft()
        has_all_reports = now - self._incomplete_at >= scaling.window_s
        newest_has_started = now - self._grown_at[role] >= scaling.startup_s
        if has_all_reports and newest_has_started:
            return min(current, max(need.replicas for need in past_needs))
        return current

    def _need(self, role: Role, margin: float) -> Size:
        """The size for `margin` times the demand expected by the time a new worker could serve."""
        load = self._demand.load(ahead_s=self._scaling.startup_s).times(margin)
        first_token_s = self._scaling.first_token_s
        prefill, decode, mixed = map(self._bounds, (Role.PREFILL, Role.DECODE, Role.MIXED))
        if role is Role.PREFILL:
            return prefill_need(load, first_token_s, prefill.max_replicas)

        max_workers = decode.max_replicas + mixed.max_replicas
        need = decode_need(load, first_token_s, prefill.max_replicas, max_workers)
        if role is Role.DECODE:
            return _less_others(need, mixed.min_replicas, Role.MIXED)
        return _less_others(need, decode.max_replicas, Role.DECODE)

    def _bounds(self, role: Role) -> Bounds:
        """A role that is not scaled stays as it is."""
        num_workers = self._num_reporting[role]
        return self._scaling.bounds.get(role, Bounds(num_workers, num_workers))


def _less_others(need: Size, num_others: int, other_role: Role) -> Size:
    """What is left of a need, once the workers of another role have met their part of it."""
    if not num_others:
        return need
    return Size(
        replicas=max(0, need.replicas - num_others),
        demand=max(0, need.demand - num_others),
        reason=f"{need.reason}, and the {other_role} role counts for {num_others}",
    )
