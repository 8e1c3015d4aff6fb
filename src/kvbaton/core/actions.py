"""What an engine asks of the worker around it."""

import itertools
from dataclasses import dataclass, field

from kvbaton.core.plan import Plan
from kvbaton.core.sequence import Sequence
from kvbaton.core.tier_actions import CommitSave, Load, Save
from kvbaton.protocol.messages import Endpoint, ToRouter
from kvbaton.protocol.record import Adapter, Sampling


@dataclass(frozen=True, slots=True)
class Read:
    """Copy blocks from another worker's pool to this one's, and then call `Engine.on_read`."""

    id: int
    source: Endpoint
    remote_blocks: list[int]
    local_blocks: list[int]
    # A recurrent state is not copied block by block, since its pages differ between workers with
    # different ranks. The read fills `state_blocks`, which are this worker's pages from number
    # `first_state_page` on. It finds their bytes in `remote_state`, which has all of the source's.
    remote_state: list[int] = field(default_factory=list)
    state_blocks: list[int] = field(default_factory=list)
    first_state_page: int = 0

    @property
    def written_blocks(self) -> list[int]:
        return self.local_blocks + self.state_blocks


@dataclass(frozen=True, slots=True)
class Compile:
    """Make a grammar ready for the token after `output`, and then call `Engine.on_compiled`."""

    seq_id: int
    sampling: Sampling
    output: list[int]


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Fetch an adapter and install it on every rank, and then call `Engine.on_adapter_loaded`."""

    adapter: Adapter
    slot: int
    offset: int  # in the memory for adapters, in values
    router_id: int  # of a router that has it


@dataclass(slots=True)
class Actions:
    """All that one `Engine.poll` asks for. Send the messages first, and run the plans in order."""

    messages: dict[int, list[ToRouter]] = field(default_factory=dict)  # one frame for each router
    plans: list[Plan] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    peers_to_forget: list[str] = field(default_factory=list)  # workers that have gone
    grammars_to_compile: list[Compile] = field(default_factory=list)
    grammars_to_discard: list[int] = field(default_factory=list)  # by the sequence's id
    adapter_to_load: LoadAdapter | None = None  # there is one load at a time
    # For the tiers, in this order
    commit_save: CommitSave | None = None
    distrusted: list[str] = field(default_factory=list)  # origins whose KV must not be used
    save: Save | None = None
    loads: list[Load] = field(default_factory=list)


class Outbox:
    """Collects the actions of an engine's parts until the next poll."""

    def __init__(self) -> None:
        self.actions = Actions()
        self._ids = itertools.count()

    def new_id(self) -> int:
        """Returns a number for a read or a load, which no other of this worker has."""
        return next(self._ids)

    def send(self, router_id: int, message: ToRouter) -> None:
        self.actions.messages.setdefault(router_id, []).append(message)

    def reply(self, seq: Sequence, message: ToRouter) -> None:
        """Sends a message to the router that the sequence came from."""
        self.send(seq.router_id, message)

    def take(self) -> Actions:
        actions, self.actions = self.actions, Actions()
        return actions
