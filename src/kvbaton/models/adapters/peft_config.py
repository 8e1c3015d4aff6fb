"""Reads peft's adapter_config.json, and refuses by name all that is not plain LoRA."""

import math
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvbaton.errors import SetupError

_Alpha = Annotated[float, Meta(ge=-1e6, le=1e6)]

# Each of these changes the result if it is set.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained token embeddings",
    "modules_to_save": "whole trained modules",
    "lora_bias": "a bias in the update",
}
# These initialisations subtract the first update from the base model's weights.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FIRST_VERSION_WITH_UPRIGHT_EXPERTS = (0, 19)


class PeftConfig(Struct):
    base_model_name_or_path: str = ""
    peft_version: str = "0"
    lora_alpha: _Alpha = 8
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "PeftConfig":
        """Raises a SetupError that names the setting at fault."""
        given = {name: value for name, value in stored.items() if value is not None}
        _refuse_unsupported(given)
        try:
            config = msgspec.convert(given, cls)
            for pattern in config.alpha_pattern:
                re.compile(_whole_pattern(pattern))
        except msgspec.ValidationError as error:
            raise SetupError(f"adapter_config.json is malformed: {error}") from error
        except re.error as error:
            raise SetupError(f"alpha_pattern has a bad regular expression: {error}") from error
        return config

    def scale(self, module: str, rank: int) -> float:
        """`module` is spelled as in the model that the adapter was trained on."""
        by_pattern = self.alpha_pattern.items()
        matching = (alpha for each, alpha in by_pattern if re.match(_whole_pattern(each), module))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def transposes_experts(self) -> bool:
        """Early releases took fused experts for [expert, input, output], in every family."""
        version = tuple(int(number) for number in re.findall(r"\d{1,9}", self.peft_version)[:2])
        return version < _FIRST_VERSION_WITH_UPRIGHT_EXPERTS


def _whole_pattern(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"


def _refuse_unsupported(given: dict[str, Any]) -> None:
    for name, supported in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")):
        if given.get(name, supported) != supported:
            raise SetupError(
                f"its {name} is {given[name]!r:.60}, and only {supported} is supported"
            )
    for name, feature in _UNSUPPORTED.items():
        if given.get(name):
            raise SetupError(f"it uses {feature} ({name}), which is not supported")
    initialisation = str(given.get("init_lora_weights"))
    if initialisation.lower().startswith(_CHANGES_BASE):
        raise SetupError(
            f"its init_lora_weights is {initialisation!r:.60}, which changes the base model; "
            "save it as plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
