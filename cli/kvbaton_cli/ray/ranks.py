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

_PLACEMENT_S = 600


class _Rank:
    def follow(self, invitation: Invitation, logging: logs.Settings) -> None:
        follow(invitation, logging, None)

    def visible_gpus(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class Actors:
    """Rank i runs in bundle i of the placement group. The caller is rank 0."""

    spans_hosts = True

    def __init__(self, group: PlacementGroup, logging: logs.Settings) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self._group = group
        self._logging = logging
        self._started: list[Any] = []

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        self._started.append(actor := _actor_in(self._group, invitation.rank))

        async def wait() -> str | None:
            try:
                await actor.follow.remote(invitation, self._logging)
            except ray.exceptions.RayError as error:
                return f"ended ({str(error).strip().splitlines()[-1]})"
            return None

        return asyncio.ensure_future(wait())

    def kill(self) -> None:
        for actor in self._started:
            ray.kill(actor)


def bundle(threads: int, *, gpu: bool) -> dict[str, float]:
    """What one rank reserves."""
    return {"GPU": 1} if gpu else {"CPU": threads}


def reserve(address: str, ranks: int, each: dict[str, float]) -> PlacementGroup:
    """Room for all ranks, the first on this host. Ray frees it when this process ends."""
    try:
        ray.init(address, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises several kinds
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from error
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    bundles = [each | here, *[each] * (ranks - 1)]
    group: PlacementGroup = ray.util.placement_group(bundles, strategy="PACK")
    if not group.wait(5):
        log.warning("waiting for Ray to find room for %d ranks of %s", ranks, each)
    if not group.wait(_PLACEMENT_S):
        raise SetupError(
            f"within {_PLACEMENT_S} s Ray found no room for {ranks} ranks of {each}, one of them "
            "on this host, which must be a node of the cluster"
        )
    if "GPU" in each:  # only an actor can learn which one is ours
        gpus: str = ray.get(_actor_in(group, 0).visible_gpus.remote())
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    return group


def _actor_in(group: PlacementGroup, index: int) -> Any:
    needs = group.bundle_specs[index]
    actor: Any = ray.remote(_Rank)
    return actor.options(
        num_cpus=needs.get("CPU", 0),
        num_gpus=needs.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
    ).remote()
