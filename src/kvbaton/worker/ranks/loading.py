"""Puts one rank's part of a model on the device that its options choose."""

import socket
from collections.abc import Callable

from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor.collectives import Alone, Collectives, Distributed, gather_numbers
from kvbaton.executor.loading import Model, load_model
from kvbaton.executor.runner import Broadcast
from kvbaton.kernels.select import choose_gpu, load_cpu_backend, load_gpu_backend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.worker.ranks.messages import RankTask


def load_for(
    task: RankTask,
    store: socket.socket | None,
    on_progress: Callable[[float], None],
    broadcast: Broadcast,
) -> Model:
    """The leader of several ranks passes the socket that listens at `task.store`."""
    options, ranks = task.options, task.shard.ranks
    checkpoint = Checkpoint.find(task.model, task.revision)
    config = ModelConfig.read(checkpoint)
    on_host = task.neighbours if task.seat[1] > 1 else 1  # Ray shows each rank only its own GPU
    if gpu := choose_gpu(options.device, options.kernels, task.seat, on_host):
        kernels = load_gpu_backend(gpu, options.numerics)
        memory_bytes = gpu.memory_bytes(options.gpu_memory_utilization)
    else:
        narrow = options.activation_dtype == "bfloat16"
        kernels = load_cpu_backend(options.kernels, task.threads, narrow=narrow)
        memory_bytes = (task.memory_bytes or host.memory_bytes()) // task.neighbours
    collectives: Collectives = Alone()
    if ranks > 1:
        number = gpu.number if gpu else None
        collectives = Distributed(task.shard, task.host, store or task.store, number)
    least_bytes = min(gather_numbers(collectives, memory_bytes))  # all pools have the same blocks
    widened = kernels.name == "reference"
    pod_bytes = host.requested_memory_bytes()
    requested_bytes = pod_bytes // task.neighbours if pod_bytes else least_bytes
    sizes = plan_memory(
        config,
        options,
        least_bytes,
        widened=widened,
        gpu=gpu is not None,
        ranks=ranks,
        threads=task.threads,
        requested_bytes=min(gather_numbers(collectives, requested_bytes)),
    )
    return load_model(checkpoint, config, sizes, kernels, on_progress, collectives, broadcast)
