"""What an engine asks of its worker's tiers: host memory and a disk."""

from dataclasses import dataclass

from kvbaton.protocol.prefix_query import PrefixQuery, Tier


@dataclass(frozen=True, slots=True)
class TierEntry:
    """One entry of the prefix cache, and the blocks of the pool that it is copied from or to."""

    group: int
    block_hash: bytes  # it covers the tokens, the salt and the adapter
    blocks: list[int]  # one of KV, or the pages of a checkpoint
    is_state: bool = False
    origins: tuple[str, ...] = ()  # in a save: those of its KV, this worker's own included


@dataclass(frozen=True, slots=True)
class Save:
    """Copy the entries that a tier lacks out of the pool, and then call `Engine.on_copied`.

    The engine holds no reference to the blocks, so a step may overwrite one during the copy. No
    copy may therefore enter a tier before `CommitSave`. There is one save at a time.
    """

    entries: list[TierEntry]


@dataclass(frozen=True, slots=True)
class CommitSave:
    """Put the valid copies of the last Save into the tiers, and then call `Engine.on_saved`."""

    is_valid: list[bool]  # for each of its entries


@dataclass(frozen=True, slots=True)
class Load:
    """Copy the longest hit that the tiers have into the pool, and then call `Engine.on_loaded`.

    A load must end even if the disk hangs, and write nothing afterwards. It should give up once it
    is well behind the time that computing would have taken.
    """

    id: int
    query: PrefixQuery
    blocks: list[int]  # enough for a hit of any length
    token_s: float  # the time to compute one token instead

    def entries(self, end: int) -> list[TierEntry]:
        """Says where each entry of a hit of that length goes, in the order of loading."""
        entries = []
        num_used = 0
        for group, block_index in self.query.places(end):
            state_blocks = self.query.groups[group].state_blocks
            blocks = self.blocks[num_used : num_used + (state_blocks or 1)]
            num_used += len(blocks)
            block_hash = self.query.hashes[block_index]
            entries.append(TierEntry(group, block_hash, blocks, is_state=bool(state_blocks)))
        return entries


@dataclass(frozen=True, slots=True)
class Loaded:
    """How far a Load got. The default is a miss."""

    end: int = 0  # the length in blocks of the hit that it tried to load
    # Where each of the first of `Load.entries(end)` came from. Every rank has loaded that many.
    tiers: tuple[Tier, ...] = ()
    origins: frozenset[str] = frozenset()  # of those entries
