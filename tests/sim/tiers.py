"""A simulated tier, and a worker's copies to and from it. They mirror the package `offload`."""

from collections import OrderedDict
from itertools import takewhile

from kvbaton.core.tier_actions import Loaded
from kvbaton.protocol.prefix_query import Tier


class SimTier:
    """A disk that workers may share, or one worker's host memory."""

    def __init__(self, capacity, kind=Tier.DISK, entry_s=0.002):
        self.capacity, self.kind, self.entry_s = capacity, kind, entry_s
        self.entries = OrderedDict()  # the least recently used first
        self.is_down = False

    def put(self, key, data, origins):
        self.entries.setdefault(key, (data, origins))
        self.entries.move_to_end(key)
        while len(self.entries) > self.capacity:
            self.entries.popitem(last=False)

    def get(self, key):
        return None if self.is_down else self.entries.get(key)


class SimTiers:
    """Each copy happens as late as it may, which is the worst case for reuse of its blocks."""

    def __init__(self, worker, tier):
        self.worker, self.tier, self.world = worker, tier, worker.world
        self._copies = []

    def carry_out(self, actions):
        if actions.commit_save:
            self._commit(actions.commit_save.is_valid)
        for origin in actions.distrusted:
            for key, (_, origins) in list(self.tier.entries.items()):
                if origin in origins:
                    del self.tier.entries[key]
        if actions.save:
            self._later(len(actions.save.entries), self._copy, actions.save.entries)
        for load in actions.loads:
            self._later(1, self._look_up, load)

    def _later(self, num_entries, *call):
        took_s = self.world.duration(self.tier.entry_s * num_entries)
        self.world.after(min(took_s, 2), self.worker.act, *call)

    def _key(self, group, block_hash):
        return self.worker.hello.fingerprint, group, block_hash

    def _copy(self, entries):
        self._copies = [(entry, self._read(entry)) for entry in entries]
        self.worker.engine.on_copied()

    def _read(self, entry):
        device = self.worker.device
        return device.read_state(entry.blocks) if entry.is_state else device.read(entry.blocks[0])

    def _write(self, entry, data):
        if entry.is_state:
            self.worker.device.write_state(entry.blocks, 0, data)
        else:
            self.worker.device.write(entry.blocks[0], data)

    def _commit(self, is_valid):
        for (entry, data), valid in zip(self._copies, is_valid, strict=True):
            if not valid:
                self.world.note("a block was evicted during its save")
            elif not self.tier.is_down:
                origins = frozenset(entry.origins)
                self.tier.put(self._key(entry.group, entry.block_hash), data, origins)
        self._later(len(is_valid), self.worker.engine.on_saved)

    def _look_up(self, load):
        def count_entries(group, start, end):
            keys = (self._key(group, each) for each in load.query.hashes[start:end])
            return len(list(takewhile(self.tier.get, keys)))

        end = load.query.longest_hit(count_entries)
        if end:
            self._later(len(load.entries(end)), self._load, load, end)
        else:
            self.worker.engine.on_loaded(load.id, Loaded())

    def _load(self, load, end):
        num_loaded, all_origins = 0, frozenset()
        for entry in load.entries(end):
            key = self._key(entry.group, entry.block_hash)
            found = self.tier.get(key)
            if not found or self.world.random.random() < 4 * self.world.jitter:
                self.world.note("a load ended early")
                break
            data, origins = found
            self.tier.entries.move_to_end(key)
            self._write(entry, data)
            num_loaded += 1
            all_origins |= origins
        self.worker.engine.on_loaded(
            load.id, Loaded(end, (self.tier.kind,) * num_loaded, all_origins)
        )
