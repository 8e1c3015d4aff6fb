"""Reads how a checkpoint is quantised, without torch. Each publisher has a file here."""

import dataclasses
from typing import NamedTuple

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.fields import Settings, without_nulls
from kvbaton.models.quantization import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from kvbaton.models.quantization.fields import choice, section
from kvbaton.models.quantization.rules import Quantization
from kvbaton.models.wrappers import is_wrapper, text_settings

_READERS = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
}
_OTHER_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}


class _Place(NamedTuple):
    """Where the settings may be."""

    file: str
    key: str | None = None  # a side file holds nothing else, and so has none
    implied_method: str | None = None  # if the settings name none


# The first that has settings is used.
_PLACES = (
    _Place("config.json", key="quantization_config"),
    _Place("config.json", key="compression_config", implied_method="compressed-tensors"),
    _Place(modelopt.SIDE_FILE, implied_method="modelopt"),
    _Place("quantize_config.json", implied_method="gptq"),
    _Place("quant_config.json", implied_method="awq"),
)


def read_quantization(checkpoint: Checkpoint) -> Quantization:
    """An unquantised checkpoint gives no schemes.

    Raises a SetupError that names the file and the setting at fault.
    """
    has_wrapper = is_wrapper(checkpoint.json("config.json"))
    for file, key, implied_method in _PLACES:
        try:
            content = without_nulls(text_settings(checkpoint.json(file)))
            settings = section(content, key) if key else content
            if not settings or (key is None and checkpoint.has_only_plain_tensors()):
                continue  # a side file may be left over from an earlier save
            method = _method(settings, implied_method)
            if method == "modelopt":
                settings = modelopt.with_layers_of(settings, checkpoint.json(modelopt.SIDE_FILE))
            # A text model that was taken out of its wrapper may have kept the wrapper's lists.
            is_wrapped = has_wrapper or "language_model." in str(settings)
            return dataclasses.replace(_READERS[method](settings), is_wrapped=is_wrapped)
        except ValueError as error:
            place = f"{key} in {checkpoint.folder / file}" if key else checkpoint.folder / file
            raise SetupError(f"{place}: {error}") from error
    return Quantization(rules=())


def _method(settings: Settings, implied: str | None) -> str:
    if "quant_algo" in settings or "quantization" in settings:
        implied = "modelopt"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        implied = "bitsandbytes"
    if spelling := _OTHER_SPELLINGS.get(str(settings.get("quant_method")).lower()):
        return spelling
    return choice(settings, "quant_method", _READERS, implied)
