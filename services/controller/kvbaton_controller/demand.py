"""Turns workers' reports into the fleet's demand, in workers that it would keep busy.

Work counts by its kind, wherever it ran: each role helps the other out, which must not hide that
the other is short.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvbaton.protocol.lifecycle import Usage
from kvbaton.targets import STEP_SHARE_OF_GAP

_OVER_LEAST = 1.5
_SUDDEN = 0.6  # of the demand in the last eighth of a window, which is too noisy to count whole


class Totals(NamedTuple):
    """Each only adds up over time, so any two give the means between them."""

    at: float
    prompts: float = 0
    prompt_s: float = 0
    queued_s: float = 0  # the exception: what was queued at that time
    stream_s: float = 0  # at the speed of a full batch, since a smaller one has room to spare
    paced_s: float = 0  # workers over which the streams must spread to keep their pace
    pools_s: float = 0  # decode workers' KV pools in use


class Demand:
    def __init__(self, window_s: float, token_gap_s: float) -> None:
        self._window_s = window_s
        self._step_s = STEP_SHARE_OF_GAP * token_gap_s
        self._history: deque[Totals] = deque()
        self._seen: dict[str, Usage] = {}
        self._work_s = 0.0

    @property
    def known_s(self) -> float:
        return self._history[-1].at - self._history[0].at if self._history else 0

    def observe(
        self, prefill: Mapping[str, Usage], decode: Mapping[str, Usage], now: float
    ) -> None:
        """By worker. One that is new, or has restarted, counts from its next report."""
        usages, history = {**prefill, **decode}, self._history
        self._work_s = min((u.work_s for u in usages.values() if u.work_s), default=self._work_s)
        queued_s = self._work_s * sum(each.queued_work for each in usages.values())
        before, self._seen = self._seen, usages
        if not history or not 0 <= now - history[-1].at <= self._window_s:
            self._history = deque([Totals(now, queued_s=queued_s)])
            return
        pairs = [(before[name], new) for name, new in usages.items() if name in before]
        pairs = [(old, new) for old, new in pairs if _follows(old, new)]
        last, seconds = history[-1], now - history[-1].at
        # No number of workers makes one stream faster, or a step shorter than an empty one.
        least_s = min((u.least_step_s for u in usages.values() if u.least_step_s), default=0)
        step_s = max(self._step_s, _OVER_LEAST * least_s)
        paced = sum(min(each.streams, each.step_s / step_s) for each in usages.values())
        history.append(
            Totals(
                now,
                last.prompts + sum(new.prompts - old.prompts for old, new in pairs),
                last.prompt_s + sum(new.prompt_s - old.prompt_s for old, new in pairs),
                queued_s,
                last.stream_s + self._work_s * sum(b.stream_work - a.stream_work for a, b in pairs),
                last.paced_s + seconds * paced,
                last.pools_s + seconds * sum(each.kv_share for each in decode.values()),
            )
        )
        while now - history[1].at >= 3 * self._window_s:
            history.popleft()

    def prompts(self, ahead_s: float) -> float:
        """A full worker shows no more work done, so the queue's growth counts, and its clearing."""
        arriving = self._expect(lambda totals: totals.prompt_s + totals.queued_s, ahead_s)
        return arriving + self._history[-1].queued_s / self._window_s

    def prompt_s(self) -> float:
        """The mean for one prompt."""
        first, last = self._history[0], self._history[-1]
        return (last.prompt_s - first.prompt_s) / max(1, last.prompts - first.prompts)

    def streams(self, ahead_s: float) -> float:
        return self._expect(lambda totals: totals.stream_s, ahead_s)

    def pace(self) -> float:
        """Steps lengthen sharply near the limit, so a trend in them would mislead."""
        return self._expect(lambda totals: totals.paced_s, None)

    def pools(self, ahead_s: float) -> float:
        return self._expect(lambda totals: totals.pools_s, ahead_s)

    def _expect(self, total: Callable[[Totals], float], ahead_s: float | None) -> float:
        """The last window's mean, carried forward if it is rising."""
        window_s, end = self._window_s, self._history[-1]
        start, early, middle, late = (self._at(end.at - n * window_s) for n in (3, 2, 1, 1 / 8))

        def mean(first: Totals, last: Totals) -> float:
            return max(0, total(last) - total(first)) / (last.at - first.at or 1)

        level = mean(middle, end)
        if ahead_s is not None and early.at - start.at >= window_s / 2:
            rise = (level - mean(start, early)) / 2  # over two windows, which halves the noise
            level += max(0, rise) * (ahead_s / window_s + 0.5)
        return max(level, _SUDDEN * mean(late, end))

    def _at(self, at: float) -> Totals:
        return next((each for each in reversed(self._history) if each.at <= at), self._history[0])


def _follows(old: Usage, new: Usage) -> bool:
    return new.prompt_s >= old.prompt_s and new.stream_work >= old.stream_work
