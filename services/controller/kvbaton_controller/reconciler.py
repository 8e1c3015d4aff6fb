"""One pass of the controller: list the pods, ask each for its report, decide, and act."""

import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from http import HTTPStatus

from kvbaton.protocol.lifecycle import Order
from kvbaton_controller.admin_client import AdminClient
from kvbaton_controller.autoscaler import Autoscaler
from kvbaton_controller.cluster import Cluster, ClusterError
from kvbaton_controller.decisions import Cause, Decider, Decision, Replica, Stage
from kvbaton_controller.objects import (
    COST_ANNOTATION,
    STAGE_ANNOTATION,
    Node,
    Pod,
    Subject,
    outdated_sets,
    replica_of,
)
from kvbaton_controller.settings import ControllerSettings

log = logging.getLogger(__name__)

_FULL_PASS_PERIOD_S = 5.0


class Reconciler:
    """Carries out the `Decider`'s decisions, through the API server and the pods' admin ports.

    Every pass orders and removes pods. Every few seconds a full pass also does what is less urgent:
    it reads the ReplicaSets and nodes, writes deletion costs, and scales the Deployments.

    One thread at a time may call `run_once`. Others may read `stage_counts`.
    """

    def __init__(
        self, cluster: Cluster, settings: ControllerSettings, on_refusal: Callable[[], None]
    ) -> None:
        """`on_refusal` is called for each call that the API server refuses within a pass."""
        self.stage_counts = Counter(dict.fromkeys(Stage, 0))  # how often a pod has entered each
        self.autoscalers = {
            model: Autoscaler(cluster, scaled.scaling, scaled.deployments)
            for model, scaled in settings.scaled_models.items()
        }
        self._cluster = cluster
        self._settings = settings
        self._on_refusal = on_refusal
        self._admin_client = AdminClient(settings.cluster_tokens)
        self._decider = Decider(settings.deadlines)
        self._last_full_pass_at = float("-inf")
        self._outdated_sets: set[str] = set()  # their uids
        self._nodes: dict[str, Node] = {}  # by name
        self._not_yet_stopped: dict[str, Replica] = {}  # by uid, as of the last pass

    def run_once(self, may_act: Callable[[], bool]) -> None:
        """Runs one pass. Raises ClusterError if the pods cannot be listed or the API is down.

        It asks `may_act` before each action, since this controller can lose the election meanwhile.
        """
        pods = self._cluster.pods(self._settings.selector)
        is_full_pass = time.monotonic() - self._last_full_pass_at >= _FULL_PASS_PERIOD_S
        if is_full_pass:
            self._last_full_pass_at = time.monotonic()
            self._read_replica_sets()
            self._read_nodes(pods)
        replicas = self._ask_for_reports(pods)
        decisions = self._decider.decide(replicas, time.time())
        if may_act():
            orders = [(each.replica, each.order) for each in decisions if each.order]
            self._admin_client.send_orders(orders)
        for decision in decisions:
            if may_act():
                with self._tolerating_refusal():
                    self._carry_out(decision, write_cost=is_full_pass)
        self._report_gone(decisions)
        for model, autoscaler in self.autoscalers.items():
            own = [replica for replica in replicas if replica.model == model]
            autoscaler.sizer.observe(own, time.monotonic())
        if is_full_pass:  # after the costs are written, so that a scale-down takes the least loaded
            self._autoscale(may_act)

    def _read_replica_sets(self) -> None:
        with self._tolerating_refusal():
            self._outdated_sets = outdated_sets(self._cluster.replica_sets(self._settings.selector))

    def _read_nodes(self, pods: list[Pod]) -> None:
        self._nodes = {}
        if not self._settings.watch_nodes:
            return
        for name in {pod.spec.node_name for pod in pods if pod.spec.node_name}:
            with self._tolerating_refusal():
                self._nodes[name] = self._cluster.node(name)

    def _ask_for_reports(self, pods: list[Pod]) -> list[Replica]:
        """An order that wants nothing only asks for the report."""
        replicas = [replica_of(pod, self._outdated_sets, self._node_cause(pod)) for pod in pods]
        return self._admin_client.send_orders((each, Order(each.uid)) for each in replicas)

    def _node_cause(self, pod: Pod) -> Cause | None:
        node = self._nodes.get(pod.spec.node_name)
        return node.eviction_cause(pod, self._settings.termination_taints) if node else None

    def _carry_out(self, decision: Decision, *, write_cost: bool) -> None:
        replica = decision.replica
        try:
            if decision.removal:
                self._cluster.remove(replica, decision.removal)
        except ClusterError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            message = f"{decision.message}, but the disruption budget does not allow it yet"
            decision = dataclasses.replace(decision, stage=Stage.WAITING, message=message)
        annotations: dict[str, str | None] = {}
        if decision.stage != replica.stage:
            self._report_stage(replica, decision.stage, decision.message)
            annotations[STAGE_ANNOTATION] = str(decision.stage)
        if write_cost and decision.deletion_cost != replica.deletion_cost:
            annotations[COST_ANNOTATION] = decision.deletion_cost
        if annotations:
            self._cluster.annotate(replica, annotations)

    def _report_gone(self, decisions: list[Decision]) -> None:
        """Reports as stopped each pod that has vanished before a pass saw its container end."""
        present = {decision.replica.uid for decision in decisions}
        for uid in self._not_yet_stopped.keys() - present:
            self._report_stage(self._not_yet_stopped[uid], Stage.STOPPED, "the pod has gone")
        self._not_yet_stopped = {
            decision.replica.uid: decision.replica
            for decision in decisions
            if decision.stage is not Stage.STOPPED
        }

    def _report_stage(self, replica: Replica, stage: Stage, message: str) -> None:
        self.stage_counts[stage] += 1
        log.info("%s: %s: %s", replica.name, stage, message)
        warning = stage in (Stage.WAITING, Stage.KILLED, Stage.WEDGED)
        pod = Subject("v1", "Pod", replica.name, replica.uid)
        with self._tolerating_refusal():
            self._cluster.create_event(pod, stage, message, warning=warning)

    def _autoscale(self, may_act: Callable[[], bool]) -> None:
        for autoscaler in self.autoscalers.values():
            for role in autoscaler.roles:
                if may_act():
                    with self._tolerating_refusal(may_be_gone=False):
                        autoscaler.scale(role)

    @contextlib.contextmanager
    def _tolerating_refusal(self, *, may_be_gone: bool = True) -> Iterator[None]:
        """Logs a call that the API server refuses, so that it does not hold up the other pods.

        An API server that does not answer at all ends the pass.
        """
        try:
            yield
        except ClusterError as error:
            if not error.status:
                raise
            if may_be_gone and error.status == HTTPStatus.NOT_FOUND:
                return
            self._on_refusal()
            log.warning("%s", error)
