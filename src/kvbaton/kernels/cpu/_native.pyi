from collections.abc import Sequence
from enum import Enum

from torch import Tensor

def instruction_sets() -> list[str]: ...

class Packed: ...
class Op: ...

class Dtype(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    pairs = 4
    emulated_pairs = 5

class Matrix:
    def __init__(
        self, outputs: int, inputs: int, dtype: Dtype, gated: bool, experts: int, /
    ) -> None: ...

class SampleParams:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
        repetition_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        prompt: Sequence[int],
        output: Sequence[int],
        bias: Sequence[tuple[int, float]],
        logprobs: int,
        allowed: bytes,
        /,
    ) -> None: ...

class Device:
    def __init__(self, isa: str, threads: int, board: tuple[Tensor, int, int] | None) -> None: ...
    def allowed_threads(self) -> int: ...
    def progress(self) -> int: ...
    def has_pairs(self) -> bool: ...
    def matrix_bytes(self, layout: Matrix, /) -> int: ...
    def packed(self, storage: Tensor, layout: Matrix) -> Packed: ...
    def fill(self, matrix: Packed, first_row: int, rows: Tensor, /) -> None: ...
    def lower(self, name: str, fields: dict[str, object], /) -> Op | None: ...
    def run(
        self,
        ops: Sequence[Op],
        tokens: Sequence[int],
        spans: Sequence[tuple[int, int, Sequence[int]]],
        logits_indices: Sequence[int],
        /,
    ) -> None: ...
    def sample(
        self, logits: Tensor, params: Sequence[SampleParams], /
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...
