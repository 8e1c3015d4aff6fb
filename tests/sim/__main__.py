"""Runs the simulator over a range of seeds, or replays one."""

import argparse
import multiprocessing
import sys
from collections import Counter
from functools import partial

from tests.sim import cache_stories, chaos, crossed_stories


def attempt(run_seed, seed):
    try:
        return run_seed(seed), None
    except AssertionError as error:
        cause = str(error.__cause__).partition("\n")[0]
        return Counter(), f"{type(error.__cause__).__name__} {cause}; {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one, with a traceback")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=100_000)
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--cache", action="store_true", help="stories of peers, tiers and audits")
    kind.add_argument("--crossed", action="store_true", help="stories with all features at once")
    arguments = parser.parse_args()
    if arguments.cache:
        run_seed, events = cache_stories.run_cache_seed, cache_stories.RARE_EVENTS
    elif arguments.crossed:
        run_seed, events = crossed_stories.run_crossed_seed, crossed_stories.RARE_EVENTS
    else:
        run_seed, events = chaos.run_seed, chaos.RARE_EVENTS
    if arguments.seed is not None:
        print(dict(run_seed(arguments.seed)))
        return 0
    reached, failed = Counter(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with multiprocessing.Pool(arguments.jobs) as pool:
        results = pool.imap(partial(attempt, run_seed), seeds, 50)
        for done, (rare_events, failure) in enumerate(results, 1):
            reached.update(rare_events.keys())
            failed += bool(failure)
            if failure or done % 10_000 == 0:
                print(failure or f"{done:,} seeds", flush=True)
    for event in sorted(events, key=lambda event: (reached[event], event)):
        print(f"{reached[event]:>8,} seeds: {event}")
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
