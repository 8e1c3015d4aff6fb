"""How a sequence's recurrent state lies in blocks of the KV pool."""

import math
from dataclasses import dataclass

# A layer's state begins at a multiple of this many float32 values, and so does every page. So an
# aligned run of this length always lies within one block.
STATE_RUN = 128
VALUE_BYTES = 4
RUN_BYTES = STATE_RUN * VALUE_BYTES


@dataclass(frozen=True, kw_only=True)
class StateLayout:
    """A rank's part of one state is a float32 array: [state head, recurrent layer, values].

    A *state head* is the smallest part of a recurrent layer that a rank can compute alone: a key
    head of a gated delta net with its value heads, or a group of Mamba-2's heads.

    That array is cut into *pages*, and each page lies at the start of one block of the KV pool. So
    states and KV share all of the memory, in whatever proportion the requests need. Any range of
    state heads is contiguous in the array, which lets workers with different numbers of ranks read
    each other's states, although their pages have different sizes.
    """

    num_heads: int  # of the whole model
    layer_sizes: tuple[int, ...]  # the values of one head, each a multiple of STATE_RUN

    @property
    def values_per_head(self) -> int:
        return sum(self.layer_sizes)

    @property
    def head_bytes(self) -> int:
        return self.values_per_head * VALUE_BYTES

    @property
    def num_bytes(self) -> int:
        return self.num_heads * self.head_bytes

    def offset_of(self, layer: int) -> int:
        """Returns where a layer's values begin within a head. Only recurrent layers are counted."""
        return sum(self.layer_sizes[:layer])

    def heads_of(self, rank: int, num_ranks: int) -> range:
        return state_heads(self.num_heads, rank, num_ranks)

    def num_blocks(self, rank: int, num_ranks: int, block_bytes: int) -> int:
        """Counts the blocks that a rank's part fills. `block_bytes` are those on that rank."""
        own_bytes = len(self.heads_of(rank, num_ranks)) * self.head_bytes
        return math.ceil(own_bytes / page_bytes(block_bytes))

    def describe(self) -> str:
        return f"{self.num_heads}x{len(self.layer_sizes)} states of {self.num_bytes} bytes"


def state_heads(num_heads: int, rank: int, num_ranks: int) -> range:
    return range(num_heads * rank // num_ranks, num_heads * (rank + 1) // num_ranks)


def page_bytes(block_bytes: int) -> int:
    return block_bytes // RUN_BYTES * RUN_BYTES
