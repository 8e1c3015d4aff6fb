"""From a checkpoint to a runner with its KV pool and its fingerprint."""

import dataclasses
import logging
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from kvbaton.checkpoint.files import Checkpoint, stamp_of
from kvbaton.checkpoint.identity import identify
from kvbaton.core.budget import max_logits_rows
from kvbaton.errors import SetupError
from kvbaton.executor.adapters import AdapterStore
from kvbaton.executor.binding import bind
from kvbaton.executor.collectives import Collectives, SingleRank, gather_numbers
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.fingerprint import config_digest, fold, probe_digest, rope_digest
from kvbaton.executor.kv_scales import LoadedKvScales, load_kv_scales
from kvbaton.executor.pages import populate, trim_heap
from kvbaton.executor.probes import PROBE_TOKENS, probe_context
from kvbaton.executor.runner import Broadcast, Runner
from kvbaton.executor.sharding import Sharder
from kvbaton.executor.shared_weights import share_weights
from kvbaton.executor.tensors import StoredTensors
from kvbaton.executor.vocabulary import load_vocabulary
from kvbaton.executor.weight_store import SharedCopy, WeightStore
from kvbaton.executor.weights import WeightLoader, has_own_head
from kvbaton.grammar.guides import Guides
from kvbaton.kernels.interface import Backend, BatchLimits
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import Graph
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.models.symbols import module_of
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import ModelIdentity
from kvbaton.shared_memory import SharedMemory

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """One rank's part of a loaded model."""

    config: ModelConfig
    memory_plan: MemoryPlan
    backend: Backend
    decoder: Decoder
    guides: Guides
    runner: Runner
    cache: Tensor  # the KV pool, as KvLayout describes it
    kv_heads: range  # that `cache` holds
    fingerprint: Fingerprint
    identity: ModelIdentity
    adapters: AdapterStore | None  # None if it takes none
    shared_weights: SharedCopy | None = None  # None if the weights are this process's own

    def populate_cache(self) -> None:
        """Ends a load with `lazy_cache`. Steps and handoffs may use the KV pool meanwhile."""
        if self.cache.is_cpu:
            populate(self.cache.data_ptr(), self.cache.nbytes)


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    plan: MemoryPlan,
    backend: Backend,
    on_progress: Callable[[float], None] = lambda _: None,
    collectives: Collectives | None = None,
    broadcast: Broadcast = lambda _: None,
    *,
    weights_memory: SharedMemory | None = None,
    lazy_cache: bool = False,
) -> Model:
    """Loads one rank's part, or raises a SetupError. With `collectives`, all ranks must call it.

    Processes that pass the same `weights_memory` share their weights, if the back end allows it.
    With `lazy_cache`, a KV pool in host memory gets its pages only as they are used.
    """
    collectives = collectives or SingleRank()
    weight_files = checkpoint.weight_files()
    stamped_files = [*checkpoint.config_files(), *weight_files]
    files_stamp = stamp_of(stamped_files)  # before they are read, so that no change goes unseen
    tensors = StoredTensors(weight_files, interleaves_experts=config.family.interleaves_experts)
    _check_quantization_is_declared(config, tensors)
    config = _settle_tied_head(config.for_context(plan.context), tensors)
    if plan.expert_parallel:
        config = config.with_expert_parallel()
    architecture, graph = config.architecture, config.graph

    kv_heads = collectives.shard.kv_heads(architecture)
    block_shape = graph.kv_layout.block_shape(len(kv_heads))
    if plan.kv_dtype == "fp8":
        kv_dtype, kv_scales = torch.float8_e4m3fn, load_kv_scales(tensors, config, kv_heads)
    else:
        kv_dtype, kv_scales = getattr(torch, plan.kv_dtype), LoadedKvScales(own={}, identity={})
    cache = backend.zeros([plan.blocks, *block_shape], kv_dtype)
    if not (lazy_cache and cache.is_cpu):
        cache.zero_()  # pages that are first touched by a handoff slow it, and the steps beside it

    def new_loader() -> WeightLoader:
        return WeightLoader(
            tensors,
            backend,
            architecture,
            collectives.shard,
            dtype=getattr(torch, plan.dtype),
            quantization=config.quantization,
            to_int8=plan.weights == "int8",
            on_values=_as_fractions(on_progress, graph.num_parameters),
        )

    def check_files() -> None:
        tensors.refuse_leftovers()
        if stamp_of(stamped_files) != files_stamp:
            raise SetupError(f"the files in {checkpoint.folder} changed while they were loaded")

    weights = new_loader()
    shared = None
    if weights_memory and backend.weight_layout:
        try:
            store = WeightStore(weights_memory, files_stamp)
            shared = share_weights(weights, graph, store, on_progress, check_files)
        except OSError as error:
            is_elsewhere = isinstance(error, FileNotFoundError)  # as for a rank on another host
            level = logging.DEBUG if is_elsewhere else logging.WARNING
            log.log(level, "loading weights of its own, since it cannot share them: %s", error)
            weights = new_loader()
    limits = _batch_limits(plan)
    operand_dtype = backend.operand_dtype(weights.dtype)
    sharder = Sharder(backend, collectives, architecture, limits, operand_dtype)
    adapters = AdapterStore(graph, plan, backend, collectives.shard) if plan.max_adapters else None
    ops = bind(graph, weights, sharder, cache, kv_scales.own, adapters)
    decoder = Decoder(ops, backend, plan.state_blocks)
    _warn_of_dequantized(weights.dequantized, plan.dtype)
    if not shared:
        tensors.refuse_leftovers()
    weight_hash = shared.hash if shared else weights.hasher.result()
    row_sums = gather_numbers(collectives, weight_hash.row_sum)
    decoder.program.warm_up(limits._replace(max_len=max(limits.max_len, probe_context(ops))))

    vocabulary = load_vocabulary(checkpoint)
    fingerprint = Fingerprint(
        weights=fold(weight_hash.digest(row_sums), kv_scales.identity),
        config=config_digest(graph),
        tokenizer=vocabulary.digest,
        rope=rope_digest(config.rope, architecture.head_dim),
        dtype=plan.weights,
        kv_dtype=plan.kv_dtype,
        block_layout=_describe_blocks(graph),
        kernels=backend.name,
        probe=probe_digest(decoder, backend, architecture.vocab_size),
    )
    guides = Guides(vocabulary.compiler, architecture.vocab_size)
    trim_heap()
    return Model(
        config=config,
        memory_plan=plan,
        backend=backend,
        decoder=decoder,
        guides=guides,
        runner=Runner(decoder, backend, guides, broadcast, decoder.num_cache_groups),
        cache=cache,
        kv_heads=kv_heads,
        fingerprint=fingerprint,
        identity=identify(checkpoint, served_names=()),
        adapters=adapters,
        shared_weights=shared.copy if shared else None,
    )


