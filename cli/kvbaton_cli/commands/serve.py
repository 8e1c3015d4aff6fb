"""`kvbaton serve`: a router and its workers on this host, each in its own process."""

import asyncio
import dataclasses
import itertools
import os
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import typer

from kvbaton import host as machine
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton.models.config import ModelConfig
from kvbaton.net.sockets import join_address, listen, url_of
from kvbaton.shared_memory import SharedMemory
from kvbaton.text_files import read_text
from kvbaton_cli.commands.flag_checks import (
    check_fleet_flags,
    check_router_flags,
    check_worker_flags,
)
from kvbaton_cli.commands.flag_groups import as_environment
from kvbaton_cli.commands.flag_kinds import flag, variable_of
from kvbaton_cli.commands.flags import (
    AdminPort,
    ApiPort,
    CommonFlags,
    Host,
    Model,
    RouterFlags,
    WorkerFlags,
)
from kvbaton_cli.commands.local_workers import (
    check_adapters_fit,
    check_model_fits,
    count_workers,
    memory_per_rank,
    name_workers,
    num_local_ranks,
    num_ranks_on_host,
)
from kvbaton_cli.commands.model_flags import ExtraModel, parse_lora_module
from kvbaton_cli.commands.settings import request_defaults, store_settings
from kvbaton_cli.processes.announce import Announcer, ready_message
from kvbaton_cli.processes.children import Child, Deployment
from kvbaton_cli.processes.parent import HostResources
from kvbaton_cli.processes.private_store import private_store
from kvbaton_cli.processes.stop_signals import exit_at_once_on_stop, unwind_on_stop
from kvbaton_cli.ray.setup import require_ray
from kvbaton_cli.runtime import cluster_token, logs
from kvbaton_cli.runtime.ports import Sockets
from kvbaton_router.generation_config import read_generation_config
from kvbaton_router.tenants.file import read_tenants
from kvbaton_router.text.template import ChatTemplate

_CORE_BOARD_BYTES = 1 << 20
_COMMANDS = {
    "prefill": ["prefill"],
    "decode": ["decode", "--role=decode"],
    "mixed": ["decode", "--role=mixed"],
}


class _LocalModel(NamedTuple):
    checkpoint: Checkpoint
    names: list[str]  # in the API
    rank_memory_bytes: int
    resources: HostResources


def serve(
    model: Model,
    more_models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="More models, each with workers of its own."),
    ] = None,
    *,
    host: Host = "127.0.0.1",
    port: ApiPort = 8000,
    admin_port: AdminPort = 8001,
    prefill: Annotated[
        int | None,
        flag(
            "prefill",
            "The number of prefill workers, which compute prompts.",
            min=0,
            max=256,
            show_default="1",
        ),
    ] = None,
    decode: Annotated[
        int | None,
        flag(
            "decode",
            "The number of decode workers, which generate tokens.",
            min=0,
            max=256,
            show_default="1",
        ),
    ] = None,
    mixed: Annotated[
        int | None,
        flag("mixed", "The number of workers that do both.", min=0, max=256, show_default="0"),
    ] = None,
    data_parallel_size: Annotated[
        int | None,
        flag(
            "data-parallel-size",
            "As in vLLM: a number above 1 starts that many mixed workers.",
            min=1,
            max=256,
            show_default="1",
        ),
    ] = None,
    private_store_mib: Annotated[
        int,
        flag(
            "private-store-mib",
            "Memory for stored responses if there is no --store; 0 stores none.",
            min=0,
            metavar="MIB",
        ),
    ] = 256,
    router: RouterFlags,
    worker: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Serve models on this host, with a router and its workers.

    The flags of `vllm serve` work too, as does its --config FILE. Each model gets one prefill and
    one decode worker, or on GPUs one mixed worker if --tensor-parallel-size is given. Once
    --prefill, --decode or --mixed is given, the other two default to 0.
    """
    exit_at_once_on_stop()
    logs.configure(common.log_settings, "serve")
    counts = {"prefill": prefill, "decode": decode, "mixed": mixed}
    roles = name_workers(count_workers(counts, data_parallel_size, worker))
    locations = [model, *(more_models or [])]
    local_world_size = len(locations) * num_ranks_on_host(roles.values(), worker)
    worker = worker.for_fleet_of(router)

    # Whatever can be checked without a worker is checked first, before a long download.
    if worker.ray_address:
        require_ray("--ray-address")
    all_names = _name_models(locations, router, common)
    check_fleet_flags(router, worker, roles.values())
    check_worker_flags(worker, common, roles.values())
    check_router_flags(router, has_store=bool(router.store or private_store_mib))
    _check_router_files(router, common)
    sockets = Sockets.listen(host, port, admin_port)
    checkpoints = [
        Checkpoint.find(each, common.revision, common.hf_overrides) for each in locations
    ]
    configs = [ModelConfig.read(checkpoint) for checkpoint in checkpoints]
    all_memory_bytes = memory_per_rank(configs, roles.values(), worker, common)
    for config, rank_memory_bytes in zip(configs, all_memory_bytes, strict=True):
        check_model_fits(config, roles.values(), rank_memory_bytes, worker, common)
    check_adapters_fit(configs, worker, common)
    has_chat = ChatTemplate.load(checkpoints[0], router.chat_template) is not None
    for checkpoint in checkpoints:
        read_generation_config(checkpoint, request_defaults(router))  # only to check it
    for checkpoint in checkpoints:
        checkpoint.weight_files()  # downloads them, once for all workers

    all_resources = _host_resources(worker, len(locations))
    models = list(map(_LocalModel, checkpoints, all_names, all_memory_bytes, all_resources))
    common = dataclasses.replace(common, served_model_name=models[0].names)
    worker = dataclasses.replace(worker, threads=worker.threads_per_rank(local_world_size))
    message = ready_message(
        [each.names[0] for each in models],
        url_of(sockets.main),
        url_of(sockets.admin),
        has_chat=has_chat,
        num_api_keys=len(router.api_key or []),
        has_tenants=bool(router.tenants),
    )
    unwind_on_stop()  # until the deployment runs, and takes the signals over
    with (
        cluster_token.published(sockets.admin.getsockname()[1]) as token,
        private_store(0 if router.store else private_store_mib << 20) as store,
    ):
        environment = {**os.environ, **as_environment(router, worker, common)}
        environment[cluster_token.VARIABLE] = token
        router_environment = dict(environment)
        environment.pop(variable_of("store"), None)  # workers have no use for its password
        workers_by_model = [
            _worker_children(roles, each, worker, environment, is_only_model=len(models) == 1)
            for each in models
        ]
        workers = list(itertools.chain.from_iterable(workers_by_model))
        router_child = _router_child(models, workers_by_model, common, sockets, router_environment)
        router_child.private_store = store
        announcer = Announcer(workers, message)
        deployment = Deployment(
            router_child,
            workers,
            common.drain_timeout,
            announcer.on_report,
            fork_model=None if worker.wants_gpu else checkpoints[0].folder.absolute(),
        )
        try:
            asyncio.run(deployment.run())
        finally:
            announcer.close()


def _name_models(locations: list[str], router: RouterFlags, common: CommonFlags) -> list[list[str]]:
    """Returns each model's names. It refuses flags that could be meant for any of several."""
    if len(locations) == 1:
        return [common.served_model_name or locations]
    for name, is_given in (
        ("--revision", common.revision),
        ("--hf-overrides", common.hf_overrides),
        ("--chat-template", router.chat_template),
        ("--tool-call-parser", router.tool_call_parser != "auto"),
        ("--reasoning-parser", router.reasoning_parser != "auto"),
    ):
        if is_given:
            raise SetupError(
                f"{name} is for one model, and there are several; `kvbaton router --extra-models` "
                "and the chart can set it for each"
            )
    if not common.served_model_name and len(set(locations)) < len(locations):
        raise SetupError("a model is given twice; give each copy its own --served-model-name")
    names = common.served_model_name or locations
    if len(set(names)) != len(locations):
        raise SetupError(f"--served-model-name needs {len(locations)} names, one for each model")
    return [[name] for name in names]


