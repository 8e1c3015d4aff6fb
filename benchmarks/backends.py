"""One mixed worker on the C++ kernels against the same worker on plain torch, in alternation."""

import argparse
import statistics
import sys

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import FIXED

TARGETS = {"single": 1.5, "batch": 2.5}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=FIXED, default=list(FIXED))
    arguments = parser.parse_args()
    missed = False
    with (
        Server(arguments.model, "--mixed=1") as fast,
        Server(arguments.model, "--mixed=1", "--kernels=reference") as plain,
    ):
        print(fast.process.expect(r"is ready: ([^\n]*)")[1])
        for server in (fast, plain):
            completed(server.client, request(128, 8))
        print(f"{'tokens/s':10}{'kernels':>9}{'torch':>9}{'ratio':>7}  each round's ratio")
        for name in arguments.workloads:
            rounds = [
                [FIXED[name](Load(server.client)).figure for server in (fast, plain)]
                for _ in range(arguments.rounds)
            ]
            ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
            each = " ".join(f"{a / b:.2f}" for a, b in rounds)
            print(f"{name:10}{ours:9.1f}{theirs:9.1f}{ours / theirs:7.2f}  {each}", flush=True)
            if ours / theirs < TARGETS.get(name, 0):
                missed = True
                print(f"  below the target of {TARGETS[name]}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
