"""Finds a checkpoint's tensors under each of the names and layouts that transformers reads."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from kvbaton.checkpoint.header import read_header
from kvbaton.checkpoint.names import is_in_vision_tower, key_of
from kvbaton.errors import SetupError
from kvbaton.executor.fused_experts import unfuse
from kvbaton.executor.stored_tensor import FLOATS, StoredTensor
from kvbaton.models.symbols import module_of

log = logging.getLogger(__name__)

# Multi-token prediction (MTP) layers are either below a module of their own, or numbered after the
# decoder's. Then only they have this mark.
_MTP_PREFIX = "mtp."
_MTP_MARK = re.compile(r"(layers\.\d+\.)enorm\.weight")
_INDEXER = re.compile(r"layers\.\d+\.self_attn\.indexer\.")
_DECODER_MODULES = {"embed_tokens", "embeddings", "layers", "norm", "norm_f", "lm_head"}
_REDUNDANT = "rotary_emb"  # old checkpoints store rope's frequencies and tables

# The sets below have the last words of tensors' names.
_PARAMETER_KINDS = {"weight", "bias", "sinks", "e_score_correction_bias", "A_log", "dt_bias", "D"}
_PACKED_CODES = ("qweight", "weight_packed", "weight_blocks")
# The weights mean something else without these.
_QUANTIZATION_KINDS = {
    *_PACKED_CODES,
    *("scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_scales"),
    *("weight_global_scale", "qzeros", "weight_zero_point", "g_idx", "weight_g_idx"),
    "pre_quant_scale",
}
# These are for rounding activations or the KV cache. Activations here are scaled row by row, and
# only an FP8 cache reads its scales.
_CALIBRATION_KINDS = {
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub"),
    *("activation_scale", "gate_up_proj_activation_scale", "down_proj_activation_scale"),
    *("output_scale", "output_zero_point", "prob_scale", "prob_output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
}


class StoredTensors:
    """The tensors in a checkpoint's files, asked for by the names that a graph uses.

    A name may be stored without `model.` or under a wrapper's prefix, in Mixtral's words or
    Llama's, or fused with those of the other experts. Vision towers and MTP layers are left out.
    It remembers what was read, so that it can tell what is left over.
    """

    def __init__(self, files: list[Path], *, interleaves_experts: bool = False) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._read: set[str] = set()
        for path in files:
            for name, entry in read_header(path).items():
                whole = StoredTensor(path, name, *entry)
                for key, part in unfuse(key_of(name), whole, interleaved=interleaves_experts):
                    self._add(key, part)
        self._drop_other_models()

    def __contains__(self, name: str) -> bool:
        return key_of(name) in self._tensors

    def find(self, name: str) -> StoredTensor | None:
        """Looks a tensor up, which does not count as reading it."""
        return self._tensors.get(key_of(name))

    def codes_of(self, module: str) -> StoredTensor | None:
        """Returns the tensor with a module's codes, or None if the module is not quantised."""
        for kind in _PACKED_CODES:
            if packed := self.find(f"{module}.{kind}"):
                return packed
        weight = self.find(f"{module}.weight")
        return weight if weight and weight.dtype not in FLOATS else None

    def tie(self, module: str, original: str) -> None:
        """A tied matrix may be stored under either module, or both. It is read as `original`."""
        kinds = ["weight"]
        if self.codes_of(module):
            kinds += [*_QUANTIZATION_KINDS, "weight_shape"]
        for kind in kinds:
            if tensor := self._tensors.pop(key_of(f"{module}.{kind}"), None):
                self._tensors.setdefault(key_of(f"{original}.{kind}"), tensor)

    def read(self, name: str, shape: list[int], rows: range) -> Tensor:
        """Returns some rows of a tensor, or raises a SetupError unless that has this shape."""
        tensor = self._take(name, FLOATS)
        if tensor.shape != shape:
            raise _wrong_shape(name, tensor, shape)
        return tensor.rows(rows)

    def open(self, name: str, shape: list[int], dtypes: Collection[str]) -> StoredTensor:
        """Returns a tensor in this shape, or raises a SetupError if it has another shape or type.

        Publishers differ in their dimensions of size one, so those do not count.
        """
        tensor = self._take(name, dtypes)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise _wrong_shape(tensor.name, tensor, shape)
        return tensor._replace(shape=shape)

    def any_quantized(self) -> StoredTensor | None:
        """Returns a tensor of one of the decoder's quantised modules, if there is one."""
        for key, tensor in self._tensors.items():
            is_codes = _kind(key) == "weight" and tensor.dtype not in FLOATS
            if _is_in_decoder(key) and (is_codes or _kind(key) in _QUANTIZATION_KINDS):
                return tensor
        return None

    def refuse_leftovers(self) -> None:
        """An unread parameter of the decoder means that config.json describes another model.

        A buffer, or a tensor outside the decoder such as a value head, changes no token.
        Neither does the indexer of a layer that config.json tells to share another layer's choice.
        """
        spare_indexers = self._spare_indexers()
        ignored = []
        for key in sorted(self._tensors.keys() - self._read):
            name = self._tensors[key].name
            if _REDUNDANT in key.split(".") or _kind(key) in _CALIBRATION_KINDS:
                continue
            is_quantization = _kind(key) in _QUANTIZATION_KINDS or self.codes_of(module_of(key))
            is_spare = key.startswith(spare_indexers)
            if _is_in_decoder(key) and (_is_parameter(key) or is_quantization) and not is_spare:
                raise SetupError(f"the checkpoint has the tensor {name}, unlike its config.json")
            ignored.append(name)
        if ignored:
            others = f" and {len(ignored) - 1} more" if len(ignored) > 1 else ""
            log.warning("ignoring the tensor %s%s, which no layer uses", ignored[0], others)

    def _spare_indexers(self) -> tuple[str, ...]:
        """Returns the prefixes of those that no layer read, unless no layer read any."""
        stored = {found[0] for found in map(_INDEXER.match, self._tensors) if found}
        read = {found[0] for found in map(_INDEXER.match, self._read) if found}
        return tuple(stored - read) if read else ()

    def _take(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        tensor = self.find(name)
        if tensor is None:
            raise SetupError(f"the checkpoint has no tensor {name}, which its config.json implies")
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"the tensor {tensor.name} has the unsupported type {tensor.dtype}, "
                f"where config.json implies {' or '.join(dtypes)}"
            )
        self._read.add(key_of(name))
        return tensor

    def _drop_other_models(self) -> None:
        marks = filter(None, map(_MTP_MARK.fullmatch, self._tensors))
        mtp_layers = (_MTP_PREFIX, *(mark[1] for mark in marks))
        self._tensors = {
            key: tensor
            for key, tensor in self._tensors.items()
            if not key.startswith(mtp_layers) and not is_in_vision_tower(key)
        }

    def _add(self, key: str, tensor: StoredTensor) -> None:
        earlier = self._tensors.get(key, tensor).name
        if earlier != tensor.name:
            raise SetupError(f"the checkpoint has both {earlier} and {tensor.name}")
        self._tensors[key] = tensor


def _wrong_shape(name: str, tensor: StoredTensor, shape: list[int]) -> SetupError:
    return SetupError(f"the tensor {name} is {tensor.shape}, but config.json implies {shape}")


def _kind(key: str) -> str:
    return key.rpartition(".")[2]


def _is_in_decoder(key: str) -> bool:
    return key.partition(".")[0] in _DECODER_MODULES


def _is_parameter(key: str) -> bool:
    """Attention's own `bias` is a buffer: the causal mask."""
    return _kind(key) in _PARAMETER_KINDS and not key.endswith(".self_attn.bias")
