"""Finds a peft adapter in a folder or on the hub, and reads its tensors as updates of a model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from kvbaton.checkpoint import hub
from kvbaton.checkpoint.files import ADAPTER_CONFIG, Checkpoint
from kvbaton.checkpoint.header import HeaderEntry, read_header
from kvbaton.checkpoint.names import is_in_vision_tower, key_of
from kvbaton.errors import SetupError
from kvbaton.kernels.ops import MAX_LORA_RANK
from kvbaton.models.adapters.content import Dtype, Update
from kvbaton.models.adapters.peft_config import PeftConfig
from kvbaton.models.adapters.targets import Targets

_WEIGHTS = "adapter_model.safetensors"
# A trainer may leave the adapter's own name, such as `default`, before the last word.
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
# By safetensors' names: ours, an integer of the same size, and the bits of the exponent.
_DTYPES: dict[str, tuple[Dtype, str, int]] = {
    "BF16": ("bfloat16", "<u2", 0x7F80),
    "F16": ("float16", "<u2", 0x7C00),
    "F32": ("float32", "<u4", 0x7F800000),
}

_Bits: TypeAlias = Any  # a numpy array of integers


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter's folder. Its methods raise a SetupError that says what is wrong with it."""

    folder: Path

    @classmethod
    def find(cls, location: str, revision: str | None = None) -> "PeftAdapter":
        path = Path(location).expanduser()
        if path.is_dir():
            return cls(path)
        if path.exists() or location.startswith((".", "/", "~")):
            raise SetupError(f"{location} is not a folder")
        return cls(hub.fetch_small_files(location, revision, [ADAPTER_CONFIG, _WEIGHTS], []))

    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.folder / _WEIGHTS]

    def config(self) -> PeftConfig:
        return PeftConfig.parse(Checkpoint(self.folder).json(ADAPTER_CONFIG, required=True))

    def updates(self, targets: Targets, *, interleaves_experts: bool) -> Iterator[Update]:
        """Yields them one at a time, in an order that does not depend on the file's."""
        reader = _Reader(self.folder / _WEIGHTS, self.config(), targets, interleaves_experts)
        factors = reader.factors()
        if not factors:
            raise SetupError(f"{_WEIGHTS} updates no module of the language model")
        modules = set()
        for name, (down, up) in sorted(factors.items()):
            for update in reader.updates(name, down, up):
                if update.module in modules:
                    raise SetupError(f"it updates {update.module} twice")
                modules.add(update.module)
                yield update


