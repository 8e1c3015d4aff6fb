"""The fixed workloads, and the search for goodput. Each gives one figure."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.load import Body, Load, Run, request
from kvbaton_cli.tools.bench.traces import Entry

_LOWEST_SHARE_OF_CAPACITY = 1 / 30
_MOST_REQUESTS = 100_000  # at one rate


class Result(NamedTuple):
    figure: float
    unit: str
    run: Run


def complete(run: Run, *, or_refused: bool = False) -> Run:
    errors = (each.error for each in run.outcomes if not (or_refused and each.refused))
    if error := next(filter(None, errors), None):
        raise SetupError(f"a request failed: {error}")
    return run


def single(load: Load) -> Result:
    run = complete(load.closed([request(128, 128)], 1))
    if not (decode_s := sum(run.outcomes[0].gaps_s)):
        raise SetupError("the server sent its whole reply at once; it must stream")
    return Result(127 / decode_s, "tokens/s after the first", run)


def prefill(load: Load) -> Result:
    run = complete(load.closed([request(1024, 1)], 1))
    return Result(1024 / run.outcomes[0].first_token_s, "prompt tokens/s", run)


def batch(load: Load, **sampling: object) -> Result:
    run = complete(load.closed([request(128, 128, **sampling) for _ in range(32)], 16))
    return Result(run.total("output_tokens") / run.took_s, "output tokens/s", run)


FIXED: dict[str, Callable[[Load], Result]] = {
    "single": single,
    "prefill": prefill,
    "batch": batch,
    "sampled": partial(batch, temperature=0.8, top_p=0.95),
}


def poisson(load: Load, entries: Sequence[Entry], rate: float) -> Result:
    return _throughput(load.open(_arrivals(entries, rate)))


def replay(load: Load, entries: Sequence[Entry], speed: float) -> Result:
    salt = random.getrandbits(64)
    return _throughput(load.open([(each.at_s / speed, each.body(salt)) for each in entries]))


def goodput(
    load: Load, entries: Sequence[Entry], targets: Targets, seconds: float, precision: float
) -> Result:
    """The highest rate at which 90% meet the targets. A rate is tried for `seconds`."""
    if seconds < (least_s := 10 * targets.first_token_s):
        raise SetupError(
            f"--seconds must be at least {least_s:g}, ten times the first-token target, "
            "or a growing queue would go unnoticed"
        )

    def passes(rate: float) -> tuple[bool, Run]:
        tried = _typical(entries, max(10, round(rate * seconds)))
        misses, allowed = itertools.count(1), len(tried) // 10
        run = load.open(
            _arrivals(tried, rate), lambda each: not each.meets(targets) and next(misses) > allowed
        )
        complete(run, or_refused=True)
        return sum(not each.meets(targets) for each in run.outcomes) <= allowed, run

    some = _typical(entries, 24)
    best = complete(load.closed([request(e.prompt_tokens, e.output_tokens) for e in some], 24))
    capacity = len(some) / best.took_s
    good, bad, rate = 0.0, math.inf, capacity
    while good * (1 + precision) < bad and rate > _LOWEST_SHARE_OF_CAPACITY * capacity:
        if rate * seconds > _MOST_REQUESTS:
            raise SetupError(f"over {good:.0f} requests/s meet the targets; lower --seconds")
        passed, run = passes(rate)
        best = run if passed or not good else best
        good, bad = (rate, bad) if passed else (good, rate)
        rate = math.sqrt(good * bad) if good and bad < math.inf else 1.4 * good or bad / 1.4
    return Result(good, "requests/s, 90% within the targets", best)


def _typical(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Evenly spaced by length, so that every rate and every server gets the same mix."""
    ranked = sorted(entries, key=lambda each: each.prompt_tokens + each.output_tokens)
    chosen = [ranked[int((index + 0.5) * len(ranked) / count)] for index in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen


def _arrivals(entries: Sequence[Entry], rate: float) -> list[tuple[float, Body]]:
    choose = random.Random(0)
    times = list(itertools.accumulate(choose.expovariate(1) for _ in entries))
    scale = len(entries) / rate / times[-1]  # so that this draw has exactly that rate
    bodies = [request(each.prompt_tokens, each.output_tokens) for each in entries]
    return [((at - times[0]) * scale, body) for at, body in zip(times, bodies, strict=True)]


def _throughput(run: Run) -> Result:
    return Result(run.total("output_tokens") / run.took_s, "output tokens/s", run)
