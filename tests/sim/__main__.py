"""Runs the simulator over a range of seeds, or replays one."""

import argparse
import multiprocessing
import sys
from collections import Counter

from tests.sim.chaos import RARE_EVENTS, run_seed


def attempt(seed):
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
    arguments = parser.parse_args()
    if arguments.seed is not None:
        print(dict(run_seed(arguments.seed)))
        return 0
    reached, failed = Counter(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with multiprocessing.Pool(arguments.jobs) as pool:
        for done, (rare_events, failure) in enumerate(pool.imap(attempt, seeds, 50), 1):
            reached.update(rare_events.keys())
            failed += bool(failure)
            if failure or done % 10_000 == 0:
                print(failure or f"{done:,} seeds", flush=True)
    for event in sorted(RARE_EVENTS, key=lambda event: (reached[event], event)):
        print(f"{reached[event]:>8,} seeds: {event}")
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
