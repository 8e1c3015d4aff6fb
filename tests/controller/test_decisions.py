from dataclasses import replace

import pytest

from kvbaton.protocol.lifecycle import Order, Report, State
from kvbaton_controller.decisions import Cause, Deadlines, Decider, Removal, Replica, Stage

DEADLINES = Deadlines(router_delay_s=5, drain_s=100, wedged_s=30)
SILENT = {"answered": False, "report": None, "ready": False}


def pod(name="a", *, ranks=("ready",), load=0, leaving=None, stalled=False, **fields):
    """Unless told otherwise it serves, and knows already whether it is leaving."""
    usual = {"address": "host:1", "started": True, "ready": True, "answered": True, "grace_s": 130}
    replica = Replica(name=name, uid=name, **usual | fields)
    leaving = replica.should_leave if leaving is None else leaving
    report = Report(list(map(State, ranks)), load, leaving, stalled)
    return replica if "report" in fields else replace(replica, report=report)


def decide(*replicas, now=0):
    """Always by a new controller: it must need no memory."""
    return Decider(DEADLINES).decide(replicas, now)


def stages(*replicas):
    return [decision.stage for decision in decide(*replicas)]


def test_a_serving_pod_is_left_alone():
    (decision,) = decide(pod())
    assert (decision.stage, decision.order, decision.removal) == (Stage.SERVING, None, None)


@pytest.mark.parametrize(
    ("now", "fields", "stage", "wanted", "removal"),
    [
        (0, {}, Stage.DRAIN_ORDERED, State.DRAINING, None),
        (50, SILENT, Stage.DRAIN_ORDERED, State.DRAINING, None),
        (50, {"ranks": ["draining", "ready"]}, Stage.DRAIN_ORDERED, State.DRAINING, None),
        (50, {"ranks": ["draining", "stopped"]}, Stage.DRAINING, None, None),
        (50, SILENT | {"stage": "Draining"}, Stage.DRAINING, None, None),
        (50, {"ranks": ["stopped", "stopped"]}, Stage.STOP_ORDERED, State.STOPPED, None),
        (100, {"ranks": ["draining"]}, Stage.STOP_ORDERED, State.STOPPED, None),
        (109, SILENT, Stage.STOP_ORDERED, State.STOPPED, None),
        (110, {"ranks": ["draining"]}, Stage.KILLED, None, Removal.KILL),
        (111, {"stage": "Killed", "grace_s": 1}, Stage.KILLED, None, None),
        (500, {"address": None}, Stage.STOPPED, None, None),
        (4, {"role": "router"}, Stage.LEAVING, None, None),
        (5, {"role": "router"}, Stage.DRAIN_ORDERED, State.DRAINING, None),
        (104, {"role": "router", "ranks": ["draining"]}, Stage.DRAINING, None, None),
    ],
)
def test_a_deleted_pod_is_ordered_until_every_rank_confirms(now, fields, stage, wanted, removal):
    (decision,) = decide(pod(deleted_at=0, **fields), now=now)
    assert (decision.stage, decision.removal) == (stage, removal)
    assert decision.order == (wanted and Order("a", wanted, leaving=True))


def test_no_drain_begins_until_all_that_will_go_are_marked():
    going = [pod("a", deleted_at=0), pod("b", cause=Cause.ANNOTATED), pod("d")]
    *decisions, old = decide(*going, pod("c", outdated=True, leaving=False))
    assert [(each.wanted, each.removal) for each in decisions] == [(None, None)] * 3
    assert old.order == Order("c", None, leaving=True)
    assert stages(*going, pod("c", outdated=True))[:2] == [Stage.DRAIN_ORDERED, Stage.EVICTED]


def test_a_rollback_takes_the_mark_off_again():
    (decision,) = decide(pod(leaving=True, stage="Leaving"))
    assert (decision.stage, decision.order) == (Stage.SERVING, Order("a", None, leaving=False))


def test_annotating_every_worker_leaves_one_serving():
    workers = [pod(name, cause=Cause.ANNOTATED) for name in "abc"]
    assert stages(*workers, pod("r", role="router"))[:3] == [Stage.EVICTED] * 2 + [Stage.WAITING]
    assert stages(workers[0], pod("replacement", ready=False))[0] is Stage.WAITING
    assert stages(workers[0], pod("replacement"))[0] is Stage.EVICTED
    assert stages(workers[0]) == [Stage.EVICTED]


@pytest.mark.parametrize(
    ("cause", "removal"), [(Cause.CORDONED, Removal.EVICT), (Cause.NODE_ENDING, Removal.DELETE)]
)
def test_the_last_pod_leaves_a_node_only_for_one_that_stays(cause, removal):
    here = [pod("a", cause=cause), pod("b", cause=cause)]
    first = Stage.EVICTED if cause is Cause.NODE_ENDING else Stage.WAITING
    assert stages(*here, pod("c", deleted_at=0))[:2] == [first, Stage.WAITING]
    assert (
        stages(here[0], pod("lost with its node", **SILENT | {"ready": True}))[0] is Stage.WAITING
    )
    assert [each.removal for each in decide(*here, pod("c"))] == [removal, removal, None]


def test_the_least_loaded_pod_is_the_cheapest_to_delete():
    pods = [pod(load=40), pod(load=3), pod(load=0), pod(load=40, cause=Cause.ANNOTATED)]
    costs = [int(decision.deletion_cost) for decision in decide(*pods)]
    assert costs == sorted(set(costs), reverse=True)


@pytest.mark.parametrize(
    ("fields", "peer", "replaced"),
    [
        (SILENT, {}, True),
        ({"stalled": True, "ready": False, "deleted_at": 0}, {}, True),
        (SILENT | {"deleted_at": 0}, {}, False),  # it may be finishing its streams
        ({"stalled": True, "ready": False}, SILENT, True),
        (SILENT, SILENT, False),  # the controller is the one that is cut off
        (SILENT | {"ready": True}, {}, False),  # the kubelet gets through
        (SILENT | {"started": False}, {}, False),  # it is loading
        (SILENT | {"answered": True}, {}, False),  # it has another token
        (SILENT | {"role": "router", "deleted_at": 0}, {}, False),
        ({"ranks": ["draining"], "ready": False}, {}, False),
    ],
)
def test_only_a_wedged_pod_is_replaced(fields, peer, replaced):
    decider, replicas = Decider(DEADLINES), [pod(**fields), pod("b", **peer)]
    removals = [decider.decide(replicas, now)[0].removal for now in (0, 29, 30)]
    assert removals == [None, None, Removal.KILL if replaced else None]


@pytest.mark.parametrize("sign_of_life", [{"ready": False}, SILENT | {"ready": True}])
def test_one_sign_of_life_restarts_the_count(sign_of_life):
    decider = Decider(DEADLINES)
    for now, fields in [(0, SILENT), (20, sign_of_life), (21, SILENT), (50, SILENT)]:
        assert decider.decide([pod(**fields), pod("b")], now)[0].removal is None


def test_another_models_worker_cannot_take_a_pods_work():
    leaving = pod(cause=Cause.CORDONED, model="second")
    assert stages(leaving, pod("b"))[0] is Stage.WAITING
    assert stages(leaving, pod("b", model="second"))[0] is Stage.EVICTED
