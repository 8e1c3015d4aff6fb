"""What can go wrong in a story. Each public method is one fault, at a place chosen at random."""

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import BLOCK_TOKENS
from tests.sim.devices import FATAL


def is_step_report(message):
    return isinstance(message, m.Computing) and bool(message.chunks)


class Faults:
    def __init__(self, world, smallest_pool):
        self.world, self.random = world, world.random
        self.cancelled = set()
        self._smallest_pool = smallest_pool

    def some(self, nodes):
        return self.random.choice([node for node in nodes if node.alive] or nodes)

    # Clients

    def cancel(self):
        router = self.some(self.world.routers)
        if running := list(router.supervisor.sequences):
            self.cancelled.add(seq := self.random.choice(running))
            router.cancel(seq)

    def slow_client(self):
        router = self.some(self.world.routers)
        if running := list(router.supervisor.sequences):
            seq = self.random.choice(running)
            if seq.output:
                self.world.note("a running sequence was suspended")
            router.act(router.supervisor.suspend, seq)
            self.world.after(
                self.random.choice([0, 1]), router.act, router.supervisor.unsuspend, seq
            )

    def squeeze(self, source):
        """An old request takes a source's whole pool, and the routers hear of it late."""
        router = self.some(self.world.routers)
        length = self._smallest_pool * BLOCK_TOKENS - 1
        router.submit(self.random.choices(range(FATAL), k=length), max_tokens=1, arrived_at=-100.0)
        for link in source.links.values():
            link.delay(link.router, 0.3)
        if self.random.random() < 0.5:  # the blocks are reused before they are read
            self.world.hold_reads = True
            self.world.after(0.15, self.world.release_reads)

    # Processes

    def kill(self, worker=None):
        (worker or self.some(self.world.workers)).kill()

    def drain(self, worker=None):
        (worker or self.some(self.world.workers)).drain()

    def freeze(self, worker=None):
        worker = worker or self.some(self.world.workers)
        worker.freeze()
        self.world.after(self.random.choice([0.1, 1, 6]), worker.thaw)

    def wave(self):
        """Workers are reclaimed one after another."""
        gap_s = self.random.choice([0.02, 0.1, 0.5])
        for number in range(self.random.randint(2, 4)):
            self.world.after(number * gap_s, self.kill)

    def worst_wave(self, kills=4):
        """Each kill falls on the next worker to take up a sequence, if one does within a second."""

        def kill_and_go_on(worker):
            worker.kill()
            self.worst_wave(kills - 1)

        if kills:
            self.world.ambush(is_step_report, kill_and_go_on, for_s=1)

    def kill_router(self):
        if all(router.alive for router in self.world.routers) and len(self.world.routers) > 1:
            self.world.routers[0].kill()

    # Links and reads

    def reset_link(self):
        if link := self._some_link():
            link.close(self.random.choice([0, 2]))

    def flaky_relay(self, drops=4):
        """Drops a living worker's links whenever it takes up a sequence, several times running."""

        def drop(worker):
            for link in list(worker.links.values()):
                link.close()
            self.flaky_relay(drops - 1)

        if drops:
            self.world.ambush(is_step_report, drop, for_s=5)

    def partition(self):
        if link := self._some_link():
            link.partition()

    def unknown_message(self):
        """As a later release might send by mistake."""
        if (link := self._some_link()) and link.id in link.worker.links:
            self.random.choice([link.to_worker, link.to_router])([{"type": "Novelty"}])

    def hold_reads(self):
        self.world.hold_reads = True
        self.world.after(self.random.choice([0.2, 1, 8]), self.world.release_reads)

    def _some_link(self):
        links = list(self.some(self.world.routers).links.values())
        return self.random.choice(links) if links else None
