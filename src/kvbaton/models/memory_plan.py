"""Fits a model and its KV pool into the memory at hand, before anything is loaded."""

import logging
from dataclasses import dataclass, field

from kvbaton.core.budget import max_logits_rows
from kvbaton.core.step_time import Costs
from kvbaton.errors import NotEnoughMemory, SetupError
from kvbaton.kernels.sparse_ops import MAX_GPU_SCORES
from kvbaton.models.adapters.targets import Targets
from kvbaton.models.buffers import bytes_per_token
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import Graph, num_keys_seen
from kvbaton.models.options import ModelOptions
from kvbaton.models.precision import VALUE_BYTES, choose_precision
from kvbaton.models.shard import WHOLE, Shard
from kvbaton.models.step_costs import step_costs
from kvbaton.models.symbols import Activation
from kvbaton.models.weight_bytes import WeightBytes
from kvbaton.protocol.cache_groups import (
    ONE_FULL_GROUP,
    CacheGroup,
    CacheGroups,
    blocks_to_finish,
    kv_groups,
    longest_sequence,
    with_lookahead,
)
from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from kvbaton.state_layout import page_bytes

log = logging.getLogger(__name__)

_OVERHEAD_BYTES = 500 << 20  # the interpreter, torch, NIXL and the kernels' small scratch space
# A CPU thread multiplies a key by 48 queries in float32, in a buffer with a quarter to spare.
_SCRATCH_BYTES_PER_KEY = 48 * 4 * 5 // 4
_INDEXER_BYTES_PER_KEY = 4 * 5 // 4  # an indexer's thread has one row of scores
_GPU_OVERHEAD_BYTES = 1536 << 20  # the CUDA context, graphs and the kernels' scratch space
_DEFAULT_POOL_TOKENS = 32768
_DEFAULT_POOL_STATES = 48  # beside those tokens, for running sequences and checkpoints
_MAX_GPU_BLOCKS = 1 << 18  # for a small model, more would only slow the pool's bookkeeping
_MIN_POOL_TOKENS = 1024
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 4096
_MIN_ADAPTER_BYTES = 256 << 20


@dataclass(frozen=True)
class RankBytes:
    """What the plan sets aside on a worker's largest rank."""

    weights: int = 0
    kv_pool: int = 0
    buffers: int = 0  # activations, logits, adapters and attention's scratch space
    process: int = 0  # a fixed allowance for the rest, with a margin


@dataclass(frozen=True)
class MemoryPlan:
    """What a worker will allocate. Sizes are those of the whole worker, over all of its ranks."""

    dtype: str  # that unquantised weights are converted to
    kv_dtype: str
    weight_bytes: int
    blocks: int  # in the KV pool
    block_bytes: int  # with one copy of each KV head, however many ranks hold it
    context: int  # --max-model-len, or else the model's own limit
    max_len: int  # of one sequence, by the context or the pool
    max_batch_tokens: int
    weights: str  # how matrices are kept: as `dtype`, as int8, or as in "nvfp4+bfloat16"
    costs: Costs
    max_running: int  # sequences that can hold blocks at once
    expert_parallel: bool = False  # there are several ranks, and each has whole experts
    cache_groups: CacheGroups = ONE_FULL_GROUP
    state_bytes: int = 0  # of one sequence's recurrent state
    max_adapters: int = 0  # that are resident at once
    adapter_values: int = 0  # that each rank has room for, over all of those
    largest_rank: RankBytes = field(default_factory=RankBytes)

    @property
    def pool_tokens(self) -> int:
        """Counts the tokens that the pool has room for in all layers, as --kv-cache-tokens does."""
        return _pool_tokens(self.cache_groups, self.blocks)

    @property
    def state_blocks(self) -> int:
        return self.cache_groups[-1].state_blocks


