"""The flags that say how a worker keeps and computes its model."""

from dataclasses import dataclass

from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The worker's flags of the same names."""

    dtype: str = "auto"
    kv_dtype: str = "auto"
    activation_dtype: str = "auto"
    quantization: str = "none"
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    hf_overrides: str | None = None
    max_batch_tokens: int | None = None
    max_num_seqs: int = DEFAULT_MAX_RUNNING
    kernels: str = "auto"
    device: str = "auto"
    numerics: str = "exact"
    gpu_memory_utilization: float = 0.9
    enable_expert_parallel: bool = False
    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int = 32
    lora_cache_mib: int | None = None
