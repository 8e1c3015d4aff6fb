"""Takes apart the tensors that hold one matrix, scale or bias of all of a layer's experts."""

from collections.abc import Iterator

from kvbaton.errors import SetupError
from kvbaton.executor.stored_tensor import DTYPES, FLOATS, StoredTensor

_MATRICES = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
# The endings of a fused tensor's name, with the last word of our name for each expert's part.
_KINDS = {
    "": "weight",
    "_bias": "bias",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight_blocks",
    "_scales": "weight_scales",
}
_FUSED = {fused + ending: (fused, kind) for fused in _MATRICES for ending, kind in _KINDS.items()}
_MIN_DIMENSIONS = {"bias": 2, "weight_scale_inv": 1}  # the other kinds have at least 3


def unfuse(
    key: str, whole: StoredTensor, *, interleaved: bool
) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each expert's part of a fused tensor under its own key, and any other as it is.

    Up rows follow all of the gate rows, unless the family's experts are `interleaved`.
    """
    experts, _, last_word = key.rpartition(".")
    if not (experts.endswith(".experts") and last_word in _FUSED and whole.dtype in DTYPES):
        yield key, whole
        return
    fused, kind = _FUSED[last_word]
    if len(whole.shape) < _MIN_DIMENSIONS.get(kind, 3):
        raise SetupError(f"the tensor {whole.name} is {whole.shape}, which lacks a dimension")
    is_plain = kind in ("weight", "bias") and whole.dtype in FLOATS
    if interleaved and kind == "weight" and not (is_plain and len(whole.shape) == 3):
        raise SetupError(
            f"the tensor {whole.name} is {whole.shape} of type {whole.dtype}, but this family's "
            "fused experts must be matrices of floats, or MXFP4 blocks"
        )
    # Quantised halves stay one module, since a block of scales may span both.
    matrices = _MATRICES[fused] if is_plain or interleaved else (fused,)
    for expert in range(whole.shape[0]):
        of_expert = whole.section(range(expert, expert + 1))._replace(shape=whole.shape[1:] or [1])
        if interleaved and kind == "weight":
            of_expert = of_expert.transposed()
        for index, matrix in enumerate(matrices):
            rows = _rows_of(index, len(matrices), of_expert.shape[0], interleaved)
            yield f"{experts}.{expert}.{matrix}.{kind}", of_expert.section(rows)


def _rows_of(index: int, num_matrices: int, num_rows: int, interleaved: bool) -> range:
    if interleaved:
        return range(index, num_rows, num_matrices)
    return range(index * num_rows // num_matrices, (index + 1) * num_rows // num_matrices)
