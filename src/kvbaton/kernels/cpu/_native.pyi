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
    float8_e4m3fn = 3
    float8_e8m0fnu = 4
    int8 = 5
    pairs = 6
    emulated_pairs = 7
    int16 = 8

class Encoding(Enum):
    uint4 = 0
    uint8 = 1
    e2m1 = 2
    e4m3 = 3

class Format:
    def __init__(
        self,
        encoding: Encoding,
        group_size: int,
        scale_dtype: Dtype,
        has_zero_points: bool,
        is_reordered: bool,
        /,
    ) -> None: ...

class Matrix:
    def __init__(
        self,
        outputs: int,
        inputs: int,
        dtype: Dtype,
        gated: bool,
        experts: int,
        format: Format | None = None,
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
    def fill_quantized(
        self,
        matrix: Packed,
        first_row: int,
        codes: Tensor,
        scales: Tensor,
        row_scales: Tensor,
        zero_points: Tensor | None,
        input_order: Tensor | None,
    ) -> None: ...
    def lower(self, name: str, fields: dict[str, object], /) -> Op | None: ...
    def run(
        self,
        ops: Sequence[Op],
        tokens: Sequence[int],
        spans: Sequence[tuple[int, int, Sequence[int]]],
        logits_indices: Sequence[int],
        adapter_slots: Sequence[int],
        states: Sequence[tuple[Sequence[int], Sequence[int], int, Sequence[int], int]] = (),
    ) -> None: ...
    def sample(
        self, logits: Tensor, params: Sequence[SampleParams], /
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...
