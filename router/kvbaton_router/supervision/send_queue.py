"""The messages that wait to go to one worker, with back-pressure on the large ones."""

from kvbaton.protocol import messages as m
from kvbaton.protocol.frames import payload_bytes

WINDOW_BYTES = 4 << 20
_SMALL_MESSAGES_PER_WINDOW = 1024  # a message that is this small never waits for the window


class SendQueue:
    """Lets out one window of records, and the next only after `on_flushed`.

    A record that waits is not yet encoded, so the choices of a request share their grammar here.
    The messages about one epoch keep their order. All others, such as those of other
    sequences' handoffs, pass the records that wait.
    """

    def __init__(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self._small_bytes = window_bytes // _SMALL_MESSAGES_PER_WINDOW
        self._unflushed_bytes = 0
        self._ready: list[m.ToWorker] = []
        self._held: dict[int, list[m.ToWorker]] = {}  # by epoch, in order of arrival

    @property
    def is_full(self) -> bool:
        return self._unflushed_bytes >= self._window_bytes

    @property
    def num_held(self) -> int:
        """Counts the epochs whose messages wait for the window."""
        return len(self._held)

    def put(self, message: m.ToWorker) -> None:
        if not isinstance(message, m.About):
            self._ready.append(message)
        elif message.epoch in self._held:
            self._put_behind_held(message.epoch, message)
        elif self.is_full and payload_bytes(message) > self._small_bytes:
            self._held[message.epoch] = [message]
        else:
            self._release(message)

    def on_flushed(self) -> None:
        """Call when all that was taken has left the router."""
        self._unflushed_bytes = sum(map(payload_bytes, self._ready))
        while self._held and not self.is_full:
            oldest_epoch = next(iter(self._held))
            for message in self._held.pop(oldest_epoch):
                self._release(message)

    def take(self) -> list[m.ToWorker]:
        ready, self._ready = self._ready, []
        return ready

    def _put_behind_held(self, epoch: int, message: m.ToWorker) -> None:
        """A Cancel does not wait, but drops the messages that it makes pointless."""
        if not isinstance(message, m.Cancel):
            self._held[epoch].append(message)
            return
        first = self._held.pop(epoch)[0]
        worker_knows_epoch = not isinstance(first, m.Run | m.Receive)
        if worker_knows_epoch:
            self._ready.append(message)

    def _release(self, message: m.ToWorker) -> None:
        self._ready.append(message)
        self._unflushed_bytes += payload_bytes(message)
