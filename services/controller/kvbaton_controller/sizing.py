"""Decides how many workers each role should have. It does no I/O and reads no clock."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.protocol.lifecycle import Role, Usage
from kvbaton_controller.decisions import Replica
from kvbaton_controller.demand import Demand

_MAX_LATE_SHARE = 0.05  # of prompts that may miss the TTFT target, at the expected demand
_MAX_PREFILL_UTILIZATION = 0.95
_MAX_DECODE_UTILIZATION = 0.9
_MAX_KV_UTILIZATION = 0.75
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


class Size(NamedTuple):
    replicas: int
    demand: float  # in workers
    reason: str


class _PastNeed(NamedTuple):
    at: float
    replicas: int  # with the margin for shrinking


class Sizer:
    """Turns demand into a number of replicas for each role.

    A role grows at once. It shrinks only if all of these hold:

    - Every ready worker has reported for a whole window.
    - The worker that the role last gained has had time to start.
    - The smaller size would have been enough, with a margin, for the last half of a window.

    Call `observe` in every pass, and `size` at regular intervals, with one monotonic clock.
    """

    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._demand = Demand(scaling.window_s, scaling.token_gap_s)
        self._incomplete_at = -math.inf  # when a worker's report was last missing
        self._grown_at = dict.fromkeys(scaling.bounds, -math.inf)
        self._max_prefill_workers = 0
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

        prefill = usages_of(Role.PREFILL)
        self._demand.observe(prefill, usages_of(Role.DECODE), now)
        prefill_bounds = self._scaling.bounds.get(Role.PREFILL)
        self._max_prefill_workers = prefill_bounds.max_replicas if prefill_bounds else len(prefill)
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
        return self._prefill_need(margin) if role is Role.PREFILL else self._decode_need(margin)

    def _prefill_need(self, margin: float) -> Size:
        scaling = self._scaling
        load = margin * self._demand.prefill_workers(scaling.startup_s)
        # A prompt may queue for the TTFT target less its own prefill. If that prefill alone nearly
        # takes the target, more workers would not help, so it may always queue for one prefill.
        prefill_s = max(self._demand.mean_prefill_s(), 1e-6)
        allowed_wait = max(1, scaling.first_token_s / prefill_s - 1)
        max_workers = scaling.bounds[Role.PREFILL].max_replicas
        replicas = _workers_by_erlang_c(load, allowed_wait, max_workers)
        return Size(replicas, load, f"prompts need {load:.1f} workers")

    def _decode_need(self, margin: float) -> Size:
        """The largest of three needs: for compute, for inter-token latency and for KV."""
        demand = self._demand
        ahead_s = self._scaling.startup_s
        prefill_overflow = max(0, demand.prefill_workers(ahead_s) - self._max_prefill_workers)
        compute = "streams' tokens"
        if prefill_overflow:
            compute += " and the prompts that prefill cannot take"
        needs = {
            compute: (demand.decode_workers(ahead_s) + prefill_overflow) / _MAX_DECODE_UTILIZATION,
            "the gaps between tokens": demand.latency_workers(),
            "streams' KV": demand.kv_pools(ahead_s) / _MAX_KV_UTILIZATION,
        }
        bottleneck = max(needs, key=lambda name: needs[name])
        need = margin * needs[bottleneck]
        return Size(math.ceil(need), need, f"{need:.1f} workers are needed for {bottleneck}")


def _workers_by_erlang_c(load: float, allowed_wait: float, max_workers: int) -> int:
    """The fewest workers with which few enough prompts wait too long, in an M/M/c queue.

    `load` is the mean number of busy workers, and `allowed_wait` is in units of one mean prefill.
    """
    erlang_b = 1.0  # by its recurrence over the number of workers
    for num_workers in range(1, max_workers + 1):
        erlang_b = load * erlang_b / (num_workers + load * erlang_b)
        if load <= _MAX_PREFILL_UTILIZATION * num_workers:
            waiting_share = erlang_b / (1 - load / num_workers * (1 - erlang_b))  # Erlang C
            late_share = waiting_share * math.exp(-(num_workers - load) * allowed_wait)
            if late_share <= _MAX_LATE_SHARE:
                return num_workers
    return max_workers
