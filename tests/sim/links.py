"""A simulated link, with the real codec, frames of real sizes and send buffers."""

from collections import deque
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from kvbaton.core.destination import ImportPhase
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES
from kvbaton.protocol.frames import FrameDecoder, Unreadable

WORKER_SILENCE_S = 4
GARBLED = "garbled"  # a record with this cache salt arrives with a value of the wrong type
_TO_WORKER, _TO_ROUTER = FrameDecoder(m.ToWorker), FrameDecoder(m.ToRouter)


@dataclass(frozen=True)
class Network:
    """The product's limits, scaled down to the simulator's small records."""

    bytes_per_s: float
    window_bytes: int = 2000  # of a router's send queue
    congested_bytes: int = 300  # unsent, at which a worker pauses a router's sequences
    buffer_bytes: int = 24_000  # unsent, at which a link is cut off


class _SendBuffer:
    def __init__(self, world, deliver, on_empty):
        self.frames = deque()
        self.size = 0
        self._world, self._deliver, self._on_empty = world, deliver, on_empty

    def write(self, frame):
        if self._world.network is None:
            self._deliver(frame)
            return
        self.frames.append(frame)
        self.size += len(frame)
        if len(self.frames) == 1:
            self._begin()

    def flush(self):
        while self.frames:
            self._deliver(self.frames.popleft())

    def _begin(self):
        self._world.after(len(self.frames[0]) / self._world.network.bytes_per_s, self._end)

    def _end(self):
        if not self.frames:
            return
        self.size -= len(self.frames[0])
        self._deliver(self.frames.popleft())
        if self.frames:
            self._begin()
        else:
            self._on_empty()


class Link:
    """It is ordered and delayed, and each end notices by itself that it has closed."""

    def __init__(self, world, router, worker):
        self.world, self.router, self.worker = world, router, worker
        self.id = object()
        self.open = router.alive and worker.alive
        self.silent = False
        self.lossy = False  # what is sent now never arrives
        self._arrival = {router: 0.0, worker: 0.0}
        self._awaits_drain = False
        self._downstream = _SendBuffer(
            world, lambda frame: self._carry(worker, self._at_worker, frame), self._on_drained
        )
        self._upstream = _SendBuffer(
            world, lambda frame: self._carry(router, self._at_router, frame), worker.act
        )
        if self.open:
            router.links[worker.name] = self
            self._carry(worker, self._worker_accepts)

    @property
    def congested(self):
        network = self.world.network
        return self.open and network is not None and self._upstream.size > network.congested_bytes

    def to_worker(self, messages):
        self._write(self._downstream, [_garble(message) for message in messages])

    def to_router(self, messages):
        if self.open and not self.lossy and self.world.random.random() < self.world.jitter:
            messages = messages + [each for each in messages if isinstance(each, m.Token)]
        self._write(self._upstream, messages)

    def await_drain(self):
        self._awaits_drain = True
        if not self._downstream.frames:
            self._on_drained()

    def delay(self, toward, duration_s):
        self._arrival[toward] = max(self._arrival[toward], self.world.now + duration_s)

    def partition(self):
        self.lossy = True
        self.world.after(WORKER_SILENCE_S, self.time_out, 6)

    def time_out(self, worker_notices_s=0):
        self.silent |= self.open
        self.close(worker_notices_s)

    def close(self, worker_notices_s=0):
        if self.open and (self.silent or not self.lossy):  # not even a reset crosses a partition
            self.open = False
            self._downstream.frames.clear()
            self._upstream.flush()
            self._carry(self.router, self._router_notices)
            self.world.after(worker_notices_s, self._carry, self.worker, self._worker_notices)

    def _write(self, buffer, messages):
        if self.open and not self.lossy:
            buffer.write(msgspec.msgpack.encode(messages))
            if self.world.network and buffer.size > self.world.network.buffer_bytes:
                self.close()

    def _on_drained(self):
        if self._awaits_drain and not self.lossy:
            self._awaits_drain = False
            self.world.after(0, self.router.act, self._tell_drained)

    def _tell_drained(self):
        if self.open:
            self.router.supervisor.on_flushed(self.worker.name)

    def _carry(self, node, event, *arguments):
        world = self.world
        self._arrival[node] = max(self._arrival[node] + 1e-9, world.now + world.duration(0.001))
        world.after(self._arrival[node] - world.now, node.act, event, *arguments)

    def _worker_accepts(self):
        # A worker of the first release reads no features.
        features = FEATURES if self.worker.hello.features else ()
        self.worker.links[self.id] = self
        self.worker.engine.on_router(self.id, frozenset(features))

    def _at_worker(self, frame):
        engine = self.worker.engine
        for message in _TO_WORKER.decode(frame):
            self.world.record(self.worker, message)
            if isinstance(message, m.Resume) and not message.commit:
                seq = engine.sequences.get((self.id, message.epoch))
                incoming = engine.destination.imports.get(seq)
                if incoming and incoming.phase is ImportPhase.FETCHED:
                    self.world.note("a complete read was not committed")
            engine.on_message(self.id, message)

    def _at_router(self, frame):
        supervisor, name = self.router.supervisor, self.worker.name
        for message in _TO_ROUTER.decode(frame):
            self.world.record(self.worker, message)
            if name in supervisor.fleet.workers:
                supervisor.on_message(name, message)
            elif not isinstance(message, Unreadable):
                supervisor.on_worker(self.worker.hello, message)

    def _router_notices(self):
        router, name = self.router, self.worker.name
        del router.links[name]
        if name in router.supervisor.fleet.workers:
            router.supervisor.on_worker_lost(name, router.clock, fell_silent=self.silent)
        self.world.after(0.25, self._redial)

    def _redial(self):
        if self.worker.alive and self.worker.frozen:
            self.world.after(0.25, self._redial)
        else:
            Link(self.world, self.router, self.worker)

    def _worker_notices(self):
        self.worker.engine.on_router_lost(self.id)
        del self.worker.links[self.id]


def _garble(message):
    if isinstance(message, m.Run | m.Receive) and message.record.cache_salt == GARBLED:
        sampling = replace(message.record.sampling, top_k=40.0)
        return replace(message, record=replace(message.record, sampling=sampling))
    return message
