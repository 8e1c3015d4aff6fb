"""The controller at work, and serving without it."""

import contextlib
import time

import pytest

from tests.cluster.release import VALUES, WORKER, Release, frozen, run, until
from tests.support.live import Stream, assert_same, post, request


def is_in_order(steps, *wanted):
    remaining = iter(steps)
    return all(step in remaining for step in wanted)


def assert_told(release, pod, *steps):
    """`Stopped` may come a pass of the controller after the pod has gone."""
    with contextlib.suppress(AssertionError):  # the assertion below shows what was told
        until(lambda: is_in_order(release.steps(pod), *steps), 10)
    told = release.steps(pod)
    assert is_in_order(told, *steps), told


def has_stopped(admin, pod):
    return not any(worker["address"].startswith(f"{pod.ip}:") for worker in admin.workers())


@contextlib.contextmanager
def cut_off_from_other_pods(pod, port):
    rule = ("FORWARD", "-p", "tcp", "-d", pod.ip, "--dport", port, "-j", "REJECT")
    run("iptables", "--insert", *rule)
    try:
        yield
    finally:
        run("iptables", "--delete", *rule)


def assert_drained(release, load, victim, *steps):
    release.wait_until_gone(victim)
    load.assert_unchanged()
    load.assert_kv_moved()
    assert (load.growth["migrations"] > 0, load.growth["failovers"]) == (True, 0)
    assert_told(release, victim, *steps)


@pytest.mark.core
def test_a_worker_that_never_gets_its_sigterm_is_drained(release, load):
    admin, victim = release.admin(), release.busy("decode")
    with frozen("kubelet"):
        release.kubectl("delete", "pod", victim.name, "--wait=false")
        until(lambda: has_stopped(admin, victim), 25)
    assert_drained(release, load, victim, "DrainOrdered", "Stopped")


def test_another_controller_ends_the_drain_that_a_killed_one_began(release, load):
    (leader,) = [pod for pod in release.pods("controller") if pod.metrics()["controller_leader"]]
    admin, victim = release.admin(), release.busy("decode")
    with frozen("kubelet"):
        with cut_off_from_other_pods(victim, 8011):
            release.kubectl("delete", "pod", victim.name, "--wait=false")
            until(lambda: "DrainOrdered" in release.steps(victim), 10)
            leader.signal("KILL")
        time.sleep(3)
        assert not has_stopped(admin, victim)
        until(lambda: has_stopped(admin, victim), 25)
    assert_drained(release, load, victim, "DrainOrdered", "Stopped")


def test_without_a_controller_a_deleted_pod_still_drains(release, load):
    release.scale("controller", 0)
    try:
        until(lambda: not release.pods("controller"))
        victim = release.busy("decode")
        release.kubectl("delete", "pod", victim.name, "--wait=false")
        assert_drained(release, load, victim)
    finally:
        release.scale("controller", 2)


def test_serving_and_the_controller_outlast_an_api_server_that_does_not_answer(release, load):
    def controllers():
        return {pod.name: pod.container["restartCount"] for pod in release.pods("controller")}

    before, decoders = controllers(), release.pods("decode")
    with frozen("kube-apiserver"):
        moved = sum(pod.metrics()["kv_transfers_total"] for pod in decoders)
        time.sleep(25)
        assert sum(pod.metrics()["kv_transfers_total"] for pod in decoders) > moved
    assert load.growth["controller_failed_passes"] > 0
    victim = release.busy("decode")
    release.kubectl("annotate", "pod", victim.name, "kvbaton.io/drain=true")
    assert_drained(release, load, victim, "Evicted", "Stopped")
    assert controllers() == before


def test_annotated_pods_go_one_at_a_time_within_their_budget(release, load):
    victims = release.pods("decode")
    release.busy("decode")
    release.kubectl("annotate", "pods", *(pod.name for pod in victims), "kvbaton.io/drain=true")
    for victim in victims:
        release.wait_until_gone(victim, 180)
    first, second = sorted(victims, key=lambda pod: "Waiting" in release.steps(pod))
    assert "Waiting" not in release.steps(first)
    assert_drained(release, load, second, "Leaving", "Waiting", "Evicted", "Stopped")


def test_a_wedged_worker_is_replaced(release, load):
    victim = release.busy("decode")
    victim.signal("STOP")
    release.wait_until_gone(victim, 60)
    load.assert_unchanged()
    load.assert_kv_moved(recomputed=True)
    assert load.growth["failovers"] > 0
    assert_told(release, victim, "Wedged", "Stopped")


