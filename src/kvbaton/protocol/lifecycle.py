"""The states of a replica, the transitions between them, and the orders that bring those about."""

from enum import StrEnum

from msgspec import Struct

PATH = "/admin/lifecycle"


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPED = "stopped"

    def toward(self, wanted: "State") -> "State":
        """Returns `wanted` if it may follow, else this state: a late order does nothing."""
        return wanted if wanted in _TRANSITIONS[self] else self


_TRANSITIONS = {
    State.STARTING: {State.READY, State.DRAINING},
    State.READY: {State.DRAINING},
    State.DRAINING: {State.STOPPED},
    State.STOPPED: set(),
}


class Order(Struct, frozen=True, omit_defaults=True):
    """The query of a POST to PATH. An order can be repeated, and an empty one only asks."""

    pod_uid: str | None = None  # addresses are reused, so an order names its pod
    wanted: State | None = None
    leaving: bool | None = None  # the replica will go soon, so drains should avoid it


class Usage(Struct, frozen=True):
    """A worker's demand, for the autoscaler. `kvbaton.core.step_time` defines a unit of work.

    The fields' names are on the wire. In them, a prompt is a prefill, and a stream is a decode.
    """

    # Since the worker's start
    prompts: int  # prefills that it has finished
    prompt_s: float  # the time that it spent on prefill
    stream_work: float  # the work that it did on decodes
    work_s: float  # the time for one unit of work in a large step; 0 until its first prefill
    # At this moment
    queued_work: float  # that its unfinished prefills still need
    streams: int  # sequences that are decoding
    step_s: float  # the time of a step that only decodes
    kv_share: float  # the share of its pool that is in use
    least_step_s: float = 0.0  # the time of its shortest step so far


class Report(Struct, frozen=True):
    """The answer to an order."""

    ranks: list[State]
    load: int  # a worker's sequences, or a router's requests
    leaving: bool
    stalled: bool = False
    usage: Usage | None = None  # of a worker that has loaded


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"
