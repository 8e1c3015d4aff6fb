"""The fixed workloads, and the search for goodput. Each gives one figure."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.load import Body, Load, Outcome, Run, request
from kvbaton_cli.tools.bench.traces import Entry

_LOWEST_SHARE_OF_CAPACITY = 1 / 30
_MAX_REQUESTS = 100_000  # at one rate
_CAPACITY_REQUESTS = 24  # sent at once, for a first estimate of the rate
_RATE_FACTOR = 1.4  # between rates, until the search has both a good one and a bad one


class Result(NamedTuple):
    figure: float
    unit: str
    run: Run


def require_success(run: Run, *, allow_refused: bool = False) -> Run:
    """Returns the run, or raises SetupError with the first error of its requests."""
    for outcome in run.outcomes:
        if outcome.error and not (allow_refused and outcome.refused):
            raise SetupError(f"a request failed: {outcome.error}")
    return run


def single(load: Load) -> Result:
    run = require_success(load.closed([request(128, 128)], 1))
    decode_s = sum(run.outcomes[0].gaps_s)
    if not decode_s:
        raise SetupError("the server sent its whole reply at once; it must stream")
    return Result(127 / decode_s, "tokens/s after the first", run)


def prefill(load: Load) -> Result:
    run = require_success(load.closed([request(1024, 1)], 1))
    return Result(1024 / run.outcomes[0].first_token_s, "prompt tokens/s", run)


def batch(load: Load, **sampling: object) -> Result:
    run = require_success(load.closed([request(128, 128, **sampling) for _ in range(32)], 16))
    return _throughput(run)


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
    """Searches for the highest rate at which 90% of requests meet the targets.

    It starts at the server's capacity, and moves up or down until it has a good rate and a bad one.
    Then it bisects, until they differ by the share `precision`. Each rate is tried for `seconds`.
    """
    least_s = 10 * targets.first_token_s
    if seconds < least_s:
        raise SetupError(
            f"--seconds must be at least {least_s:g}, ten times the first-token target, "
            "or a growing queue would go unnoticed"
        )
    sample = _typical(entries, _CAPACITY_REQUESTS)
    bodies = [request(entry.prompt_tokens, entry.output_tokens) for entry in sample]
    reported_run = require_success(load.closed(bodies, _CAPACITY_REQUESTS))
    capacity = _CAPACITY_REQUESTS / reported_run.took_s

    good_rate = 0.0  # the highest that has passed
    bad_rate = math.inf  # the lowest that has failed
    rate = capacity
    while good_rate * (1 + precision) < bad_rate and rate > _LOWEST_SHARE_OF_CAPACITY * capacity:
        if rate * seconds > _MAX_REQUESTS:
            raise SetupError(f"over {good_rate:.0f} requests/s meet the targets; lower --seconds")
        passed, run = _try_rate(load, entries, targets, rate, seconds)
        if passed or not good_rate:  # the best run that has passed, or else the latest
            reported_run = run
        if passed:
            good_rate = rate
        else:
            bad_rate = rate
        rate = _next_rate(good_rate, bad_rate)
    return Result(good_rate, "requests/s, 90% within the targets", reported_run)


def _try_rate(
    load: Load, entries: Sequence[Entry], targets: Targets, rate: float, seconds: float
) -> tuple[bool, Run]:
    """Says whether a rate passes. It gives up as soon as too many requests have missed."""
    sample = _typical(entries, max(10, round(rate * seconds)))
    max_misses = len(sample) // 10
    misses = itertools.count(1)  # several threads count, and `next` is atomic

    def give_up(outcome: Outcome) -> bool:
        return not outcome.meets(targets) and next(misses) > max_misses

    run = require_success(load.open(_arrivals(sample, rate), give_up), allow_refused=True)
    num_misses = len(run.outcomes) - run.num_within(targets)
    return num_misses <= max_misses, run


def _next_rate(good_rate: float, bad_rate: float) -> float:
    if not good_rate:
        return bad_rate / _RATE_FACTOR
    if bad_rate == math.inf:
        return good_rate * _RATE_FACTOR
    return math.sqrt(good_rate * bad_rate)


def _typical(entries: Sequence[Entry], count: int) -> list[Entry]:
    """`count` entries, evenly spaced by length, so that each rate and server gets the same mix."""
    ranked = sorted(entries, key=lambda each: each.prompt_tokens + each.output_tokens)
    chosen = [ranked[int((index + 0.5) * len(ranked) / count)] for index in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen


def _arrivals(entries: Sequence[Entry], rate: float) -> list[tuple[float, Body]]:
    """Each entry's request with its time, as Poisson arrivals that are the same in every run."""
    rng = random.Random(0)
    times = list(itertools.accumulate(rng.expovariate(1) for _ in entries))
    scale = len(entries) / rate / times[-1]  # so that this draw has exactly that rate
    bodies = [request(each.prompt_tokens, each.output_tokens) for each in entries]
    return [((at - times[0]) * scale, body) for at, body in zip(times, bodies, strict=True)]


def _throughput(run: Run) -> Result:
    return Result(run.total("output_tokens") / run.took_s, "output tokens/s", run)