@dataclass(frozen=True)
class _RankMemory:
    """One rank's memory, as a function of its pool's size."""

    weight_bytes: int
    running_bytes: int  # activations, logits, adapters and the process itself
    block_bytes: int
    scratch_bytes_per_key: int  # attention's scratch space, over all threads
    max_keys: int  # that it is needed for: the context, a sliding window, or none for latents
    cache_groups: CacheGroups

    def bytes_for(self, blocks: int) -> int:
        keys = min(self.max_keys, blocks * BLOCK_TOKENS)
        fixed_bytes = self.weight_bytes + self.running_bytes
        return fixed_bytes + blocks * self.block_bytes + keys * self.scratch_bytes_per_key

    def blocks_within(self, memory_bytes: int) -> int:
        """Attention's scratch space grows with the pool only up to `max_keys`."""
        spare = memory_bytes - self.weight_bytes - self.running_bytes
        short_pool = spare // (self.block_bytes + BLOCK_TOKENS * self.scratch_bytes_per_key)
        long_pool = (spare - self.max_keys * self.scratch_bytes_per_key) // self.block_bytes
        return max(short_pool, long_pool)

    def parts(self, blocks: int, process_bytes: int) -> RankBytes:
        pool_bytes = blocks * self.block_bytes
        buffer_bytes = self.bytes_for(blocks) - self.weight_bytes - pool_bytes - process_bytes
        return RankBytes(self.weight_bytes, pool_bytes, buffer_bytes, process_bytes)

    def describe(self, blocks: int) -> str:
        total_bytes = self.bytes_for(blocks)
        pool_bytes = blocks * self.block_bytes
        other_bytes = total_bytes - self.weight_bytes - pool_bytes
        return (
            f"{_mib(total_bytes)} ({_mib(self.weight_bytes)} of weights, {_mib(pool_bytes)} for "
            f"{_pool_tokens(self.cache_groups, blocks):,} tokens of KV and "
            f"{_mib(other_bytes)} to run)"
        )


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
    if options.enable_expert_parallel and ranks > 1:
        config = config.with_expert_parallel()
    architecture, graph = config.architecture, config.graph
    context = config.max_len(options.max_model_len)
    Shard(0, ranks).check(architecture, expert_parallel=config.expert_parallel)
    dtype, kv_dtype, weights = choose_precision(config, options, gpu=gpu, widened=widened)
    max_batch_tokens = options.max_batch_tokens or (_GPU_BATCH_TOKENS if gpu else _CPU_BATCH_TOKENS)

    weight_bytes = WeightBytes(
        config, "float32" if widened else dtype, is_packed=not widened, to_int8=weights == "int8"
    )
    block_bytes = graph.kv_layout.values_per_block * VALUE_BYTES[kv_dtype]
    cache_groups = with_lookahead(graph.kv_layout.group_windows, max_batch_tokens)
    if graph.state_layout:
        cache_groups += (CacheGroup(state_blocks=_state_blocks(graph, ranks, block_bytes)),)
    activation_bytes = max_batch_tokens * bytes_per_token(graph, Shard(ranks - 1, ranks), gpu=gpu)
    # The C++ kernels take adapters even unasked, since that costs nothing until one is loaded.
    takes_adapters = options.enable_lora or not (gpu or widened)
    adapter_values = 0
    if takes_adapters:
        targets = Targets(graph)
        adapter_values = adapter_capacity(targets, options, dtype)
        if options.enable_lora:
            activation_bytes += adapter_values * VALUE_BYTES[dtype]
            activation_bytes += max_batch_tokens * targets.scratch_bytes_per_token(Shard(0, ranks))
    if gpu:
        activation_bytes += _gpu_scratch_bytes(
            graph, options, max_batch_tokens, cache_groups, ranks
        )
    scorers = [*graph.attentions, *graph.indexers]
    largest_rank = _RankMemory(
        weight_bytes=max(weight_bytes.of(each) for each in Shard(0, ranks).everyone()),
        running_bytes=activation_bytes + _overhead_bytes(graph, options, context, gpu=gpu),
        block_bytes=max(_shares_of_block(graph, ranks, block_bytes)),
        scratch_bytes_per_key=0 if gpu else threads * _scratch_bytes_per_key(graph),
        max_keys=int(max((num_keys_seen(op, context) for op in scorers), default=0)),
        cache_groups=cache_groups,
    )

    max_blocks = largest_rank.blocks_within(memory_bytes)
    blocks = _choose_blocks(largest_rank, max_blocks, requested_bytes, options, context, gpu=gpu)
    needs = f"a {'rank' if ranks > 1 else 'worker'} needs {largest_rank.describe(blocks)}"
    if blocks > max_blocks:
        memory = "GPU memory" if gpu else "memory"
        flags = "--kv-cache-tokens" if gpu else "--kv-cache-tokens, --threads"
        raise NotEnoughMemory(
            f"not enough {memory}: {needs} and has {_mib(memory_bytes)}. "
            f"Lower {flags} or --max-batch-tokens, "
            "run fewer workers, share each among more devices, or choose a smaller model"
        )
    if requested_bytes and not gpu and largest_rank.bytes_for(blocks) > requested_bytes:
        log.warning(
            "%s, but the pod requests %s for it and may be evicted: raise its memory request",
            needs,
            _mib(requested_bytes),
        )
    total_weight_bytes = weight_bytes.of(WHOLE)
    return MemoryPlan(
        dtype=dtype,
        kv_dtype=kv_dtype,
        weight_bytes=total_weight_bytes,
        blocks=blocks,
        block_bytes=block_bytes,
        context=context,
        max_len=longest_sequence(cache_groups, blocks, context),
        max_batch_tokens=max_batch_tokens,
        weights=weights,
        costs=step_costs(graph, context, total_weight_bytes, gpu=gpu),
        max_running=options.max_num_seqs,
        expert_parallel=config.expert_parallel,
        cache_groups=cache_groups,
        state_bytes=graph.state_layout.num_bytes if graph.state_layout else 0,
        max_adapters=options.max_loras if takes_adapters else 0,
        adapter_values=adapter_values,
        largest_rank=largest_rank.parts(blocks, _GPU_OVERHEAD_BYTES if gpu else _OVERHEAD_BYTES),
    )


