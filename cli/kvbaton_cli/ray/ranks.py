"""A worker's following ranks, as Ray's actors on any host. Ray only places and ends them."""

import asyncio
import logging
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvbaton.errors import SetupError
from kvbaton.worker.ranks.launch import Invitation
from kvbaton_cli.processes.ranks import follow
from kvbaton_cli.runtime import logs

log = logging.getLogger(__name__)

_PLACEMENT_TIMEOUT_S = 600


class _RankActor:
    def follow(self, invitation: Invitation, log_settings: logs.Settings) -> None:
        follow(invitation, log_settings, None)

    def visible_gpus(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class Actors:
    """The `Launcher` that runs rank i as an actor in bundle i of a placement group.

    The caller is rank 0, and must itself run on the node of bundle 0.
    """

    spans_hosts = True

    def __init__(self, group: PlacementGroup, log_settings: logs.Settings) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self._group = group
        self._log_settings = log_settings
        self._started: list[Any] = []

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        actor = _start_actor(self._group, invitation.rank)
        self._started.append(actor)

        async def wait() -> str | None:
            try:
                await actor.follow.remote(invitation, self._log_settings)
            except ray.exceptions.RayError as error:
                return f"ended ({str(error).strip().splitlines()[-1]})"
            return None

        return asyncio.ensure_future(wait())

    def kill(self) -> None:
        for actor in self._started:
            ray.kill(actor)


def rank_bundle(threads: int, *, gpu: bool) -> dict[str, float]:
    """The resources that one rank reserves."""
    return {"GPU": 1} if gpu else {"CPU": threads}


def reserve(address: str, num_ranks: int, bundle: dict[str, float]) -> PlacementGroup:
    """Joins a Ray cluster and reserves a bundle for each rank, the first on this host.

    Raises SetupError if there is no room in time. Ray frees the bundles when this process ends.
    """
    try:
        ray.init(address, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises several kinds
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from error
    on_this_node = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    bundles = [bundle | on_this_node] + [bundle] * (num_ranks - 1)
    group: PlacementGroup = ray.util.placement_group(bundles, strategy="PACK")
    if not group.wait(5):
        log.warning("waiting for Ray to find room for %d ranks of %s", num_ranks, bundle)
    if not group.wait(_PLACEMENT_TIMEOUT_S):
        raise SetupError(
            f"within {_PLACEMENT_TIMEOUT_S} s Ray found no room for {num_ranks} ranks of {bundle}, "
            "one of them on this host, which must be a node of the cluster"
        )
    if "GPU" in bundle:  # only an actor can learn which GPU the first bundle has
        gpus: str = ray.get(_start_actor(group, 0).visible_gpus.remote())
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    return group


def _start_actor(group: PlacementGroup, bundle_index: int) -> Any:
    bundle = group.bundle_specs[bundle_index]
    actor_class: Any = ray.remote(_RankActor)
    return actor_class.options(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
    ).remote()
