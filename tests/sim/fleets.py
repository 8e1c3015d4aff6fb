"""The goodput of a fleet of real engines and a real router, whose steps take a given time."""

import gc
import math
import random
from collections.abc import Callable
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

from kvbaton.core.step_time import Costs
from kvbaton.protocol.record import blocks_for
from kvbaton_cli.tools.plan.step_times import Batch
from kvbaton_router.supervision.placement import Placement
from tests.sim import load, nodes
from tests.sim.devices import VOCAB
from tests.sim.world import World

WANTED_SHARE = 0.9
_READ_LATENCY_S = 0.0005


class Machine(NamedTuple):
    """One kind of simulated worker."""

    step_s: Callable  # of a step's chunks
    costs: Costs
    blocks: int
    max_batch_tokens: int
    block_read_s: float  # to move one block's KV


class Fleet(NamedTuple):
    prefill: int = 0
    decode: int = 0
    mixed: int = 0
    placement: Placement = Placement.SPLIT


class NoMemory(load.IdleDevice):
    def __init__(self):
        super().__init__(blocks=0)

    def read(self, block):
        return None

    def write(self, block, data):
        pass


def batch_of(chunks):
    decodes = [chunk for chunk in chunks if chunk.length == 1]
    prefills = [chunk for chunk in chunks if chunk.length > 1]
    return Batch(
        decodes=len(decodes),
        decode_keys=sum(chunk.start for chunk in decodes),
        prefill_tokens=sum(chunk.length for chunk in prefills),
        prefill_keys=sum(chunk.length * (chunk.start + chunk.length / 2) for chunk in prefills),
    )


def share_within_targets(machine, fleet, targets, lengths, rate, seconds, warm_up_s=0, seed=0):
    """Of the requests that arrive in `seconds` after the warm-up. The load goes on until they end.

    Once far too many have missed, it gives up and counts the rest as met.
    """
    choose = random.Random(seed)
    with mock.patch.object(nodes, "CHECKED", False), _no_garbage_collection():
        world, router = _start(machine, fleet, targets)
        started_at, counted = world.now + warm_up_s, []

        def arrive(turn):
            prompt_tokens, output_tokens = lengths[turn % len(lengths)]
            # A prompt's first block is enough to make all of its hashes new.
            prompt = (choose.choices(range(VOCAB), k=16) * blocks_for(prompt_tokens))[
                :prompt_tokens
            ]
            seq = router.submit(prompt, max_tokens=output_tokens)
            if started_at <= world.now < started_at + seconds:
                counted.append(seq)
            world.after(choose.expovariate(rate), arrive, turn + 1)

        arrive(0)
        num_missed = num_met = 0
        while counted or world.now < started_at + seconds:
            world.run_for(seconds / 8)
            verdicts = [has_met(seq, router, targets) for seq in counted]
            counted[:] = [seq for seq, met in zip(counted, verdicts, strict=True) if met is None]
            num_met += verdicts.count(True)
            num_missed += verdicts.count(False)
            if num_missed > 1.5 * (1 - WANTED_SHARE) * rate * seconds:
                return 1 - num_missed / (rate * seconds)
    return num_met / (num_met + num_missed)


def goodput(passes, first_rate, precision=0.05):
    """The highest rate for which `passes` holds, or 0 if a tenth of `first_rate` fails too."""
    good, bad, rate = 0, math.inf, first_rate
    while bad > good * (1 + precision) and rate > first_rate / 10:
        good, bad = (rate, bad) if passes(rate) else (good, rate)
        # Until it has both a good rate and a bad one, it moves away ever faster.
        if not good:
            rate *= rate / first_rate / 1.1
        elif bad == math.inf:
            rate *= rate / first_rate * 1.1
        else:
            rate = math.sqrt(good * bad)
    return good


@contextmanager
def _no_garbage_collection():
    """It would take a third of a trial's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.collect()


def _start(machine, fleet, targets):
    world = World(spread=0.1, targets=targets)
    world.record = lambda *_: None
    world.read_s = lambda read: (_READ_LATENCY_S, machine.block_read_s * len(read.remote_blocks))
    for role in ("prefill", "decode", "mixed"):
        for _ in range(getattr(fleet, role)):
            world.add_worker(
                role,
                blocks=machine.blocks,
                budget=machine.max_batch_tokens,
                device=NoMemory(),
                gap_s=targets.token_gap_s,
                step_s=machine.step_s,
                costs=machine.costs,
            )
    router = world.add_router(fleet.placement)
    world.connect()
    return world, router


def has_met(seq, router, targets):
    """None while the request may still go either way."""
    times = router.update_times[seq]
    if seq.num_tokens_left:
        times = [*times, router.world.now]  # the next token comes no sooner
    is_late = times[0] - seq.record.arrived_at > targets.first_token_s
    longest_gap_s = max((later - earlier for earlier, later in pairwise(times)), default=0)
    if seq.failure or is_late or longest_gap_s > targets.token_gap_s:
        return False
    return None if seq.num_tokens_left else True
