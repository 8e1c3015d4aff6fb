"""The tensors of one quantised module."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvbaton.executor.stored_tensor import StoredTensor
from kvbaton.executor.tensors import StoredTensors
from kvbaton.models.quantization.scheme import Scheme


@dataclass(frozen=True)
class QuantizedModule:
    """A `kind` is the last word of a tensor's name, such as `weight_scale`."""

    tensors: StoredTensors
    name: str
    scheme: Scheme
    part_sizes: Sequence[int]  # the rows of each part of a fused module, such as qkv_proj
    num_inputs: int

    @property
    def num_rows(self) -> int:
        return sum(self.part_sizes)

    @property
    def num_groups(self) -> int:
        return math.ceil(self.num_inputs / (self.scheme.group_size or self.num_inputs))

    @property
    def codes_per_word(self) -> int:
        """A word is an int32."""
        return 32 // self.scheme.encoding.bits

    def num_words(self, num_codes: int) -> int:
        return math.ceil(num_codes / self.codes_per_word)

    def find(self, kind: str) -> StoredTensor | None:
        return self.tensors.find(f"{self.name}.{kind}")

    def open(self, kind: str, shape: list[int], dtypes: Collection[str]) -> StoredTensor:
        """Raises a SetupError if the tensor is missing, or has another shape or type."""
        return self.tensors.open(f"{self.name}.{kind}", shape, dtypes)

    def open_zero_points(
        self, kind: str, shape: list[int], dtypes: Collection[str]
    ) -> StoredTensor | None:
        """A symmetric scheme needs none, but some publishers store them all the same."""
        if self.scheme.has_zero_points or self.find(kind):
            return self.open(kind, shape, dtypes)
        return None

    def open_g_idx(self, kind: str) -> StoredTensor | None:
        """Opens the group number of each input, if it is needed or stored."""
        if self.scheme.needs_g_idx or self.find(kind):
            return self.open(kind, [self.num_inputs], ["I32", "I64"])
        return None
