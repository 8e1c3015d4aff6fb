"""How one module's weights are quantised and stored, as a checkpoint's config describes it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kvbaton.kernels.formats import GROUP_MULTIPLE, Encoding, WeightFormat

E4M3_SCALES = "float8_e4m3fn"
E8M0_SCALES = "float8_e8m0fnu"


class Layout(Enum):
    """The tensors that hold a module's codes and scales. The executor has a reader for each."""

    UNPACKED = auto()  # `weight` has a byte for each code
    PACKED_INT = auto()  # compressed-tensors' `weight_packed`, in int32 words
    PACKED_FP4 = auto()  # compressed-tensors' `weight_packed`, in bytes
    MODELOPT_FP4 = auto()  # `weight` has two codes in a byte
    MXFP4_BLOCKS = auto()  # `*_blocks` and `*_scales`, for all of a layer's experts
    AWQ = auto()
    GPTQ = auto()  # it stores each zero point minus one
    GPTQ_V2 = auto()


_NUMBER_TYPES = {
    Encoding.UINT4: "INT4",
    Encoding.UINT8: "INT8",
    Encoding.E2M1: "FP4",
    Encoding.E4M3: "FP8",
}
_METHODS = {Layout.AWQ: "AWQ ", Layout.GPTQ: "GPTQ ", Layout.GPTQ_V2: "GPTQ "}
_SCALE_PREFIXES: dict[str | None, str] = {E4M3_SCALES: "NV", E8M0_SCALES: "MX"}


class _Names(NamedTuple):
    label: str
    name: str


@dataclass(frozen=True)
class Scheme:
    """It raises a ValueError for a group size that no kernel takes."""

    layout: Layout
    encoding: Encoding
    # A scale covers this many inputs of this many rows. None means all of them.
    group_size: int | None = None
    rows_per_scale: int | None = 1
    # The type in which the publisher writes scales, or None for the model's own. The memory plan
    # counts on it, but the stored tensor decides.
    scale_dtype: str | None = None
    has_zero_points: bool = False
    needs_g_idx: bool = False  # groups are not made of consecutive inputs

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size % GROUP_MULTIPLE:
            raise ValueError(
                f"a group or block of {self.group_size} inputs is not supported, "
                f"since it is no multiple of {GROUP_MULTIPLE}"
            )

    @property
    def is_per_tensor(self) -> bool:
        return self.rows_per_scale is None

    @property
    def has_global_scale(self) -> bool:
        """NVFP4's scales are FP8 numbers, which one more scale brings into range."""
        return self.scale_dtype == E4M3_SCALES

    @property
    def label(self) -> str:
        """Names the scheme for people, such as "AWQ INT4 (groups of 128)"."""
        return self._names().label

    @property
    def name(self) -> str:
        """Names the scheme in one word, such as "awq-int4-group128". It enters the fingerprint."""
        return self._names().name

    def planned_format(self, model_dtype: str) -> WeightFormat:
        """Returns the format of a matrix whose tensors are as the publisher writes them."""
        scale_dtype = "float32" if self.is_per_tensor else self.scale_dtype or model_dtype
        return WeightFormat(self.encoding, self.group_size, scale_dtype, self.has_zero_points)

    def _names(self) -> _Names:
        number_type = _NUMBER_TYPES[self.encoding]
        if self.scale_dtype in _SCALE_PREFIXES:  # these formats have one group size each
            kind = _SCALE_PREFIXES[self.scale_dtype] + number_type
            return _Names(label=kind, name=kind.lower())
        if self.is_per_tensor:
            phrase, word = "per tensor", "tensor"
        elif self.group_size is None:
            phrase, word = "per channel", "channel"
        elif self.rows_per_scale == 1:
            phrase, word = f"groups of {self.group_size}", f"group{self.group_size}"
        else:
            block = f"{self.rows_per_scale}x{self.group_size}"
            phrase, word = f"{block} blocks", f"block{block}"
        kind = _METHODS.get(self.layout, "") + number_type
        return _Names(label=f"{kind} ({phrase})", name=f"{kind} {word}".lower().replace(" ", "-"))


FP8_PER_TENSOR = Scheme(Layout.UNPACKED, Encoding.E4M3, rows_per_scale=None)
FP8_PER_CHANNEL = Scheme(Layout.UNPACKED, Encoding.E4M3, scale_dtype="float32")
MXFP8 = Scheme(Layout.UNPACKED, Encoding.E4M3, 32, scale_dtype=E8M0_SCALES)


def fp8_blocks(rows: int, inputs: int, scale_dtype: str | None = "float32") -> Scheme:
    return Scheme(Layout.UNPACKED, Encoding.E4M3, inputs, rows, scale_dtype)


def nvfp4(layout: Layout) -> Scheme:
    return Scheme(layout, Encoding.E2M1, 16, scale_dtype=E4M3_SCALES)


def mxfp4(layout: Layout) -> Scheme:
    return Scheme(layout, Encoding.E2M1, 32, scale_dtype=E8M0_SCALES)
