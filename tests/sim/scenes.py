"""What scripted tests on the simulator share."""

import random

from msgspec.structs import replace

from tests.sim import invariants
from tests.sim.devices import VOCAB, plain_device, plain_run, plain_slot
from tests.sim.world import World


def scene(*roles, seed=0, audit_rate=0, **options):
    """A connected world with one router. A role may be a pair: the role and its own options."""
    world = World(seed)
    for role in roles:
        role, own = (role, {}) if isinstance(role, str) else role
        world.add_worker(role, **options | own)
    router = world.add_router(audit_rate=audit_rate)
    world.connect()
    return world, router


def prompt(length, seed=0):
    return random.Random(f"{length}-{seed}").choices(range(VOCAB - 1), k=length)


def assert_exact(*sequences, windows=(None,), state_blocks=0):
    for seq in sequences:
        assert not seq.failure
        record = seq.record
        device = plain_device(record, int(seq.fingerprint.weights), windows, state_blocks)
        prompt = record.tokens[: record.prompt_len]
        expected = plain_run(device, prompt, record.sampling, plain_slot(record))
        assert invariants.output(seq) == expected


def assert_moved(world, transfers):
    """Recompute would give the right tokens too, and hide a dead transfer."""
    assert world.total("kv_transfers") == transfers
    assert world.total("kv_transfer_bytes") > 0
    assert world.total("recomputed_tokens") == 0


def run(world, router, tokens, max_tokens=2, **options):
    seq = router.submit(tokens, max_tokens=max_tokens, **options)
    world.finish()
    return seq


def run_on(world, router, worker, tokens, **options):
    """The router takes the other workers of its role for full."""
    workers = router.supervisor.fleet.workers
    same_role = [each for each in workers.values() if each.hello.role is worker.hello.role]
    others = [each for each in same_role if each is not workers[worker.name]]
    statuses = [each.status for each in others]
    for each in others:
        each.status = replace(each.status, waiting=10**6)
    seq = router.submit(tokens, **{"max_tokens": 2} | options)
    router.act()
    for each, status in zip(others, statuses, strict=True):
        each.status = status
    assert seq.assignment.worker.hello.id == worker.name
    return seq
