"""Fits a model and its KV pool into the memory at hand, before anything is loaded."""

import logging
from dataclasses import dataclass

from kvbaton.core.budget import max_logits_rows
from kvbaton.core.step_time import Costs
from kvbaton.errors import SetupError
from kvbaton.models.config import DTYPE_BYTES, Architecture, ModelConfig
from kvbaton.models.shard import Shard
from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

log = logging.getLogger(__name__)

_OVERHEAD_BYTES = 500 << 20  # the interpreter, torch, NIXL and the kernels' small scratch space
# A CPU thread scores a key against 48 queries in float32, in a buffer with a quarter to spare.
_SCORE_BYTES_PER_KEY = 48 * 4 * 5 // 4
_GPU_OVERHEAD_BYTES = 1536 << 20  # the CUDA context, graphs and the kernels' scratch space
_DEFAULT_POOL_TOKENS = 32768
_MAX_GPU_BLOCKS = 1 << 18  # for a small model, more would only slow the pool's bookkeeping
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 4096


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: str = "auto"
    kv_dtype: str = "auto"
    activation_dtype: str = "auto"
    quantization: str = "none"
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    max_batch_tokens: int | None = None
    max_num_seqs: int = DEFAULT_MAX_RUNNING
    kernels: str = "auto"
    device: str = "auto"
    numerics: str = "exact"
    gpu_memory_utilization: float = 0.9


@dataclass(frozen=True)
class MemoryPlan:
    """Of a whole worker, over all of its ranks."""

    dtype: str
    kv_dtype: str
    weight_bytes: int
    blocks: int
    block_bytes: int
    max_len: int  # of one sequence, by the context or the pool
    max_batch_tokens: int
    weights: str  # how matrices are kept: as `dtype`, or as int8
    costs: Costs
    max_running: int  # sequences that can hold blocks at once


@dataclass(frozen=True)
class _Needs:
    """One rank's memory, as a function of its pool's size."""

    fixed_bytes: int
    block_bytes: int
    score_bytes_per_key: int  # attention's scratch space, over all threads
    max_keys: int  # that a query sees, by the context or a sliding window

    def bytes_for(self, blocks: int) -> int:
        keys = min(self.max_keys, blocks * BLOCK_TOKENS)
        return self.fixed_bytes + blocks * self.block_bytes + keys * self.score_bytes_per_key

    def blocks_within(self, memory_bytes: int) -> int:
        spare = memory_bytes - self.fixed_bytes
        short_pool = spare // (self.block_bytes + BLOCK_TOKENS * self.score_bytes_per_key)
        long_pool = (spare - self.max_keys * self.score_bytes_per_key) // self.block_bytes
        return max(short_pool, long_pool)


