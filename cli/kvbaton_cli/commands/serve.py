"""`kvbaton serve`: a router and its workers on this host, each in its own process."""

import asyncio
import dataclasses
import os
from typing import Annotated

from kvbaton import host as machine
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.shard import Shard
from kvbaton.net.sockets import listen, url_of
from kvbaton_cli.commands.flags import (
    AdminPort,
    ApiPort,
    CommonFlags,
    Host,
    Model,
    RouterFlags,
    WorkerFlags,
    as_environment,
    flag,
)
from kvbaton_cli.commands.settings import Sockets
from kvbaton_cli.processes.announce import Announcer, ready_message
from kvbaton_cli.processes.children import Child, Deployment
from kvbaton_cli.ray.setup import require_ray
from kvbaton_cli.runtime import cluster_token, logs
from kvbaton_router.text.template import ChatTemplate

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
    logs.configure(common.logging, "serve")
    roles = _roles({"prefill": prefill, "decode": decode, "mixed": mixed})
    # Whatever can be checked without a worker is checked first, before a long download.
    if worker.ray_address:
        require_ray("--ray-address")
    api, admin = listen(host, port, "--port"), listen(host, admin_port, "--admin-port")
    checkpoint = Checkpoint.find(model, common.revision)
    config = ModelConfig.read(checkpoint)
    local = {role: 1 if worker.ray_address else worker.ranks(role) for role in roles.values()}
    local_ranks = sum(local[role] for role in roles.values())
    memory_bytes = machine.memory_bytes() // local_ranks
    for ranks in map(worker.ranks, local):
        Shard(0, ranks).check(config.architecture)
        if not worker.wants_gpu:
            plan_memory(config, worker.model_options(common), memory_bytes, ranks=ranks)
    chat = ChatTemplate.load(checkpoint, router.chat_template) is not None
    checkpoint.weight_files()

    names, folder = common.served_model_name or [model], str(checkpoint.folder.absolute())
    common = dataclasses.replace(common, served_model_name=names)
    worker = dataclasses.replace(worker, threads=worker.threads_among(local_ranks))
    source = [folder]
    if worker.ray_address and checkpoint.repository:  # other hosts have caches of their own
        source = [checkpoint.repository, f"--revision={checkpoint.folder.name}"]
    keys = len(router.api_key or [])
    message = ready_message(names[0], url_of(api), url_of(admin), chat=chat, keys=keys)

    with cluster_token.published(admin.getsockname()[1]) as token:
        environment = {**os.environ, **as_environment(router, worker, common)}
        environment[cluster_token.VARIABLE] = token
        workers = [
            Child(label, [*_COMMANDS[role], *source], environment, _private(), local[role])
            for label, role in roles.items()
        ]
        addresses = ",".join("{}:{}".format(*w.sockets[0].getsockname()) for w in workers)
        front = Child(
            "router", ["router", folder, "--workers", addresses], environment, (api, admin)
        )
        announcer = Announcer(workers, message)
        deployment = Deployment(
            front, workers, memory_bytes, common.drain_timeout, announcer.on_report
        )
        try:
            asyncio.run(deployment.run())
        finally:
            announcer.close()


def _roles(counts: dict[str, int | None]) -> dict[str, str]:
    """Each worker's role, by its name in messages."""
    if all(count is None for count in counts.values()):
        counts = {"prefill": 1, "decode": 1}
    roles = {f"{role} {i + 1}": role for role, count in counts.items() for i in range(count or 0)}
    if not roles:
        raise SetupError("there are no workers; raise --prefill, --decode or --mixed")
    return roles


def _private() -> Sockets:
    return listen("127.0.0.1", 0, ""), listen("127.0.0.1", 0, "")
