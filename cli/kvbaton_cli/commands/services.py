"""The commands that each run a router or a worker, as a pod does."""

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Callable, Coroutine, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import uvloop

from kvbaton.errors import SetupError, WorkerError
from kvbaton.net.sockets import split_address, url_of
from kvbaton.worker.ranks.launch import Launcher
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.flag_checks import check_router_flags, check_worker_flags
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import (
    AdminPort,
    ApiPort,
    CommonFlags,
    ControlPort,
    Host,
    Model,
    RouterFlags,
    WorkerFlags,
)
from kvbaton_cli.commands.list_flags import read_values
from kvbaton_cli.commands.settings import router_settings, store_settings, worker_settings
from kvbaton_cli.processes.parent import Parent, Report
from kvbaton_cli.processes.ranks import Processes
from kvbaton_cli.ray.setup import require_ray
from kvbaton_cli.runtime import logs
from kvbaton_cli.runtime.imports import long_lived_imports
from kvbaton_cli.runtime.ports import Sockets

log = logging.getLogger(__name__)


class _ListenAddress(NamedTuple):
    host: str
    port: int
    admin_port: int


def router(
    model: Model,
    *,
    workers: Annotated[
        str,
        flag(
            "workers",
            "The workers' addresses. A DNS name may stand for many workers.",
            metavar="HOST:PORT,...",
        ),
    ],
    extra_models: Annotated[
        list[str] | None,
        flag(
            "extra-models",
            'More models, each as in {"model": "NAME", "workers": "HOST:PORT"}.',
            callback=read_values,
            metavar="JSON",
        ),
    ] = None,
    routers: Annotated[
        str | None,
        flag(
            "routers",
            "The admin ports of all routers, so that the status page covers them.",
            metavar="HOST:PORT,...",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    port: ApiPort = 8000,
    admin_port: AdminPort = 8001,
    flags: RouterFlags,
    common: CommonFlags,
) -> None:
    """Run a router, which serves the API in front of workers.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """
    with service("router", common.log_settings) as parent:
        if not parent:  # `serve` checks the flags of its children
            check_router_flags(flags, has_store=bool(flags.store))
        sockets = _open_sockets(parent, _ListenAddress(host, port, admin_port))

        def on_ready() -> None:
            if parent:
                parent.report(Report(ready=True))
            else:
                api, admin = map(url_of, sockets)
                log.info("ready at %s/v1, with metrics at %s/metrics", api, admin)

        addresses = [split_address(address) for address in workers.split(",")]
        settings = dataclasses.replace(
            router_settings(model, flags, common, sockets, addresses, extra_models or []),
            initial_workers=parent.num_workers if parent and not parent.is_restart else 1,
            routers=[split_address(address) for address in routers.split(",")] if routers else [],
            store=store_settings(flags, parent.private_store if parent else None),
            on_ready=on_ready,
        )
        with long_lived_imports():
            from kvbaton_router.service import run_router

        uvloop.run(run_router(settings))


def prefill(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: ControlPort = 8010,
    admin_port: AdminPort = 8011,
    flags: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Run a prefill worker, which computes prompts.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """

    def run(settings: WorkerSettings) -> Coroutine[Any, Any, None]:
        with long_lived_imports():
            from kvbaton_prefill.service import run_prefill

        return run_prefill(settings)

    _run_worker("prefill", run, model, _ListenAddress(host, port, admin_port), flags, common)


def decode(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: ControlPort = 8020,
    admin_port: AdminPort = 8021,
    role: Annotated[
        Literal["decode", "mixed"], flag("role", "A mixed worker does both prefill and decode.")
    ] = "decode",
    flags: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Run a decode worker, which generates tokens.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """

    def run(settings: WorkerSettings) -> Coroutine[Any, Any, None]:
        with long_lived_imports():
            from kvbaton_decode.service import run_decode

        return run_decode(settings, mixed=role == "mixed")

    _run_worker(role, run, model, _ListenAddress(host, port, admin_port), flags, common)


def _run_worker(
    role: str,
    run: Callable[[WorkerSettings], Coroutine[Any, Any, None]],
    model: str,
    address: _ListenAddress,
    flags: WorkerFlags,
    common: CommonFlags,
) -> None:
    with service(role, common.log_settings) as parent:
        if not parent:  # `serve` checks the flags of its children
            check_worker_flags(flags, common, [role])
        if flags.ray_address:  # or a rank on another kind of host would choose differently
            flags = dataclasses.replace(flags, device="cuda" if flags.wants_gpu else "cpu")
        sockets = _open_sockets(parent, address)
        launcher = _make_launcher(role, flags, common)
        settings = worker_settings(role, model, flags, common, sockets, launcher)
        settings = dataclasses.replace(settings, on_progress=_progress_reporter(parent))
        if parent:
            settings = dataclasses.replace(
                settings,
                memory_bytes=parent.memory_bytes,
                first_local_rank=parent.first_local_rank,
                local_world_size=parent.local_world_size,
                core_board=parent.resources.core_board,
                host_cores=parent.resources.host_cores,
                weights_memory=parent.resources.weights_memory,
                is_restart=parent.is_restart,
                wait_for_rdma=False,  # nobody probes this worker, but `serve` can tell its user
            )
        uvloop.run(run(settings))


def _make_launcher(role: str, flags: WorkerFlags, common: CommonFlags) -> Launcher:
    if not flags.ray_address:
        return Processes(common.log_settings)
    require_ray("--ray-address")
    from kvbaton_cli.ray.ranks import Actors, rank_bundle, reserve

    num_ranks = flags.num_ranks(role)
    bundle = rank_bundle(flags.threads_per_rank(num_ranks), gpu=flags.wants_gpu)
    return Actors(reserve(flags.ray_address, num_ranks, bundle), common.log_settings)


def _progress_reporter(parent: Parent | None) -> Callable[[float], None]:
    """Reports each percent of the weights to `serve`, or else logs each quarter."""
    num_parts = 100 if parent else 4
    last_part = 0

    def report(share: float) -> None:
        nonlocal last_part
        part = int(share * num_parts)
        if part > last_part:
            if parent:
                parent.report(Report(loaded=share))
            else:
                log.info("loading the weights: %d%%", share * 100)
        last_part = part

    return report


def _open_sockets(parent: Parent | None, address: _ListenAddress) -> Sockets:
    if parent:
        return Sockets(socket.socket(fileno=parent.main_fd), socket.socket(fileno=parent.admin_fd))
    return Sockets.listen(*address)


@contextlib.contextmanager
def service(name: str, log_settings: logs.Settings) -> Iterator[Parent | None]:
    """Runs a service's whole process: sets up the log, reports any error, and then exits.

    It yields the `serve` that started this process, if one did. The exit skips Python's teardown,
    since a KV read that never ends must not delay it.
    """
    logs.configure(log_settings, name)
    parent = Parent.adopt()
    status = 1
    try:
        yield parent
        status = 0
    except (SetupError, WorkerError) as error:
        if parent:
            parent.report(Report(error=str(error)))
        elif log_settings.format == "json":
            log.error("%s", error)
        else:
            logs.say(f"error: {error}")
    except Exception:
        log.exception("crashed")
    finally:
        logs.exit_now(status)
