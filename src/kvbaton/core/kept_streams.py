"""The output of resumable streams, which a worker keeps for a router that takes one over."""

from array import array
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field

from kvbaton.core.actions import Outbox
from kvbaton.core.sequence import Sequence
from kvbaton.protocol import messages as m

KEEP_S = 300.0
MAX_STREAMS = 16_384
MAX_TOKENS = 4 << 20  # of all streams, at four bytes each
_MAX_RECALLED_TOKENS = 1 << 20  # so that an answer fits a frame


@dataclass(slots=True)
class _KeptStream:
    billed: m.Billed
    expires_at: float = 0.0
    outputs: dict[int, "array[int]"] = field(default_factory=dict)  # by the index of the choice
    routers: dict[int, None] = field(default_factory=dict)  # those that have had a part in it


class KeptStreams:
    """Answers Recall with the tokens of a stream's sequences, whether they still run or have ended.

    It is only a cache: a router generates again what no worker has kept. So a stream is forgotten
    KEEP_S after its last use, or sooner if others need the room. It holds no KV blocks. Those
    stay in the prefix cache, like the blocks of any sequence that has ended.
    """

    def __init__(self, outbox: Outbox, routers: Container[int]) -> None:
        """`routers` has the ids of those that are connected."""
        self.num_tokens = 0
        self.open: dict[str, dict[Sequence, None]] = {}  # sequences that have not ended, by stream
        self._kept: OrderedDict[str, _KeptStream] = OrderedDict()  # least recently used first
        self._outbox = outbox
        self._routers = routers
        self._now = 0.0

    def on_added(self, seq: Sequence) -> None:
        if stream_id := seq.record.stream_id:
            self.open.setdefault(stream_id, {})[seq] = None
            self._join(seq.router_id, stream_id)

    def on_removed(self, seq: Sequence) -> None:
        record = seq.record
        if not record.stream_id:
            return
        del self.open[record.stream_id][seq]
        if not self.open[record.stream_id]:
            del self.open[record.stream_id]
        outputs = self._join(seq.router_id, record.stream_id).outputs
        output = record.tokens[record.prompt_len :]
        num_gained = len(output) - len(outputs.get(record.stream_choice, ()))
        if num_gained > 0:
            outputs[record.stream_choice] = array("i", output)
            self.num_tokens += num_gained

    def on_recall(self, router_id: int, stream_id: str) -> None:
        stream = self._join(router_id, stream_id)
        outputs = {choice: output.tolist() for choice, output in stream.outputs.items()}
        for seq in self.open.get(stream_id, ()):  # its router may be dead, and not yet given up
            record = seq.record
            output = record.tokens[record.prompt_len :]
            if len(output) > len(outputs.get(record.stream_choice, ())):
                outputs[record.stream_choice] = output
        self._outbox.send(router_id, m.Recalled(stream_id, _within_limit(outputs)))

    def on_billed(self, billed: m.Billed) -> None:
        """A stream's requests can end in any order, since a router may not notice a client go."""
        stream = self._use(billed.stream_id)
        stream.billed = stream.billed.merged_with(billed)
        for router_id in stream.routers:
            if router_id in self._routers:
                self._outbox.send(router_id, stream.billed)

    def expire(self, now: float) -> None:
        self._now = now
        while self._kept:
            oldest = next(iter(self._kept.values()))
            has_room = len(self._kept) <= MAX_STREAMS and self.num_tokens <= MAX_TOKENS
            if has_room and now < oldest.expires_at:
                return
            self._kept.popitem(last=False)
            self.num_tokens -= sum(map(len, oldest.outputs.values()))

    def _join(self, router_id: int, stream_id: str) -> _KeptStream:
        """From now on the router hears of the stream's usage, beginning with that so far."""
        stream = self._use(stream_id)
        stream.routers[router_id] = None
        if stream.billed.prompt_tokens and router_id in self._routers:
            self._outbox.send(router_id, stream.billed)
        return stream

    def _use(self, stream_id: str) -> _KeptStream:
        if stream_id not in self._kept:
            self._kept[stream_id] = _KeptStream(m.Billed(stream_id))
        self._kept.move_to_end(stream_id)
        stream = self._kept[stream_id]
        stream.expires_at = self._now + KEEP_S
        return stream


def _within_limit(outputs: dict[int, list[int]]) -> dict[int, list[int]]:
    room = _MAX_RECALLED_TOKENS
    fitting = {}
    for choice, output in outputs.items():
        fitting[choice] = output[:room]
        room -= len(fitting[choice])
    return fitting