def adapter_capacity(targets: Targets, options: ModelOptions, dtype: str) -> int:
    """The number of values that each rank has room for, over all of its adapters."""
    if options.lora_cache_mib:
        return (options.lora_cache_mib << 20) // VALUE_BYTES[dtype]
    usual = targets.num_values(dict.fromkeys(targets.dense_modules(), options.max_lora_rank))
    return max(options.max_loras * usual, _MIN_ADAPTER_BYTES // VALUE_BYTES[dtype])


def _overhead_bytes(graph: Graph, options: ModelOptions, context: int, *, gpu: bool) -> int:
    vocab_size = graph.architecture.vocab_size
    logits_rows = max_logits_rows(options.max_num_seqs)
    if gpu:
        # Each row has its logits, an adjusted copy, counts and a list of keys. It also has a block
        # table for each cache group, and room in a batch for all their blocks with their offsets.
        row_bytes = 20 * vocab_size + 12 * blocks_for(context) * graph.kv_layout.num_cache_groups
        return _GPU_OVERHEAD_BYTES + logits_rows * row_bytes
    # The constant covers the default number of rows.
    return _OVERHEAD_BYTES + 4 * (logits_rows - DEFAULT_MAX_RUNNING) * vocab_size


def _gpu_scratch_bytes(
    graph: Graph, options: ModelOptions, max_batch_tokens: int, groups: CacheGroups, ranks: int
) -> int:
    """Counts what recurrent layers and indexers take beyond `bytes_per_token`. Layers share it."""
    # Each row of logits has three lists of a state's blocks, in a table and in the batch.
    total = max_logits_rows(options.max_num_seqs) * 3 * 12 * groups[-1].state_blocks
    if graph.recurrent_ops:
        results = graph.recurrent_ops[0].out  # which wait in float32 for their norm
        assert isinstance(results, Activation)
        total += max_batch_tokens * results.width // ranks * 4
    if graph.indexers:
        queries = graph.indexers[0].queries  # which are rotated into 16 bits
        assert isinstance(queries, Activation)
        total += MAX_GPU_SCORES * 4 + max_batch_tokens * queries.width * 2
    return total


def _scratch_bytes_per_key(graph: Graph) -> int:
    return _INDEXER_BYTES_PER_KEY if graph.indexers else _SCRATCH_BYTES_PER_KEY


def _shares_of_block(graph: Graph, ranks: int, block_bytes: int) -> list[int]:
    """Returns each rank's bytes. With a latent cache, every rank holds a copy of the one head."""
    architecture = graph.architecture
    head_bytes = block_bytes // architecture.num_key_value_heads
    return [len(each.kv_heads(architecture)) * head_bytes for each in Shard(0, ranks).everyone()]


def _state_blocks(graph: Graph, ranks: int, block_bytes: int) -> int:
    """All ranks use the same blocks, so a state has as many as the rank that needs the most."""
    assert graph.state_layout
    shares = _shares_of_block(graph, ranks, block_bytes)
    if not page_bytes(min(shares)):
        raise SetupError("this model's KV blocks are too small to hold pages of a recurrent state")
    layout = graph.state_layout
    return max(layout.num_blocks(rank, ranks, share) for rank, share in enumerate(shares))


def _choose_blocks(
    rank: _RankMemory,
    max_blocks: int,
    requested_bytes: int | None,
    options: ModelOptions,
    context: int,
    *,
    gpu: bool,
) -> int:
    """Returns the size of the pool, which exceeds `max_blocks` if the memory is too small."""
    groups = rank.cache_groups
    if options.kv_cache_tokens:
        return _pool_blocks(groups, options.kv_cache_tokens)
    if gpu:
        # Each running sequence can use a state of its own and a checkpoint beside those.
        state_blocks = 2 * options.max_num_seqs * groups[-1].state_blocks
        blocks = min(max_blocks, _MAX_GPU_BLOCKS + state_blocks)
    else:
        blocks = _default_cpu_blocks(rank, max_blocks, requested_bytes, options, context)
    return max(blocks, blocks_to_finish(groups, min(context, _MIN_POOL_TOKENS)))


def _default_cpu_blocks(
    rank: _RankMemory,
    max_blocks: int,
    requested_bytes: int | None,
    options: ModelOptions,
    context: int,
) -> int:
    """A CPU's memory is shared with other programs, so the pool takes only a part of it."""
    groups = rank.cache_groups
    usual_blocks = max(
        _pool_blocks(groups, _DEFAULT_POOL_TOKENS), blocks_to_finish(groups, context)
    )
    usual_blocks += _DEFAULT_POOL_STATES * groups[-1].state_blocks
    blocks = min(usual_blocks, max_blocks * 3 // 4)
    if not requested_bytes:
        return blocks
    # A request is not a limit, so one that is too small still leaves a useful context.
    useful_len = options.max_model_len or min(context, _DEFAULT_POOL_TOKENS)
    useful_blocks = blocks_to_finish(groups, useful_len)
    return min(blocks, max(rank.blocks_within(requested_bytes), useful_blocks))


def _pool_blocks(groups: CacheGroups, num_tokens: int) -> int:
    """Beside its tokens, a pool has room for the two states that one sequence can hold."""
    return blocks_for(num_tokens) * len(kv_groups(groups)) + 2 * groups[-1].state_blocks


def _pool_tokens(groups: CacheGroups, blocks: int) -> int:
    kv_blocks = blocks - _pool_blocks(groups, num_tokens=0)
    return kv_blocks // len(kv_groups(groups)) * BLOCK_TOKENS


def _mib(size_bytes: int) -> str:
    return f"{size_bytes >> 20:,} MiB"
