"""Where the ranks on a host see which of them are busy, so that they can use the idle cores."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.shared_memory import SharedMemory


class CoreBoard(NamedTuple):
    """One rank's view of the board. `cpu/csrc/core_board.h` has the rule by which it is read."""

    entries: Tensor  # an int64 for each rank, in memory that they share
    own_index: int
    num_cores: int  # that all of these ranks divide

    @classmethod
    def open(
        cls, memory: SharedMemory, own_index: int, num_ranks: int, num_cores: int
    ) -> "CoreBoard":
        """Raises OSError if the memory is out of reach."""
        entries = torch.frombuffer(memory.map(), dtype=torch.int64, count=num_ranks)
        return cls(entries, own_index, num_cores)