def test_a_scale_down_takes_the_idle_pod_though_the_busy_one_is_newer(release):
    release.scale("decode", 3)
    release.settle()
    newest, clients = max(release.pods("decode"), key=lambda pod: pod.created), []
    while not newest.metrics()["sequences_running"]:
        assert len(clients) < 6
        clients.append(post(release, request(20, 8000, len(clients), stream=True)))
        time.sleep(2)
    with clients.pop():
        for client in clients:
            client.close()

        def costly():
            cost = "controller.kubernetes.io/pod-deletion-cost"
            return [pod.name for pod in release.pods("decode") if pod.annotations.get(cost) != "0"]

        until(lambda: costly() == [newest.name], 30)
        release.scale("decode", 2)
        release.settle()
    assert newest.name in [pod.name for pod in release.pods("decode")]


def steps_now(release):
    pods = release.pods("router", "prefill", "decode")
    return {pod.name: pod.annotations.get("kvbaton.io/step", "Serving") for pod in pods}


def test_a_cordon_of_the_only_node_is_heard_but_removes_nothing(release):
    before = steps_now(release)
    release.kubectl("cordon", "node1")
    try:
        until(lambda: steps_now(release) == dict.fromkeys(before, "Waiting"), 30)
        assert all(worker["leaving"] for worker in release.admin().workers())
    finally:
        release.kubectl("uncordon", "node1")
    until(lambda: steps_now(release) == dict.fromkeys(before, "Serving"), 30)


def test_a_node_that_is_about_to_end_keeps_only_what_it_takes_to_serve(release, load):
    before, taint = steps_now(release), "aws-node-termination-handler/spot-itn"
    release.busy("decode")
    release.kubectl("taint", "node", "node1", f"{taint}=1:NoSchedule")
    try:
        until(lambda: len(before.keys() & steps_now(release).keys()) == 2, 90)
        kept = [pod for pod in release.pods() if pod.name in before]
        assert sorted(pod.role == "router" for pod in kept) == [False, True]
        assert [release.steps(pod)[-1] for pod in kept] == ["Waiting"] * 2
    finally:
        release.kubectl("taint", "node", "node1", f"{taint}-")
    release.settle()
    release.busy("decode")
    load.assert_unchanged()
    load.assert_kv_moved()


def test_a_pod_that_obeys_no_order_is_killed_at_the_deadline(namespace):
    """In a release of its own. Its drain is short, but outlasts two passes over a frozen pod."""
    release, none = Release("hasty", namespace), {"replicas": 0}
    values = {"model": VALUES["model"], "router": none, "prefill": none, "decode": WORKER}
    release.install(values | {"drain": {"timeoutSeconds": 8}, "terminationGracePeriodSeconds": 40})
    try:
        release.settle()
        (victim,) = release.pods("decode")
        victim.signal("STOP")
        release.scale("decode", 0)
        until(lambda: "Killed" in release.steps(victim), 35)
        assert release.get("pod", victim.name)["metadata"]["deletionGracePeriodSeconds"] == 1
        release.wait_until_gone(victim, 45)  # a kubelet keeps to the period that it began with
        assert is_in_order(release.steps(victim), "DrainOrdered", "StopOrdered", "Killed")
    finally:
        release.describe()
        release.helm("uninstall", "--wait")


@pytest.mark.core
def test_a_pod_with_two_ranks_drains_and_each_rank_confirms(release):
    """In a release of its own, whose one worker has to finish its stream in place."""
    sharded, small = Release("sharded", release.namespace), {"requests": {"cpu": "10m"}}
    values = {"model": VALUES["model"], "workers": {"args": ["--kv-cache-tokens=1024"]}}
    values |= {"router": {"replicas": 1, "resources": small}, "controller": {"resources": small}}
    sharded.install(values | {"prefill": {"replicas": 0}, "decode": WORKER | {"ranks": 2}})
    try:
        sharded.settle()
        (victim,), body = sharded.pods("decode"), request(40, 150)
        assert len(sharded.admin().workers()[0]["rank_pids"]) == 2
        stream = Stream(sharded, body).reach(2)
        sharded.scale("decode", 0)
        log = sharded.kubectl("logs", "--follow", victim.name)
        assert_same(stream.result(), release.client.complete(body))
        assert "rank 1 has stopped cleanly" in log
        sharded.wait_until_gone(victim)
        assert_told(sharded, victim, "Draining", "Stopped")
        events = sharded.kubectl("events", f"--for=pod/{victim.name}")
        assert "rank 0 is draining, rank 1 is draining" in events
    finally:
        sharded.describe()
        sharded.helm("uninstall", "--wait")
