"""`python -m tests.sim.goodput`: split, adaptive and mixed on equal workers, free of noise.

Given the path of a trace, it takes that trace's lengths, divided by 4, in place of its own.
"""

import math
import sys
from pathlib import Path
from unittest import mock

from kvbaton_cli.tools.bench.traces import read_trace
from kvbaton_router.supervision.placement import Placement
from tests.sim import load, nodes
from tests.sim.world import World

LAYOUTS = {
    "split": (("prefill", "decode"), Placement.SPLIT),
    "adaptive": (("prefill", "decode"), Placement.ADAPTIVE),
    "mixed": (("mixed", "mixed"), Placement.ADAPTIVE),
}
LENGTHS = {
    "long": [(768, 32)],
    "even": [(256, 128)],
    "short": [(48, 64)],
    "talkative": [(128, 256)],
    "varied": [(100, 20), (900, 40), (250, 110), (30, 60), (280, 100)],
}


def share_within_targets(layout, arrivals):
    roles, placement = LAYOUTS[layout]
    with mock.patch.object(nodes, "CHECKED", False):
        world = World(spread=0.1)
        for role in roles:
            load.add_worker(world, role)
        router = world.add_router(placement)
        world.connect()
        return load.share_within_targets(world, router, arrivals)


def goodput(layout, lengths, seconds=120, precision=0.02):
    """The highest rate at which 90% meet both targets."""
    bad = 1300 * len(lengths) / sum(map(sum, lengths))
    good = bad / 8
    while bad > good * (1 + precision):
        rate = math.sqrt(good * bad)
        passed = share_within_targets(layout, load.poisson(rate, lengths, seconds)) >= 0.9
        good, bad = (rate, bad) if passed else (good, rate)
    return good


def main():
    workloads = LENGTHS
    if len(sys.argv) > 1:
        entries = read_trace(Path(sys.argv[1]), 1000, 4, 4096)
        workloads = {"trace": [(each.prompt_tokens, each.output_tokens) for each in entries]}
    for name, lengths in workloads.items():
        rates = ", ".join(f"{layout} {goodput(layout, lengths):.2f}" for layout in LAYOUTS)
        print(f"{name}: {rates}", flush=True)


if __name__ == "__main__":
    main()