def _check_router_files(router: RouterFlags, common: CommonFlags) -> None:
    """Raises the SetupError that the router would raise only after the weights' download."""
    store_settings(router)
    if router.tenants:
        read_tenants(Path(router.tenants).expanduser())
    if router.adapters:
        read_text(Path(router.adapters).expanduser())
    for adapter in map(parse_lora_module, common.lora_modules or []):
        try:
            PeftAdapter.find(adapter.path, adapter.revision).config()
        except SetupError as error:
            raise SetupError(f"the adapter {adapter.name!r} is refused: {error}") from error


def _host_resources(flags: WorkerFlags, num_models: int) -> list[HostResources]:
    """`flags` are as the user gave them. With --threads, each rank keeps to that many."""
    core_board = None if flags.threads else SharedMemory.create("cores", _CORE_BOARD_BYTES)
    return [
        HostResources(
            core_board=core_board,
            host_cores=0 if flags.threads else flags.cores or machine.cores(),
            weights_memory=SharedMemory.create("weights"),
        )
        for _ in range(num_models)
    ]


def _worker_children(
    roles: dict[str, str],
    model: _LocalModel,
    flags: WorkerFlags,
    environment: dict[str, str],
    *,
    is_only_model: bool,
) -> list[Child]:
    checkpoint = model.checkpoint
    model_arguments = [str(checkpoint.folder.absolute())]
    if flags.ray_address and checkpoint.repository:  # other hosts have caches of their own
        model_arguments = [checkpoint.repository, f"--revision={checkpoint.folder.name}"]
    model_arguments += [f"--served-model-name={name}" for name in model.names]
    return [
        Child(
            name=name if is_only_model else f"{name} of {model.names[0]}",
            arguments=[*_COMMANDS[role], *model_arguments],
            environment=environment,
            sockets=Sockets(listen("127.0.0.1", 0, ""), listen("127.0.0.1", 0, "")),
            resources=model.resources,
            num_local_ranks=num_local_ranks(flags, role),
            rank_memory_bytes=model.rank_memory_bytes,
        )
        for name, role in roles.items()
    ]


def _router_child(
    models: list[_LocalModel],
    workers_by_model: list[list[Child]],
    common: CommonFlags,
    sockets: Sockets,
    environment: dict[str, str],
) -> Child:
    first, *others = (
        ExtraModel(
            model=str(model.checkpoint.folder.absolute()),
            workers=",".join(join_address(*each.sockets.main.getsockname()) for each in workers),
            served_model_name=model.names,
            max_model_len=common.max_model_len,
        )
        for model, workers in zip(models, workers_by_model, strict=True)
    )
    arguments = ["router", first.model, "--workers", first.workers]
    arguments += [f"--extra-models={msgspec.json.encode(each).decode()}" for each in others]
    return Child("router", arguments, environment, sockets, models[0].resources)
