"""The commands that each run a router or a worker, as a pod does."""

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Callable, Coroutine, Iterator
from typing import Annotated, Any, Literal

import uvloop

from kvbaton.errors import SetupError, WorkerError
from kvbaton.net.sockets import listen, split_address, url_of
from kvbaton.worker.ranks.launch import Launcher
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.flags import (
    AdminPort,
    ApiPort,
    CommonFlags,
    ControlPort,
    Host,
    Model,
    RouterFlags,
    WorkerFlags,
    flag,
)
from kvbaton_cli.commands.settings import router_settings, worker_settings
from kvbaton_cli.processes.parent import Parent, Report
from kvbaton_cli.processes.ranks import Processes
from kvbaton_cli.ray.setup import require_ray
from kvbaton_cli.runtime import logs

log = logging.getLogger(__name__)


def router(
    model: Model,
    *,
    workers: Annotated[
        str, flag("workers", "HOST:PORT of workers, with commas between. A DNS name may hold many.")
    ],
    host: Host = "127.0.0.1",
    port: ApiPort = 8000,
    admin_port: AdminPort = 8001,
    own: RouterFlags,
    common: CommonFlags,
) -> None:
    """Run a router: the API, in front of workers that run elsewhere.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """
    with service("router", common.logging) as parent:
        api, admin = _sockets(parent, host, port, admin_port)

        def on_ready() -> None:
            if parent:
                parent.report(Report(ready=True))
            else:
                log.info("ready at %s/v1, with metrics at %s/metrics", url_of(api), url_of(admin))

        addresses = [split_address(address) for address in workers.split(",")]
        settings = dataclasses.replace(
            router_settings(model, own, common, (api, admin), addresses),
            initial_workers=parent.workers if parent and not parent.restart else 1,
            on_ready=on_ready,
        )
        from kvbaton_router.service import run_router

        uvloop.run(run_router(settings))


def prefill(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: ControlPort = 8010,
    admin_port: AdminPort = 8011,
    own: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Run a prefill worker.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """

    def run(settings: WorkerSettings) -> Coroutine[Any, Any, None]:
        from kvbaton_prefill.service import run_prefill

        return run_prefill(settings)

    _worker("prefill", run, model, (host, port, admin_port), own, common)


def decode(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: ControlPort = 8020,
    admin_port: AdminPort = 8021,
    role: Annotated[
        Literal["decode", "mixed"], flag("role", "mixed does both prefill and decode.")
    ] = "decode",
    own: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Run a decode worker.

    It needs KVBATON_CLUSTER_TOKEN, a secret that routers and workers share.
    """

    def run(settings: WorkerSettings) -> Coroutine[Any, Any, None]:
        from kvbaton_decode.service import run_decode

        return run_decode(settings, mixed=role == "mixed")

    _worker(role, run, model, (host, port, admin_port), own, common)


def _worker(
    name: str,
    run: Callable[[WorkerSettings], Coroutine[Any, Any, None]],
    model: str,
    address: tuple[str, int, int],
    own: WorkerFlags,
    common: CommonFlags,
) -> None:
    with service(name, common.logging) as parent:
        if own.ray_address:  # or a rank on another kind of host would choose differently
            own = dataclasses.replace(own, device="cuda" if own.wants_gpu else "cpu")
        sockets, launcher = _sockets(parent, *address), _launcher(name, own, common)
        settings = worker_settings(name, model, own, common, sockets, launcher)
        settings = dataclasses.replace(settings, on_progress=_progress_reporter(parent))
        if parent:  # `serve` has someone to tell of missing RDMA, and nobody probes it
            settings = dataclasses.replace(
                settings,
                memory_bytes=parent.memory_bytes,
                first_local_rank=parent.first_local_rank,
                local_world_size=parent.local_world_size,
                wait_for_rdma=False,
            )
        uvloop.run(run(settings))


def _launcher(role: str, own: WorkerFlags, common: CommonFlags) -> Launcher:
    if not own.ray_address:
        return Processes(common.logging)
    require_ray("--ray-address")
    from kvbaton_cli.ray.ranks import Actors, bundle, reserve

    needs = bundle(own.threads_among(own.ranks(role)), gpu=own.wants_gpu)
    return Actors(reserve(own.ray_address, own.ranks(role), needs), common.logging)


def _progress_reporter(parent: Parent | None) -> Callable[[float], None]:
    steps, reported = 100 if parent else 4, 0

    def report(share: float) -> None:
        nonlocal reported
        if reported < (reported := int(share * steps)):
            if parent:
                parent.report(Report(loaded=share))
            else:
                log.info("loading the weights: %d%%", share * 100)

    return report


def _sockets(
    parent: Parent | None, host: str, port: int, admin_port: int
) -> tuple[socket.socket, socket.socket]:
    if parent:
        return socket.socket(fileno=parent.main_fd), socket.socket(fileno=parent.admin_fd)
    return listen(host, port, "--port"), listen(host, admin_port, "--admin-port")


@contextlib.contextmanager
def service(name: str, log_settings: logs.Settings) -> Iterator[Parent | None]:
    """Ends the process. Teardown is skipped: a read that never ends must not delay an exit."""
    logs.configure(log_settings, name)
    parent, status = Parent.adopt(), 1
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
