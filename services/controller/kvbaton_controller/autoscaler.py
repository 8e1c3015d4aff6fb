"""Sets each role's Deployment to the size that it should have. A pod that goes is drained."""

import logging
import time
from collections import Counter
from collections.abc import Mapping

from kvbaton.protocol.lifecycle import Role
from kvbaton.replica.metrics import Labelled
from kvbaton_controller.cluster import Cluster
from kvbaton_controller.needs import Size
from kvbaton_controller.sizing import Scaling, Sizer

log = logging.getLogger(__name__)


class Autoscaler:
    """Applies a `Sizer`'s decisions to one model's Deployments, with Events and metrics.

    Only the reconciling thread may use it, except that any thread may call `metrics`.
    """

    def __init__(self, cluster: Cluster, scaling: Scaling, deployments: Mapping[Role, str]) -> None:
        self.sizer = Sizer(scaling)
        self.roles = list(deployments)
        self._cluster = cluster
        self._deployments = deployments
        self._sizes: Mapping[Role, Size] = {}  # replaced, never changed: another thread reads it
        self._scalings = Counter(up=0, down=0)

    def scale(self, role: Role) -> None:
        """Sets the replicas of the role's Deployment. Raises ClusterError."""
        scale = self._cluster.scale(self._deployments[role])
        current = scale.spec.replicas
        size = self.sizer.size(role, current, time.monotonic())
        self._sizes = {**self._sizes, role: size}
        if size.replicas == current:
            return
        self._cluster.set_scale(scale, size.replicas)
        direction = "up" if size.replicas > current else "down"
        self._scalings[direction] += 1
        message = f"from {current} to {size.replicas}: {size.reason}"
        log.info("scaled %s %s", self._deployments[role], message)
        reason = f"Scaled{direction.title()}"
        self._cluster.create_event(scale.subject, reason, message, warning=False)

    def metrics(self, *, is_leader: bool) -> list[Labelled]:
        sizes = self._sizes if is_leader else {}  # a former leader's would be stale
        wanted = {role: size.replicas for role, size in sizes.items()}
        demand = {role: size.demand for role, size in sizes.items()}
        return [
            Labelled("controller_scalings_total", "Changes of size.", "direction", self._scalings),
            Labelled("controller_wanted_replicas", "By the autoscaler.", "worker_role", wanted),
            Labelled("controller_demand_workers", "What demand needs.", "worker_role", demand),
        ]
