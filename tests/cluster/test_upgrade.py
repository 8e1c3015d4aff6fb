"""Upgrades under load, and at last the uninstall."""

import contextlib
import threading
import time

import pytest

from kvbaton.errors import SetupError
from kvbaton_cli.tools.admin_client import AdminClient
from tests.cluster.load import Load, undisturbed
from tests.cluster.release import until
from tests.support.real_model import REAL_MODEL


def assert_all_replaced(release, change):
    old, load = release.pods(), Load(release, release.expected)
    try:
        change()
        release.settle()
        release.busy("prefill")
    finally:
        load.finish()
    load.assert_unchanged()
    load.assert_kv_moved()
    assert not {pod.name for pod in old} & {pod.name for pod in release.pods()}
    assert all("Leaving" in release.steps(pod) for pod in old if pod.role == "decode")


@pytest.mark.core
def test_an_upgrade_and_its_rollback_replace_every_pod_unnoticed(release):
    """The same model, now by its name from a cache volume."""
    token, cache = release.token(), {"persistentVolumeClaim": {"claimName": "hub-cache"}}
    model = {"name": REAL_MODEL, "cache": cache, "hub": {"offline": True}}
    assert_all_replaced(release, lambda: release.upgrade({"model": model, "logLevel": "warning"}))
    assert_all_replaced(release, lambda: release.helm("rollback"))
    assert release.token() == token


@contextlib.contextmanager
def watching(admin):
    sightings, done = [], threading.Event()

    def watch():
        while not done.wait(0.2):
            sightings.append(admin.workers())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sightings
    finally:
        done.set()
        thread.join()


def test_old_and_new_fingerprints_serve_side_by_side_and_exchange_no_kv(release, load):
    with watching(release.admin()) as sightings:
        release.upgrade({"workers": {"args": ["--kv-cache-tokens=8192", "--kv-dtype=bfloat16"]}})
        release.settle()
        release.busy("prefill")
        load.finish()
    release.expected, before = undisturbed(release.client), release.expected
    assert release.expected != before
    load.assert_unchanged(release.expected)
    load.assert_kv_moved()
    assert any(len({worker["fingerprint"] for worker in each}) == 2 for each in sightings)
    prints = {worker["id"]: worker["fingerprint"] for each in sightings for worker in each}
    pairs = {
        (worker["fingerprint"], prints[peer])
        for each in sightings
        for worker in each
        for peer in worker["transports"]
    }
    assert pairs == {(each, each) for each in prints.values()}
    assert load.growth["kv_transfer_failures"] == 0


def test_the_token_moves_to_a_secret_of_ones_own_and_is_rotated_with_no_restart(release, load):
    old, release.secret = release.token(), "own"
    release.kubectl("create", "secret", "generic", "own", f"--from-literal=token={old}")
    release.upgrade({"clusterToken": {"existingSecret": "own"}})
    release.settle()
    pods = release.pods()

    def set_tokens(*tokens):
        text = "\n".join(tokens)
        patch = {"stringData": {"token": text}}
        release.kubectl("patch", "secret", "own", "--patch-file=/dev/stdin", stdin=patch)

        def seen(pod):
            # A change to the pod makes the kubelet look now, and not within the minute.
            release.kubectl("annotate", "--overwrite", "pod", pod.name, f"nudge={time.time()}")
            return release.kubectl("exec", pod.name, "--", "cat", "/etc/kvbaton/token") == text

        for pod in release.pods():
            until(lambda pod=pod: seen(pod))

    set_tokens(old, "new")
    set_tokens("new")
    router = release.pods("router")[0]
    with pytest.raises(SetupError, match="cluster token"):
        AdminClient(router.ip, 8001, old).workers()
    assert [pod.container for pod in release.pods()] == [pod.container for pod in pods]
    release.kubectl("delete", "pod", release.pods("prefill")[0].name)
    release.settle()
    release.busy("prefill")
    load.assert_unchanged()
    load.assert_kv_moved()


@pytest.mark.core
def test_an_uninstall_finishes_the_streams_and_leaves_nothing(release, load):
    def streams_on(pod):
        with contextlib.suppress(SetupError):  # an idle one has already ended
            return pod.metrics()["router_sequences"]
        return 0

    routers = release.pods("router")
    release.busy("decode")
    load.stop()
    load.assert_kv_moved()
    release.helm("uninstall")
    assert sum(map(streams_on, routers)) > 0
    load.assert_unchanged()
    kinds = release.kubectl("api-resources", "--verbs=list", "--output=name").split()
    kinds = ",".join(kind for kind in kinds if not kind.startswith(("events", "componentstatus")))
    until(lambda: "demo" not in release.kubectl("get", kinds, "--output=name"), 90)
