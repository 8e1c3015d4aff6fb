"""`kvbaton serve`: a router and its workers on this host, each in its own process."""

import asyncio
import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated

from kvbaton import host as machine
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.shard import Shard
from kvbaton.net.sockets import join_address, listen, url_of
from kvbaton.shared_memory import SharedMemory
from kvbaton_cli.commands.flag_groups import as_environment
from kvbaton_cli.commands.flags import (
    AdminPort,
    ApiPort,
    CommonFlags,
    Host,
    Model,
    RouterFlags,
    WorkerFlags,
    flag,
)
from kvbaton_cli.processes.announce import Announcer, ready_message
from kvbaton_cli.processes.children import Child, Deployment
from kvbaton_cli.processes.parent import HostResources
from kvbaton_cli.ray.setup import require_ray
from kvbaton_cli.runtime import cluster_token, logs
from kvbaton_cli.runtime.ports import Sockets
from kvbaton_router.text.template import ChatTemplate

_CORE_BOARD_BYTES = 1 << 20
_COMMANDS = {
    "prefill": ["prefill"],
    "decode": ["decode", "--role=decode"],
    "mixed": ["decode", "--role=mixed"],
}


def serve(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: ApiPort = 8000,
    admin_port: AdminPort = 8001,
    prefill: Annotated[int | None, flag("prefill", "Prefill workers.", min=0, max=256)] = None,
    decode: Annotated[int | None, flag("decode", "Decode workers.", min=0, max=256)] = None,
    mixed: Annotated[int | None, flag("mixed", "Workers that do both.", min=0, max=256)] = None,
    router: RouterFlags,
    worker: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Serve a model on this host: by default with one prefill and one decode worker.

    Once --prefill, --decode or --mixed is given, the other two default to 0.
    """
    logs.configure(common.log_settings, "serve")
    roles = _name_workers({"prefill": prefill, "decode": decode, "mixed": mixed})
    local_world_size = sum(_num_local_ranks(worker, role) for role in roles.values())

    # Whatever can be checked without a worker is checked first, before a long download.
    if worker.ray_address:
        require_ray("--ray-address")
    sockets = Sockets(listen(host, port, "--port"), listen(host, admin_port, "--admin-port"))
    checkpoint = Checkpoint.find(model, common.revision)
    config = ModelConfig.read(checkpoint)
    rank_memory_bytes = memory_per_rank(config, roles.values(), worker, common)
    _check_model_fits(config, roles.values(), rank_memory_bytes, worker, common)
    has_chat = ChatTemplate.load(checkpoint, router.chat_template) is not None
    checkpoint.weight_files()  # downloads them, once for all workers

    names = common.served_model_name or [model]
    common = dataclasses.replace(common, served_model_name=names)
    resources = _host_resources(worker)
    worker = dataclasses.replace(worker, threads=worker.threads_per_rank(local_world_size))
    message = ready_message(
        names[0],
        url_of(sockets.main),
        url_of(sockets.admin),
        has_chat=has_chat,
        num_api_keys=len(router.api_key or []),
    )
    with cluster_token.published(sockets.admin.getsockname()[1]) as token:
        environment = {**os.environ, **as_environment(router, worker, common)}
        environment[cluster_token.VARIABLE] = token
        workers = _worker_children(roles, checkpoint, worker, environment)
        router_child = _router_child(workers, checkpoint, sockets, environment)
        announcer = Announcer(workers, message)
        deployment = Deployment(
            router_child,
            workers,
            rank_memory_bytes,
            resources,
            common.drain_timeout,
            announcer.on_report,
            fork_model=None if worker.wants_gpu else checkpoint.folder.absolute(),
        )
        try:
            asyncio.run(deployment.run())
        finally:
            announcer.close()


def _name_workers(counts: dict[str, int | None]) -> dict[str, str]:
    """Each worker's role, by a name for messages, such as "decode 2"."""
    if all(count is None for count in counts.values()):
        counts = {"prefill": 1, "decode": 1}
    roles = {f"{role} {i + 1}": role for role, count in counts.items() for i in range(count or 0)}
    if not roles:
        raise SetupError("there are no workers; raise --prefill, --decode or --mixed")
    return roles


def _num_local_ranks(flags: WorkerFlags, role: str) -> int:
    """On Ray, only a worker's leading rank is sure to run on this host."""
    return 1 if flags.ray_address else flags.num_ranks(role)


def _host_resources(flags: WorkerFlags) -> HostResources:
    """`flags` are as the user gave them. With --threads, each rank keeps to that many."""
    weights_memory = SharedMemory.create("weights")
    if flags.threads:
        return HostResources(core_board=None, host_cores=0, weights_memory=weights_memory)
    return HostResources(
        core_board=SharedMemory.create("cores", _CORE_BOARD_BYTES),
        host_cores=flags.cores or machine.cores(),
        weights_memory=weights_memory,
    )


def memory_per_rank(
    config: ModelConfig, roles: Collection[str], flags: WorkerFlags, common: CommonFlags
) -> int:
    """Each rank plans as if its weights were its own, so what sharing saves is granted on top."""
    num_ranks = sum(_num_local_ranks(flags, role) for role in roles)
    saved_bytes = _bytes_saved_by_sharing(config, roles, flags, common)
    return (machine.memory_bytes() + saved_bytes) // num_ranks


def _bytes_saved_by_sharing(
    config: ModelConfig, roles: Iterable[str], flags: WorkerFlags, common: CommonFlags
) -> int:
    """CPU workers with the same number of ranks have one copy of the weights between them."""
    if flags.wants_gpu or flags.kernels == "reference":
        return 0
    options = dataclasses.replace(flags.model_options(common), kv_cache_tokens=None)
    weight_bytes = plan_memory(config, options, sys.maxsize).weight_bytes
    saved_bytes = 0
    for num_ranks, num_workers in Counter(map(flags.num_ranks, roles)).items():
        local_bytes = weight_bytes // num_ranks if flags.ray_address else weight_bytes
        saved_bytes += (num_workers - 1) * local_bytes
    return saved_bytes


def _check_model_fits(
    config: ModelConfig,
    roles: Iterable[str],
    rank_memory_bytes: int,
    flags: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Raises SetupError if the model cannot be sharded, or needs more memory."""
    for role in dict.fromkeys(roles):
        num_ranks = flags.num_ranks(role)
        Shard(0, num_ranks).check(config.architecture)
        if not flags.wants_gpu:
            plan_memory(config, flags.model_options(common), rank_memory_bytes, ranks=num_ranks)


def _worker_children(
    roles: dict[str, str], checkpoint: Checkpoint, flags: WorkerFlags, environment: dict[str, str]
) -> list[Child]:
    model_arguments = [str(checkpoint.folder.absolute())]
    if flags.ray_address and checkpoint.repository:  # other hosts have caches of their own
        model_arguments = [checkpoint.repository, f"--revision={checkpoint.folder.name}"]
    return [
        Child(
            name=name,
            arguments=[*_COMMANDS[role], *model_arguments],
            environment=environment,
            sockets=Sockets(listen("127.0.0.1", 0, ""), listen("127.0.0.1", 0, "")),
            num_local_ranks=_num_local_ranks(flags, role),
        )
        for name, role in roles.items()
    ]


def _router_child(
    workers: list[Child], checkpoint: Checkpoint, sockets: Sockets, environment: dict[str, str]
) -> Child:
    addresses = [join_address(*worker.sockets.main.getsockname()) for worker in workers]
    arguments = ["router", str(checkpoint.folder.absolute()), "--workers", ",".join(addresses)]
    return Child("router", arguments, environment, sockets)