def plan_memory(
    config: ModelConfig,
    options: ModelOptions,
    memory_bytes: int,
    *,
    widened: bool = False,
    gpu: bool = False,
    ranks: int = 1,
    threads: int = 1,
    requested_bytes: int | None = None,
) -> MemoryPlan:
    """Plans a worker's memory, or raises a SetupError that says how much it needs.

    `memory_bytes` is the most that one rank can have, and `threads` are one rank's too.
    `requested_bytes` is its part of what a pod with no limit requests: on a CPU the default pool
    keeps within that, since other pods count on the rest of the node's free memory.
    `widened` says that the back end keeps all weights as float32.
    """
    shape, context = config.architecture, config.max_len(options.max_model_len)
    Shard(0, ranks).check(shape)
    dtype, kv_dtype = _dtypes(config, options, gpu=gpu)
    rows = options.max_batch_tokens or (_GPU_BATCH_TOKENS if gpu else _CPU_BATCH_TOKENS)

    if (quantized := options.quantization == "int8") and gpu:
        raise SetupError("--quantization int8 runs only on a CPU")
    if options.activation_dtype != "auto" and (quantized or widened or dtype != "bfloat16"):
        raise SetupError("--activation-dtype bfloat16 needs bfloat16 weights, and the fast kernels")
    weight_bytes = shape.parameters * (4 if widened else 1 if quantized else DTYPE_BYTES[dtype])
    row_bytes = 4 * (4 * shape.hidden_size + 2 * shape.intermediate_size)
    if experts := shape.experts:
        row_bytes += 10 * experts.chosen * max(shape.hidden_size, experts.intermediate_size)
    logits_rows = max_logits_rows(options.max_num_seqs)
    if gpu:  # each sampling row has its logits, an adjusted copy, counts and a list of keys
        overhead = _GPU_OVERHEAD_BYTES + 20 * logits_rows * shape.vocab_size
    else:  # the constant covers the default number of rows
        overhead = _OVERHEAD_BYTES + 4 * (logits_rows - DEFAULT_MAX_RUNNING) * shape.vocab_size
    block_bytes = BLOCK_TOKENS * shape.kv_values_per_token * DTYPE_BYTES[kv_dtype]
    own_weights, own_block = _largest_share(shape, ranks, weight_bytes, block_bytes)
    if ranks > 1:  # each rank's columns, and the buffers of a gather
        row_bytes += row_bytes + 4 * ranks * shape.hidden_size
    needs = _Needs(
        fixed_bytes=own_weights + overhead + rows * row_bytes,
        block_bytes=own_block,
        score_bytes_per_key=0 if gpu else threads * _SCORE_BYTES_PER_KEY,
        max_keys=max(min(window or context, context) for window in shape.windows),
    )
    room = needs.blocks_within(memory_bytes)
    if options.kv_cache_tokens:
        blocks = blocks_for(options.kv_cache_tokens)
    else:
        on_cpu = min(blocks_for(max(context, _DEFAULT_POOL_TOKENS)), room * 3 // 4)
        if requested_bytes:
            # A request is not a limit, so one that is too small still leaves a useful context.
            useful = blocks_for(options.max_model_len or min(context, _DEFAULT_POOL_TOKENS))
            on_cpu = min(on_cpu, max(needs.blocks_within(requested_bytes), useful))
        blocks = min(room, _MAX_GPU_BLOCKS) if gpu else on_cpu
        blocks = max(blocks, blocks_for(min(context, 1024)))
    total_bytes, pool_bytes = needs.bytes_for(blocks), blocks * own_block
    plan = (
        f"a {'rank' if ranks > 1 else 'worker'} needs {_mib(total_bytes)} "
        f"({_mib(own_weights)} of weights, {_mib(pool_bytes)} for {blocks * BLOCK_TOKENS:,} "
        f"tokens of KV and {_mib(total_bytes - own_weights - pool_bytes)} to run)"
    )
    if blocks > room:
        raise SetupError(
            f"not enough {'GPU ' * gpu}memory: {plan} and has {_mib(memory_bytes)}. "
            f"Lower --kv-cache-tokens{'' if gpu else ', --threads'} or --max-batch-tokens, "
            "run fewer workers, share each among more devices, or choose a smaller model"
        )
    if requested_bytes and not gpu and total_bytes > requested_bytes:
        log.warning(
            "%s, but the pod requests %s for it and may be evicted: raise its memory request",
            plan,
            _mib(requested_bytes),
        )
    max_len = min(context, blocks * BLOCK_TOKENS)
    weights = "int8" if quantized else dtype
    return MemoryPlan(
        dtype=dtype,
        kv_dtype=kv_dtype,
        weight_bytes=weight_bytes,
        blocks=blocks,
        block_bytes=block_bytes,
        max_len=max_len,
        max_batch_tokens=rows,
        weights=weights,
        costs=_costs(shape),
        max_running=options.max_num_seqs,
    )


def _largest_share(
    shape: Architecture, ranks: int, weight_bytes: int, block_bytes: int
) -> tuple[int, int]:
    shards = Shard(0, ranks).everyone()
    queries = max(len(each.query_heads(shape)) for each in shards)
    keys = max(len(each.kv_heads(shape)) for each in shards)
    # Only attention's first product is split by heads, and it is under a third of any model.
    share = (2 / ranks + queries / shape.num_attention_heads) / 3
    return round(weight_bytes * share), block_bytes * keys // shape.num_key_value_heads


def _costs(shape: Architecture) -> Costs:
    key = 2 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    logits = shape.vocab_size * shape.hidden_size
    return Costs(key / shape.products_per_token, logits / shape.products_per_token)


def _dtypes(config: ModelConfig, options: ModelOptions, *, gpu: bool) -> tuple[str, str]:
    """Of the weights and of the cache."""
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if dtype not in DTYPE_BYTES:
        raise SetupError(f"the checkpoint's dtype {dtype} is not supported; set --dtype")
    if gpu and "float32" in (options.dtype, options.kv_dtype):
        raise SetupError("a GPU computes in 16 bits: --dtype and --kv-dtype cannot be float32")
    if gpu and dtype == "float32":
        dtype = "bfloat16"
    if options.kv_dtype != "auto":
        return dtype, options.kv_dtype
    # Keys need precision more than range: bfloat16 moves logprobs about seven times as far.
    return dtype, "float32" if dtype == "float32" else "float16"


def _mib(size_bytes: int) -> str:
    return f"{size_bytes >> 20:,} MiB"