def _describe_blocks(graph: Graph) -> str:
    layouts = (graph.kv_layout, graph.state_layout)
    return " and ".join(layout.describe() for layout in layouts if layout)


def _check_quantization_is_declared(config: ModelConfig, tensors: StoredTensors) -> None:
    quantized = tensors.any_quantized()
    if quantized and not config.quantization:
        raise SetupError(
            f"the tensor {quantized.name} of type {quantized.dtype} belongs to a quantised matrix, "
            "but config.json has no quantization_config that describes one"
        )
    if config.quantization and not quantized:
        log.warning(
            "the checkpoint says that it is %s, but none of its tensors is quantised; remove its "
            "quantisation config, or the memory plan counts too few bytes",
            config.quantization.label,
        )


def _settle_tied_head(config: ModelConfig, tensors: StoredTensors) -> ModelConfig:
    """A stored head that differs from the embeddings overrules config.json, as in transformers."""
    if not config.architecture.tie_word_embeddings:
        return config
    graph = config.graph
    head = module_of(graph.lm_head_name)
    if not has_own_head(tensors, graph):
        tensors.tie(head, module_of(graph.embedding_name))
        return config
    is_planned = config.quantization and config.quantization.planned_scheme(head)
    if not is_planned:
        log.warning(
            "%s differs from %s, so both are used; set tie_word_embeddings to false in "
            "config.json, or the memory plan counts only one",
            graph.lm_head_name,
            graph.embedding_name,
        )
    untied = msgspec.structs.replace(config.architecture, tie_word_embeddings=False)
    return dataclasses.replace(config, architecture=untied)


def _warn_of_dequantized(modules: list[str], dtype: str) -> None:
    if not modules:
        return
    log.warning(
        "keeping the matrix with %s%s as %s, which takes more memory than in the checkpoint: "
        "a matrix stays quantised only if it is no embedding, and all of its parts have the same "
        "format and order of inputs",
        modules[0],
        f" and {len(modules) - 1} more" if len(modules) > 1 else "",
        dtype,
    )


def _batch_limits(plan: MemoryPlan) -> BatchLimits:
    max_tokens = max(plan.max_batch_tokens, PROBE_TOKENS)
    return BatchLimits(max_tokens, min(max_tokens, max_logits_rows(plan.max_running)), plan.max_len)


def _as_fractions(on_progress: Callable[[float], None], total: int) -> Callable[[int], None]:
    """Returns a function that takes counts, and reports which part of the total they add up to."""
    done = 0

    def on_values(count: int) -> None:
        nonlocal done
        done += count
        on_progress(done / total)

    return on_values
