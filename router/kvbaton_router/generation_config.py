"""The sampling of a request that sets none: by the checkpoint, and by the flags over that."""

from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton_router.api_types.fields import SamplingFields, TokenLimit, without_nulls
from kvbaton_router.settings import RequestDefaults

_FILE = "generation_config.json"
_OVERRIDE_FLAG = "--override-generation-config"
_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FROM_OPERATOR = (*_FROM_CHECKPOINT, "frequency_penalty", "presence_penalty", "max_new_tokens")


class _Fields(SamplingFields):
    max_new_tokens: TokenLimit | None = None


class GenerationConfig(NamedTuple):
    sampling: dict[str, Any]  # by the names of the fields of `Sampling`
    max_new_tokens: int | None  # no reply is longer, whatever its request asks for


def read_generation_config(checkpoint: Checkpoint, defaults: RequestDefaults) -> GenerationConfig:
    """Raises SetupError."""
    source = defaults.generation_config
    values: dict[str, Any] = {"temperature": 1.0}
    if source == "auto":
        values |= _checked(checkpoint.json(_FILE), _FROM_CHECKPOINT, _FILE)
    elif source != "vllm":
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise SetupError(f"--generation-config must be auto, vllm, or a folder with a {_FILE}")
        given = Checkpoint(folder).json(_FILE, required=True)
        values |= _checked(given, _FROM_OPERATOR, str(folder / _FILE))
    overrides = defaults.override_generation_config
    if unknown := overrides.keys() - _FROM_OPERATOR:
        name = min(unknown)
        raise SetupError(f"{_OVERRIDE_FLAG} takes {', '.join(_FROM_OPERATOR)}, and not {name!r}")
    values |= _checked(overrides, _FROM_OPERATOR, _OVERRIDE_FLAG)
    max_new_tokens = values.pop("max_new_tokens", None)
    return GenerationConfig(values, max_new_tokens)


def _checked(given: dict[str, Any], names: tuple[str, ...], source: str) -> dict[str, Any]:
    chosen = without_nulls({name: given.get(name) for name in names})
    try:
        return _Fields.model_validate(chosen).model_dump(include=set(chosen))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise SetupError(f"{fault['loc'][0]} in {source}: {fault['msg']}") from error