@dataclass(frozen=True)
class _Reader:
    path: Path
    config: PeftConfig
    targets: Targets
    interleaves_experts: bool

    def factors(self) -> dict[str, tuple[HeaderEntry, HeaderEntry]]:
        """Returns lora_A and lora_B, by their module's name."""
        if not self.path.is_file():
            raise SetupError(f"{self.path} is missing; kvbaton loads safetensors weights only")
        found: dict[str, dict[str, HeaderEntry]] = {}
        for name, entry in read_header(self.path).items():
            factor = _FACTOR.fullmatch(name)
            if factor is None:
                raise SetupError(f"its tensor {name:.200} is no LoRA factor of a projection")
            if entry.dtype not in _DTYPES or len(entry.shape) != 2 or 0 in entry.shape:
                raise SetupError(f"its tensor {name:.200} is no matrix of 16-bit or 32-bit floats")
            module, letter = factor.groups()
            if letter in found.setdefault(module, {}):
                raise SetupError(f"it holds several adapters for {module:.200}")
            found[module][letter] = entry
        for module, pair in found.items():
            if len(pair) < 2 or pair["A"].dtype != pair["B"].dtype:
                raise SetupError(f"{module:.200} needs both lora_A and lora_B, of one type")
        return {
            module: (pair["A"], pair["B"])
            for module, pair in found.items()
            if not is_in_vision_tower(key_of(module))
        }

    def updates(self, name: str, down: HeaderEntry, up: HeaderEntry) -> Iterator[Update]:
        dtype, _, _ = _DTYPES[down.dtype]
        factors = (self._read(name, down), self._read(name, up))
        if down.shape[0] != up.shape[1]:
            raise SetupError(f"lora_A and lora_B of {name:.200} differ in their rank")
        name = name.replace(".base_layer", "")  # peft nests the updates of one module's parameters
        if name.endswith(".experts"):
            yield from self._of_fused_experts(name, dtype, *factors)
        else:
            yield self._update(name, key_of(name), dtype, *factors)

    def _of_fused_experts(self, name: str, dtype: Dtype, a: _Bits, b: _Bits) -> Iterator[Update]:
        """Takes apart an update from `target_parameters`. Only its shape names the parameter."""
        prefix = key_of(name)
        hidden_size, inner_size = self._shape_of(name, f"{prefix}.0.down_proj")
        is_gated = f"{prefix}.0.gate_proj" in self.targets.parts_by_module
        if not is_gated and hidden_size == inner_size:
            raise SetupError(
                f"the update of {name:.200} could be for up_proj or down_proj, which have the same "
                "shape in this model; save each expert's update under its own name"
            )
        num_experts = 1
        while f"{prefix}.{num_experts}.down_proj" in self.targets.parts_by_module:
            num_experts += 1
        if len(a) % num_experts:
            raise SetupError(f"the update of {name:.200} is not for {num_experts} experts")
        downs = a.reshape(num_experts, -1, a.shape[1])
        ups = b.reshape(len(b), -1, num_experts).transpose(2, 0, 1)
        if self.config.transposes_experts and not self.interleaves_experts:
            downs, ups = ups.transpose(0, 2, 1), downs.transpose(0, 2, 1)
        is_down_proj = (ups.shape[1], downs.shape[2]) == (hidden_size, inner_size)
        for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
            if is_down_proj:
                parameter, by_module = "down_proj", {"down_proj": up}
            elif not is_gated:
                parameter, by_module = "up_proj", {"up_proj": up}
            elif self.interleaves_experts:
                parameter, by_module = "gate_up_proj", {"gate_proj": up[0::2], "up_proj": up[1::2]}
            else:
                parameter = "gate_up_proj"
                by_module = {"gate_proj": up[:inner_size], "up_proj": up[inner_size:]}
            for module, own_up in by_module.items():
                key = f"{prefix}.{expert}.{module}"
                yield self._update(f"{name}.{parameter}", key, dtype, down, own_up)

    def _update(self, name: str, key: str, dtype: Dtype, down: _Bits, up: _Bits) -> Update:
        rank, num_inputs = down.shape
        expected = self._shape_of(name, key)
        if (len(up), num_inputs) != expected:
            raise SetupError(
                f"its update of {name:.200} is {[len(up), num_inputs]}, but the model's matrix is "
                f"{list(expected)}; it was trained on another model"
            )
        if rank > MAX_LORA_RANK:
            raise SetupError(f"its rank is {rank}, and the limit is {MAX_LORA_RANK}")
        scale = self.config.scale(name, rank)
        return Update(key, rank, scale, dtype, bytearray(down.tobytes()), bytearray(up.tobytes()))

    def _shape_of(self, name: str, key: str) -> tuple[int, int]:
        if key not in self.targets.parts_by_module:
            raise SetupError(
                f"it updates {name:.200}, which is no attention or MLP projection here"
            )
        return self.targets.parts_by_module[key][0].module_shape

    def _read(self, name: str, entry: HeaderEntry) -> _Bits:
        import numpy as np  # a router that has no adapters is spared its memory and threads

        _, integer, exponent = _DTYPES[entry.dtype]
        try:
            count = math.prod(entry.shape)
            bits = np.fromfile(self.path, integer, count, offset=entry.offset).reshape(entry.shape)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the weights in {self.path}: {error}") from error
        if ((bits & exponent) == exponent).any():
            raise SetupError(f"its update of {name:.200} has values that are not finite")
        return bits
