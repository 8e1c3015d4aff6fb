"""Learns how long steps take, so that a chunk of a prompt can be sized in seconds."""

import math
from dataclasses import dataclass

from kvbaton.core.plan import Chunk

MIN_CHUNK = 16
_UNMEASURED_WORK = 64
_LONE_KEY_FACTOR = 4  # one row's attention waits for memory, and a chunk's does not
_MOST_OF_GAP = 0.75
_WEIGHT = 0.25  # of the latest step


@dataclass(frozen=True)
class Costs:
    """In units of work: what one row costs in the layers' products."""

    key: float = 0.0  # for one row to attend to one key
    logits: float = 0.0


class StepTimeModel:
    def __init__(self, costs: Costs) -> None:
        self.work_s = 0.0  # for one unit, in steps with a prompt
        self.decode_step_s = 0.0  # for a step without one
        self._costs = costs
        self._streams_work = 0.0  # in the latest step

    def work(self, start: int, length: int) -> float:
        if length == 1:
            return 1 + self._costs.logits + _LONE_KEY_FACTOR * self._costs.key * start
        return length * (1 + self._costs.key * (start + length / 2))

    def length_for(self, start: int, work: float) -> int:
        """Of the longest chunk within that work."""
        first, key, work = 1 + self._costs.key * start, self._costs.key, max(work, 0)
        return int(2 * work / (first + math.sqrt(first * first + 2 * key * work)))

    def work_within(self, step_s: float, gap_s: float) -> float:
        """If decoding alone takes nearly `step_s`, prompts get as much time again.

        They get as little as a quarter, for the sake of a `gap_s` that the streams can still meet.
        """
        shared_s = 2 * self.decode_step_s
        if self.decode_step_s < gap_s:
            shared_s = min(shared_s, max(_MOST_OF_GAP * gap_s, 1.25 * self.decode_step_s))
        return max(step_s, shared_s) / self.work_s if self.work_s else _UNMEASURED_WORK

    def learn(self, chunks: list[Chunk], took_s: float) -> None:
        if not chunks:
            return
        streams = sum(self.work(chunk.start, 1) for chunk in chunks if chunk.num_known_tokens == 1)
        if any(chunk.num_known_tokens >= MIN_CHUNK for chunk in chunks):
            work = sum(self.work(chunk.start, chunk.length) for chunk in chunks)
            self.work_s = _blend(self.work_s, took_s / work)
            # While prompts keep coming, this is the only sign that the streams have changed.
            left = min(1, streams / (self._streams_work or 1))
            self.decode_step_s = max(self.decode_step_s * left, self.work_s * streams)
        else:
            self.decode_step_s = _blend(self.decode_step_s, took_s)
        self._streams_work = streams


def _blend(old: float, new: float) -> float:
    """One step in which the process was paused must not count for much."""
    return old + _WEIGHT * (min(new, 4 * old) - old) if old else new
