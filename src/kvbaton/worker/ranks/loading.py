"""Loads one rank's shard of a model onto the device that the options choose."""

import logging
import socket
from collections.abc import Callable

from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import NotEnoughMemory
from kvbaton.executor.collectives import Collectives, Distributed, SingleRank, gather_numbers
from kvbaton.executor.loading import Model, load_model
from kvbaton.executor.runner import Broadcast
from kvbaton.kernels.core_board import CoreBoard
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.select import Gpu, choose_gpu, load_cpu_backend, load_gpu_backend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.precision import rounds_activations, uses_fp8_activations
from kvbaton.worker.ranks.messages import RankTask

log = logging.getLogger(__name__)


def load_for(
    task: RankTask,
    store_listener: socket.socket | None,
    on_progress: Callable[[float], None],
    broadcast: Broadcast,
) -> Model:
    """Chooses the device, sizes the KV pool and loads the weights. Raises SetupError.

    All ranks of a worker must call it at the same time, since it runs collectives. Their leader
    passes the socket that listens at `task.store_address`.
    """
    options = task.options
    checkpoint = Checkpoint.find(task.model, task.revision, options.hf_overrides)
    config = ModelConfig.read(checkpoint)
    if options.enable_expert_parallel and not config.architecture.experts and task.shard.rank == 0:
        # It is no error, since the workers of several models may get the same flags.
        log.warning(
            "--enable-expert-parallel has no effect on %s, which has no experts", task.model
        )
    gpu = _find_gpu(task)
    board = _open_board(task)
    # With lent cores, a worker may have all of the host's. Its ranks compute at the same time.
    threads = max(1, task.host_cores // task.shard.ranks) if board else task.threads
    host_bytes = (task.memory_bytes or host.memory_bytes()) // task.num_ranks_on_host
    host_tier_bytes = task.tiers.host_bytes // task.shard.ranks
    if host_tier_bytes > host_bytes:
        raise NotEnoughMemory(
            f"not enough memory: --kv-host-gib asks for {host_tier_bytes >> 20:,} MiB on each "
            f"rank, and a rank has {host_bytes >> 20:,} MiB"
        )
    if gpu:
        fp8_activations = uses_fp8_activations(config, options)
        backend = load_gpu_backend(gpu, options.numerics, fp8_activations=fp8_activations)
        own_bytes = gpu.memory_bytes(options.gpu_memory_utilization)
    else:
        narrow = rounds_activations(config, options)
        backend = load_cpu_backend(options.kernels, threads, narrow=narrow, board=board)
        own_bytes = host_bytes - host_tier_bytes
    collectives = _join_ranks(task, store_listener, gpu, backend)

    # Every rank's pool must have the same number of blocks, so all plan for the smallest memory.
    memory_bytes = min(gather_numbers(collectives, own_bytes))
    pod_bytes = host.requested_memory_bytes()
    own_requested_bytes = memory_bytes
    if pod_bytes:
        own_requested_bytes = max(1, pod_bytes // task.num_ranks_on_host - host_tier_bytes)
    try:
        memory_plan = plan_memory(
            config,
            options,
            memory_bytes,
            widened=backend.name == "reference",
            gpu=gpu is not None,
            ranks=task.shard.ranks,
            threads=threads,
            requested_bytes=min(gather_numbers(collectives, own_requested_bytes)),
        )
    except NotEnoughMemory as error:
        if gpu or not host_tier_bytes:
            raise
        taken = f"--kv-host-gib takes another {host_tier_bytes >> 20:,} MiB"
        raise NotEnoughMemory(f"{error}. {taken}, so lowering that helps too") from error
    return load_model(
        checkpoint,
        config,
        memory_plan,
        backend,
        on_progress,
        collectives,
        broadcast,
        weights_memory=task.weights_memory,
        lazy_cache=task.is_restart,
    )


def _open_board(task: RankTask) -> CoreBoard | None:
    memory = task.core_board
    if memory is None or task.options.kernels == "reference":
        return None
    try:
        return CoreBoard.open(memory, task.local_rank, task.local_world_size, task.host_cores)
    except OSError as error:
        log.warning("keeping to its own cores, since it cannot see which are idle: %s", error)
        return None


def _find_gpu(task: RankTask) -> Gpu | None:
    # Ray shows each rank only its own GPU, so there a rank needs to see just one.
    num_gpus_needed = task.num_ranks_on_host if task.local_world_size > 1 else 1
    options = task.options
    return choose_gpu(
        options.device,
        options.kernels,
        local_rank=task.local_rank,
        local_world_size=task.local_world_size,
        num_gpus_needed=num_gpus_needed,
    )


def _join_ranks(
    task: RankTask, store_listener: socket.socket | None, gpu: Gpu | None, backend: Backend
) -> Collectives:
    if task.shard.ranks == 1:
        return SingleRank()
    store = store_listener or task.store_address
    number = gpu.number if gpu else None
    return Distributed(task.shard, task.host, store, number, may_share_memory=backend.has_exchange)
