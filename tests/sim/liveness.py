"""While a worker that fits it is healthy, no sound sequence stalls beyond a bound."""

from collections import Counter

from kvbaton.protocol.cache_groups import kv_groups
from kvbaton.protocol.record import blocks_for

# The longest chain of the stories' deadlines: a link's silence, a lease, and quarantine twice.
STALL_S = 35
_PERIOD_S = 0.5


class Liveness:
    """Adds up the time since each sequence's last token, except what it spent behind real work."""

    def __init__(self, world, is_sound):
        self._world, self._is_sound = world, is_sound
        self._stalled_s = Counter()  # by sequence and its length
        world.after(_PERIOD_S, self._check)

    def _check(self):
        for router in self._world.routers:
            for seq in router.supervisor.sequences if router.alive else ():
                if self._is_sound(seq) and not seq.suspended and self._could_advance(seq):
                    key = (seq, len(seq.record.tokens))
                    self._stalled_s[key] += _PERIOD_S
                    assert self._stalled_s[key] <= STALL_S, "a sequence stalls beside a worker"
        self._world.after(_PERIOD_S, self._check)

    def _could_advance(self, seq):
        fitting = [worker for worker in self._world.workers if _is_healthy_and_fits(worker, seq)]
        if seq.assignment is None:
            return any(not worker.plans for worker in fitting)
        own = next(
            each for each in self._world.workers if each.hello is seq.assignment.worker.hello
        )
        return bool(fitting) and not _is_behind_real_work(own, seq)


def _is_behind_real_work(worker, seq):
    """The worker computes this sequence, or an older prompt, or lacks room for it.

    That room is a slot, blocks, a step's tokens, or a place for its adapter.
    """
    if not worker.alive or worker.frozen or not worker.plans:
        return False
    engine, age = worker.engine, seq.record.age
    if len(engine.scheduler.queues.running) >= engine.config.max_running:
        return True
    num_groups = len(kv_groups(engine.config.cache_groups))
    num_kv_blocks = (blocks_for(len(seq.record.tokens)) + 1) * num_groups
    if engine.pool.num_available < num_kv_blocks + 2 * worker.device.state_blocks:
        return True
    step = engine.scheduler.steps_in_flight[0]
    lacks_adapter_room = seq.record.adapter and engine.scheduler.adapters_are_full
    if lacks_adapter_room and any(other.record.adapter for other, _ in step):
        return True
    for other, chunk in step:
        is_older_prefill = chunk.num_known_tokens > 1 and other.place_in_line < age
        if other.record.age == age or other.isolated or is_older_prefill:
            return True
    return len(step) >= worker.budget


def _is_healthy_and_fits(worker, seq):
    return (
        worker.alive
        and not worker.frozen
        and worker.engine.state == "ready"
        and seq.record.max_len <= worker.hello.max_len
        and seq.fingerprint in (None, worker.hello.fingerprint)
    )
