"""Chooses the types of weights, KV and activations, and refuses those that do not go together."""

from typing import NamedTuple

from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.options import ModelOptions

VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}
_FLOAT_DTYPES = ("bfloat16", "float16", "float32")


class Precision(NamedTuple):
    dtype: str  # that unquantised weights are converted to
    kv_dtype: str
    weights: str  # how matrices are kept: as `dtype`, as int8, or as in "nvfp4+bfloat16"


def choose_precision(
    config: ModelConfig, options: ModelOptions, *, gpu: bool, widened: bool
) -> Precision:
    """Raises a SetupError that names the flags at odds. `widened` is as for `plan_memory`."""
    dtype = _weights_dtype(config, options, gpu=gpu)
    weights = _weights_name(config, options, dtype)
    _check_activation_dtype(config, options, dtype, gpu=gpu, widened=widened)
    return Precision(dtype, _kv_dtype(options, dtype), weights)


def rounds_activations(config: ModelConfig, options: ModelOptions) -> bool:
    """Whether a CPU rounds the inputs of its matrix multiplications to 16 bits.

    In a float16 model, that applies only to the quantised matrices.
    """
    if options.activation_dtype == "float32" or options.quantization == "int8":
        return False
    dtype = _weights_dtype(config, options, gpu=False)
    return dtype != "float32" if config.quantization else dtype == "bfloat16"


def uses_fp8_activations(config: ModelConfig, options: ModelOptions) -> bool:
    """Whether a GPU with FP8 tensor cores rounds the inputs of its FP8 matrices to FP8."""
    if config.quantization is None or options.activation_dtype != "auto":
        return False
    return config.quantization.has_fp8_activations


def _weights_dtype(config: ModelConfig, options: ModelOptions, *, gpu: bool) -> str:
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if dtype not in _FLOAT_DTYPES:
        raise SetupError(f"the checkpoint's dtype {dtype} is not supported; set --dtype")
    if gpu and "float32" in (options.dtype, options.kv_dtype):
        raise SetupError("a GPU computes in 16 bits: --dtype and --kv-dtype cannot be float32")
    return "bfloat16" if gpu and dtype == "float32" else dtype


def _kv_dtype(options: ModelOptions, weights_dtype: str) -> str:
    if options.kv_dtype != "auto":
        return options.kv_dtype
    # Keys need precision more than range: bfloat16 moves logprobs about seven times as far.
    return "float32" if weights_dtype == "float32" else "float16"


def _weights_name(config: ModelConfig, options: ModelOptions, dtype: str) -> str:
    """Any --quantization but int8 names a checkpoint's format, which is read from its config."""
    if config.quantization is None:
        if options.quantization not in ("none", "int8"):
            raise SetupError(
                f"--quantization {options.quantization} needs a checkpoint in that format, and "
                "this one is not quantised; serve such a checkpoint, or use --quantization int8"
            )
        return "int8" if options.quantization == "int8" else dtype
    if options.quantization == "int8":
        raise SetupError(
            f"--quantization {options.quantization} is for 16-bit weights, and this checkpoint is "
            f"quantised already, as {config.quantization.label}; leave the flag out"
        )
    return f"{config.quantization.name}+{dtype}"


def _check_activation_dtype(
    config: ModelConfig, options: ModelOptions, dtype: str, *, gpu: bool, widened: bool
) -> None:
    """Raises a SetupError if the back end cannot compute with activations of that type."""
    wanted = options.activation_dtype
    if wanted == "float32" and gpu:
        raise SetupError("a GPU computes in 16 bits: --activation-dtype cannot be float32")
    if wanted in ("auto", "float32"):
        return
    if widened:
        raise SetupError(
            f"--activation-dtype {wanted} cannot work with --kernels reference, "
            "which computes in float32"
        )
    if options.quantization == "int8" and not gpu:
        raise SetupError(
            f"--activation-dtype {wanted} cannot work with --quantization int8, "
            "which has float32 activations on a CPU"
        )
    if wanted != dtype:
        raise SetupError(
            f"--activation-dtype {wanted} needs {wanted} weights, and these are {dtype}; "
            f"add --dtype {wanted}"
        )
    if wanted == "float16" and not (gpu or config.quantization):
        raise SetupError("--activation-dtype float16 needs a GPU, or a quantised checkpoint")
