"""One pass: look at the pods, ask each for its report, decide, and act."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable

from kvbaton.protocol.lifecycle import Order
from kvbaton_controller.admin_client import AdminClient
from kvbaton_controller.autoscaler import Autoscaler
from kvbaton_controller.cluster import Cluster, ClusterError
from kvbaton_controller.decisions import Cause, Decider, Decision, Replica, Step
from kvbaton_controller.objects import COST, STEP, Node, Pod, Subject, outdated_sets, replica_of
from kvbaton_controller.settings import ControllerSettings

log = logging.getLogger(__name__)

_SURVEY_S = 5.0  # between looks at what changes seldom, and between writes of costs
_GONE, _OVER_BUDGET = 404, 429


class Reconciler:
    def __init__(self, cluster: Cluster, settings: ControllerSettings) -> None:
        self.steps = Counter(dict.fromkeys(Step, 0))
        self.on_refusal: Callable[[], None] = lambda: None
        self.autoscaler = Autoscaler(cluster, settings.scaling, settings.deployments)
        self._cluster = cluster
        self._settings = settings
        self._admin_client = AdminClient(settings.cluster_tokens)
        self._decider = Decider(settings.deadlines)
        self._surveyed_at = float("-inf")
        self._outdated: set[str] = set()
        self._nodes: dict[str, Node] = {}
        self._ending: dict[str, Replica] = {}  # by uid

    def run_once(self, leads: Callable[[], bool]) -> None:
        pods = self._cluster.pods(self._settings.selector)
        if surveying := time.monotonic() - self._surveyed_at >= _SURVEY_S:
            self._surveyed_at = time.monotonic()
            self._survey(pods)
        known = [replica_of(pod, self._outdated, self._cause_of(pod)) for pod in pods]
        replicas = self._admin_client.send_orders(
            (replica, Order(replica.uid)) for replica in known
        )
        decisions = self._decider.decide(replicas, time.time())
        if leads():
            self._admin_client.send_orders(
                (each.replica, each.order) for each in decisions if each.order
            )
        for decision in decisions:
            if leads():
                self._guard(self._carry_out, decision, surveying)
        self._see_off(decisions)
        self.autoscaler.sizer.observe(replicas, time.monotonic())
        # After the costs have been written, so that a shrink takes the least loaded.
        for role in self.autoscaler.roles:
            if surveying and leads():
                self._guard(self.autoscaler.scale, role, may_be_gone=False)

    def _survey(self, pods: list[Pod]) -> None:
        """Drains go on without these, so a failure is only logged."""

        def sets() -> None:
            self._outdated = outdated_sets(self._cluster.replica_sets(self._settings.selector))

        def node(name: str) -> None:
            self._nodes[name] = self._cluster.node(name)

        self._guard(sets)
        self._nodes = {}
        for name in {pod.spec.node_name for pod in pods if self._settings.watch_nodes} - {""}:
            self._guard(node, name)

    def _cause_of(self, pod: Pod) -> Cause | None:
        node = self._nodes.get(pod.spec.node_name)
        return node.cause(pod, self._settings.termination_taints) if node else None

    def _carry_out(self, decision: Decision, with_cost: bool) -> None:
        replica = decision.replica
        try:
            if decision.removal:
                self._cluster.remove(replica, decision.removal)
        except ClusterError as error:
            if error.status != _OVER_BUDGET:
                raise
            message = f"{decision.message}, but the disruption budget does not allow it yet"
            decision = dataclasses.replace(decision, step=Step.WAITING, message=message)
        changes: dict[str, str | None] = {}
        if decision.step != replica.step:
            self._tell(replica, decision.step, decision.message)
            changes[STEP] = str(decision.step)
        if with_cost and decision.cost != replica.cost:
            changes[COST] = decision.cost
        if changes:
            self._cluster.annotate(replica, changes)

    def _see_off(self, decisions: list[Decision]) -> None:
        """A pod often goes before a pass has seen its container end."""
        present = {each.replica.uid for each in decisions}
        for uid in self._ending.keys() - present:
            self._tell(self._ending[uid], Step.STOPPED, "the pod has gone")
        self._ending = {
            each.replica.uid: each.replica for each in decisions if each.step is not Step.STOPPED
        }

    def _tell(self, replica: Replica, step: Step, message: str) -> None:
        self.steps[step] += 1
        log.info("%s: %s: %s", replica.name, step, message)
        warning = step in (Step.WAITING, Step.KILLED, Step.WEDGED)
        pod = Subject("v1", "Pod", replica.name, replica.uid)
        self._guard(lambda: self._cluster.tell(pod, step, message, warning=warning))

    def _guard(
        self, action: Callable[..., None], *arguments: object, may_be_gone: bool = True
    ) -> None:
        """One refusal must not hold up the other pods. An API server that is down ends the pass."""
        try:
            action(*arguments)
        except ClusterError as error:
            if not error.status:
                raise
            if error.status != _GONE or not may_be_gone:
                self.on_refusal()
                log.warning("%s", error)
