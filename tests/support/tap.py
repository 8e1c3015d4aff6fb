"""A proxy on a link, which lets a test act between two steps of the protocol."""

import contextlib
import socket
import threading

import msgspec

from kvbaton.protocol.messages import Heartbeat


class Tap:
    def __init__(self, worker):
        self._worker = (worker.host, worker.port)
        self._listener = socket.create_server((worker.host, 0))
        self.address = f"{worker.host}:{self._listener.getsockname()[1]}"
        self._trap = None
        self._replacement = (b"", b"")
        self.bytes = 0  # both ways, without heartbeats
        self._router = None
        self._sending = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def on(self, action, kind, **fields):
        """Calls `action` once, just before the next such message is passed on, either way.

        Each field is a value, or a range of them.
        """
        sprung = threading.Event()
        self._trap = ({"type": kind, **fields}, action, sprung)
        return sprung

    def drop(self):
        """Ends the connection, as a relay may. It takes the next one as usual."""
        self._router.shutdown(socket.SHUT_RDWR)

    def replace(self, old, new):
        """In every frame from now on, with bytes of the same length."""
        self._replacement = (old, new)

    @contextlib.contextmanager
    def feigning_life(self):
        """Sends the router heartbeats in the worker's name, so that a frozen one is not lost."""
        over, body = threading.Event(), msgspec.msgpack.encode([Heartbeat()])

        def beat(router):
            with contextlib.suppress(OSError):
                while not over.wait(0.2):
                    with self._sending:
                        router.sendall(len(body).to_bytes(4) + body)

        threading.Thread(target=beat, args=[self._router], daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _accept(self):
        while True:
            router, _ = self._listener.accept()
            try:
                worker = socket.create_connection(self._worker)
            except OSError:
                router.close()
                continue
            self._router = router
            for ends in ((router, worker), (worker, router)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink):
        with contextlib.suppress(OSError), source, source.makefile("rb") as frames:
            while (header := frames.read(4)) and (body := frames.read(int.from_bytes(header))):
                self._inspect(msgspec.msgpack.decode(body))
                self.bytes += len(body) * (b"Heartbeat" not in body)
                with self._sending if sink is self._router else contextlib.nullcontext():
                    sink.sendall(header + body.replace(*self._replacement))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _inspect(self, frame):
        if self._trap and isinstance(frame, list):
            pattern, action, sprung = self._trap
            if any(_fits(message, pattern) for message in frame):
                self._trap = None
                action()
                sprung.set()


def _fits(message, pattern):
    return all(
        message.get(name) in (wanted if isinstance(wanted, range) else [wanted])
        for name, wanted in pattern.items()
    )
