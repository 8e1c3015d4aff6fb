"""`python -m tests.sim.cache_goodput TRACE`: what peers and a disk add to goodput, free of noise.

Two prefill and two decode workers take the trace's prompts, with their shared prefixes.
"""

import multiprocessing
import random
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.load import TOKEN_IDS
from kvbaton_cli.tools.bench.traces import read_trace
from kvbaton_router.supervision.placement import Placement
from tests.sim import fleets, load, nodes
from tests.sim.tiers import SimTier
from tests.sim.world import World

TARGETS = Targets(first_token_s=10)  # a core computes the trace's longest prompts in 14 s
BLOCK_READ_S, BLOCK_LOAD_S = 0.0002, 0.0004
BLOCKS = 16384
VARIANTS = {
    "neither": {"prefix_fetch": False, "has_disk": False},
    "peers": {"prefix_fetch": True, "has_disk": False},
    "peers and a disk": {"prefix_fetch": True, "has_disk": True},
}


def passes(bodies, rate, *, prefix_fetch, has_disk):
    world = World(spread=0.1, targets=TARGETS)
    world.record = lambda *_: None
    world.read_s = lambda read: (0.0005, BLOCK_READ_S * len(read.remote_blocks))
    disk = SimTier(10**6, entry_s=BLOCK_LOAD_S) if has_disk else None
    for role in ("prefill", "prefill", "decode", "decode"):
        device = fleets.NoMemory()
        device.vocab_size = TOKEN_IDS.stop
        options = {"budget": 512, "step_s": load.step_s, "costs": load.COSTS, "tier": disk}
        world.add_worker(role, blocks=BLOCKS, device=device, **options)
    router = world.add_router(Placement.ADAPTIVE, prefix_fetch=prefix_fetch)
    world.connect()
    choose = random.Random(0)
    times = list(accumulate(choose.expovariate(1) / rate for _ in bodies))
    for at, body in zip(times, bodies, strict=True):
        world.after(at, lambda b=body: router.submit(b["prompt"], max_tokens=b["max_tokens"]))
    world.run_for(times[-1] + 0.001)
    world.run_until(lambda: not router.supervisor.sequences, within_s=10**5)
    num_met = sum(fleets.has_met(seq, router, TARGETS) for seq in router.submitted)
    return num_met >= fleets.WANTED_SHARE * len(bodies)


def report(bodies, name):
    with mock.patch.object(nodes, "CHECKED", False):
        rate = fleets.goodput(partial(passes, bodies, **VARIANTS[name]), 1.0, precision=0.015)
    print(f"{name}: {rate:.3f} requests/s", flush=True)


def main():
    bodies = [entry.body(0) for entry in read_trace(Path(sys.argv[1]), 2000, 8, 4096)]
    with multiprocessing.Pool(len(VARIANTS)) as pool:
        pool.map(partial(report, bodies), VARIANTS)


if __name__ == "__main__":
    main()
