"""A worker's bounded memory for adapters, on the simulator."""

from kvbaton.core.adapters import ResidentAdapters
from kvbaton.core.destination import Destination
from kvbaton.core.engine import Engine
from kvbaton.core.scheduler import Scheduler
from kvbaton.protocol import messages as m
from tests.sim.catching import catches
from tests.sim.devices import adapter
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene

ROOM_FOR_ONE = {"max_adapters": 1, "adapter_values": 64}


@catches(Scheduler._admit_waiting, "self.adapters_are_full = True", "break")
def test_a_sequence_that_waits_for_an_adapters_room_holds_up_only_later_adapters():
    world, router = scene("mixed", **ROOM_FOR_ONE)
    first = router.submit(prompt(5), max_tokens=100, adapter=adapter(1))
    world.run_until(lambda: first.output)
    other = router.submit(prompt(5), max_tokens=2, adapter=adapter(2))
    again = router.submit(prompt(5), max_tokens=2, adapter=adapter(1))
    base = router.submit(prompt(5), max_tokens=2)
    world.run_for(0.2)
    assert [bool(seq.output) for seq in (other, again, base)] == [False, False, True]
    world.finish()
    assert_exact(first, other, again, base)
    assert world.total("adapter_loads") == 3


def test_urgent_work_takes_an_adapters_room_too():
    world, router = scene("mixed", **ROOM_FOR_ONE)
    batch = router.submit(prompt(5), max_tokens=100, adapter=adapter(1), priority=1)
    world.run_until(lambda: batch.output)
    urgent = router.submit(prompt(5), max_tokens=2, adapter=adapter(2))
    world.run_for(0.3)
    assert not urgent.num_tokens_left
    world.finish()
    assert_exact(batch, urgent)


@catches(Destination.start_reads, "if seq.awaits_adapter:", "if False:")
def test_a_draining_worker_decodes_on_until_the_destination_has_the_adapter():
    world, router = scene("mixed", **ROOM_FOR_ONE)
    seq = router.submit(prompt(40), max_tokens=200, adapter=adapter(1))
    world.run_until(lambda: seq.output)
    destination = world.add_worker("mixed", **ROOM_FOR_ONE)
    held = []
    loaded, destination._loaded = destination._loaded, held.append
    world.connect()
    world.workers[0].drain()
    world.run_for(0.5)
    assert not world.seen(m.Cut)
    destination.act(loaded, *held)
    world.finish()
    assert_exact(seq)
    assert_moved(world, 1)


def test_an_adapter_that_cannot_be_loaded_fails_only_its_own_sequences():
    world, router = scene("mixed", **ROOM_FOR_ONE)
    (worker,) = world.workers
    worker._loaded = lambda _: worker.engine.on_adapter_loaded("it is damaged")
    bad = router.submit(prompt(5), max_tokens=2, adapter=adapter(1))
    base = router.submit(prompt(5), max_tokens=50)
    world.finish()
    assert bad.failure.message == "its adapter cannot be loaded: it is damaged"
    assert not worker.engine.adapters.residents
    assert_exact(base)


@catches(ResidentAdapters.users_in_the_way, "return []", "return preemptible[:1]")
def test_no_sequence_is_preempted_for_an_adapter_unless_that_makes_room():
    world, router = scene("mixed", blocks=512, **ROOM_FOR_ONE)
    router.submit(prompt(5), max_tokens=600, adapter=adapter(1))
    batch = router.submit(prompt(40), max_tokens=1000, priority=1)
    world.run_until(lambda: batch.output)
    router.submit(prompt(5), max_tokens=2, adapter=adapter(2))
    world.run_for(1)
    assert not world.total("preemptions")
    assert batch.num_generated > 20


@catches(Engine._has_room_for, "if message.record.adapter and", "if False and")
def test_a_stream_stays_on_its_prefill_worker_while_decode_has_no_room_for_its_adapter():
    world, router = scene("prefill", "decode", blocks=512, **ROOM_FOR_ONE)
    first = router.submit(prompt(200), max_tokens=300, adapter=adapter(1))
    world.run_until(lambda: first.num_generated > 5)
    second = router.submit(prompt(300, 1), max_tokens=1000, adapter=adapter(2))
    world.run_until(lambda: first.num_generated > 250)
    assert second.num_generated > 50
    assert len(world.seen(m.Refused)) < 10
    world.finish()
    assert_exact(first, second)
    assert world.total("kv_transfers") == 2
    assert_moved(world, 2)


def test_a_stream_outlives_a_worker_that_cannot_load_its_adapter():
    world, router = scene("mixed", **ROOM_FOR_ONE)
    seq = router.submit(prompt(8), max_tokens=100, adapter=adapter(1))
    world.run_until(lambda: seq.output)
    faulty = world.add_worker("mixed", **ROOM_FOR_ONE)
    faulty._loaded = lambda _: faulty.engine.on_adapter_loaded("MemoryError()")
    world.connect()
    world.workers[0].kill()
    world.run_until(lambda: world.seen(m.Failed))
    world.add_worker("mixed", **ROOM_FOR_ONE)
    world.connect()
    world.finish()
    assert_exact(seq)
