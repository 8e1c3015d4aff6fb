"""Sets each role's Deployment to the size that it should have. A pod that goes is drained."""

import logging
import time
from collections import Counter
from collections.abc import Mapping

from kvbaton.protocol.lifecycle import Role
from kvbaton.replica.metrics import Labelled
from kvbaton_controller.cluster import Cluster
from kvbaton_controller.sizing import Scaling, Size, Sizer

log = logging.getLogger(__name__)


class Autoscaler:
    def __init__(self, cluster: Cluster, scaling: Scaling, deployments: Mapping[Role, str]) -> None:
        self.sizer = Sizer(scaling)
        self.roles = list(deployments)
        self._cluster = cluster
        self._deployments = deployments
        self._sizes: Mapping[Role, Size] = {}  # replaced, never changed: another thread reads it
        self._scalings = Counter(up=0, down=0)

    def scale(self, role: Role) -> None:
        scale = self._cluster.scale(self._deployments[role])
        size = self.sizer.size(role, current := scale.spec.replicas, time.monotonic())
        self._sizes = {**self._sizes, role: size}
        if size.replicas != current:
            self._cluster.set_scale(scale, size.replicas)
            direction = "up" if size.replicas > current else "down"
            self._scalings[direction] += 1
            message = f"from {current} to {size.replicas}: {size.reason}"
            log.info("scaled %s %s", role, message)
            self._cluster.tell(scale.subject, f"Scaled{direction.title()}", message, warning=False)

    def metrics(self, *, leads: bool) -> list[Labelled]:
        sizes = self._sizes.items() if leads else ()
        wanted, demand = {r: s.replicas for r, s in sizes}, {r: s.demand for r, s in sizes}
        return [
            Labelled("controller_scalings_total", "Changes of size.", "direction", self._scalings),
            Labelled("controller_wanted_replicas", "By the autoscaler.", "worker_role", wanted),
            Labelled("controller_demand_workers", "What demand needs.", "worker_role", demand),
        ]
