"""Finds a checkpoint's tensors under each of the names and layouts that transformers reads."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from kvbaton.checkpoint.files import open_weights
from kvbaton.errors import SetupError

log = logging.getLogger(__name__)

_FLOATS = {"BF16", "F16", "F32", "F64"}
_MIXTRAL_WORDS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# One tensor can hold these matrices of all of a layer's experts.
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_DECODER_MODULES = {"embed_tokens", "layers", "norm", "lm_head"}
_REDUNDANT = "rotary_emb"  # old checkpoints store rope's frequencies and tables


class _Place(NamedTuple):
    """Where a matrix or a vector is stored."""

    path: Path
    stored_name: str
    shape: list[int]
    expert: int | None = None  # in a fused tensor
    first_row: int = 0


class StoredTensors:
    """The tensors in a checkpoint's files, asked for by the names that a graph uses.

    A name may be stored without `model.`, in Mixtral's words or Llama's, or fused with those of
    the other experts. It remembers what was read, so that it can tell what is left over.
    """

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, _Place] = {}
        self._read: set[str] = set()
        for path in files:
            with open_weights(path, "pt") as file:
                for stored_name in file.keys():  # noqa: SIM118
                    shape = file.get_slice(stored_name).get_shape()
                    for key, place in _parts(_Place(path, stored_name, shape)):
                        self._add(key, place)

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._places

    def tie(self, name: str, original: str) -> None:
        """A tied matrix may be stored under either name, or both. It is then read as `original`."""
        place = self._places.pop(_key(name), None)
        if place is not None:
            self._places.setdefault(_key(original), place)

    def read(self, name: str, shape: list[int], rows: range) -> Tensor:
        """Returns some rows of a tensor, or raises a SetupError unless that has this shape."""
        place = self._places.get(_key(name))
        if place is None:
            raise SetupError(f"the checkpoint has no tensor {name}, which its config.json implies")
        if place.shape != shape:
            raise SetupError(f"the tensor {name} is {place.shape}, but config.json implies {shape}")
        wanted = slice(place.first_row + rows.start, place.first_row + rows.stop)
        # Opened for each slice: the pages of a file that stayed mapped would be a second copy.
        with open_weights(place.path, "pt") as file:
            stored: Any = file.get_slice(place.stored_name)
            if stored.get_dtype() not in _FLOATS:
                raise SetupError(f"the tensor {name} has the unsupported type {stored.get_dtype()}")
            values: Tensor = (
                stored[wanted] if place.expert is None else stored[place.expert, wanted]
            )
            values = values.contiguous()
        self._read.add(_key(name))
        return values

    def refuse_leftovers(self) -> None:
        """An unread parameter of the decoder means that config.json describes another model.

        A buffer, or a tensor outside the decoder such as a value head, changes no token.
        """
        ignored = []
        for key in sorted(self._places.keys() - self._read):
            words, name = key.split("."), self._places[key].stored_name
            if _REDUNDANT in words:
                continue
            if words[0] in _DECODER_MODULES and _is_parameter(key):
                raise SetupError(f"the checkpoint has the tensor {name}, unlike its config.json")
            ignored.append(name)
        if ignored:
            others = f" and {len(ignored) - 1} more" if len(ignored) > 1 else ""
            log.warning("ignoring the tensor %s%s, which no layer uses", ignored[0], others)

    def _add(self, key: str, place: _Place) -> None:
        earlier = self._places.get(key, place).stored_name
        if earlier != place.stored_name:
            raise SetupError(f"the checkpoint has both {earlier} and {place.stored_name}")
        self._places[key] = place


def _key(name: str) -> str:
    """Returns the same key for every spelling of a name."""
    words = name.removeprefix("model.").split(".")
    return ".".join(_MIXTRAL_WORDS.get(word, word) for word in words)


def _is_parameter(key: str) -> bool:
    """Attention's own `bias` is a buffer: the causal mask."""
    return key.endswith((".weight", ".bias")) and not key.endswith(".self_attn.bias")


def _parts(whole: _Place) -> Iterator[tuple[str, _Place]]:
    """Yields the tensor under its key, or each matrix of a fused one under its own."""
    key = _key(whole.stored_name)
    module, _, kind = key.rpartition(".")
    if not (module.endswith(".experts") and kind in _FUSED and len(whole.shape) == 3):
        yield key, whole
        return
    experts, fused_rows, inputs = whole.shape
    rows = fused_rows // len(_FUSED[kind])
    for expert in range(experts):
        for index, matrix in enumerate(_FUSED[kind]):
            place = whole._replace(shape=[rows, inputs], expert=expert, first_row=index * rows)
            yield f"{module}.{expert}.{matrix}.weight", place
