"""From the first release's image and chart to today's under load, and back."""

import contextlib
import json
import threading

import pytest

from kvbaton import __version__
from kvbaton.errors import SetupError
from tests.cluster.load import Load, undisturbed
from tests.cluster.release import CHART, IMAGE, VALUES, Release, run, until

RELEASED = "0.1.0"
# With no tag, as in the guide, each chart names the image of its own version.
RELEASED_VALUES = VALUES | {"image": IMAGE | {"tag": ""}}


@pytest.fixture(scope="module")
def released(namespace, released_chart):
    images = [f"{IMAGE['repository']}:{tag}" for tag in (IMAGE["tag"], __version__)]
    run("ctr", "--namespace=k8s.io", "images", "tag", *images)  # fails if a release has that tag
    small = {"resources": {"requests": {"cpu": "10m"}}}
    roles = ("router", "prefill", "decode", "controller")
    release = Release("old", namespace)
    values = RELEASED_VALUES | {role: VALUES[role] | small for role in roles}
    release.install(values, chart=released_chart)
    try:
        release.settle()
        release.expected = undisturbed(release.client)
        yield release
    finally:
        release.describe()
        release.helm("uninstall", "--wait")
        until(lambda: not release.pods(), 90)


@contextlib.contextmanager
def kv_paths(release):
    """Gives the pairs of versions between whose workers KV has moved. Routers may come and go."""
    versions, pairs, paths, done = {}, set(), set(), threading.Event()

    def watch():
        admin = release.admin()
        while not done.wait(0.3):
            try:
                workers = admin.workers()
            except SetupError:
                admin = release.admin()
                continue
            for worker in workers:
                versions[worker["id"]] = worker["version"]
                pairs.update((peer, worker["id"]) for peer in worker["transports"])

    (thread := threading.Thread(target=watch)).start()
    try:
        yield paths
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()
    paths.update((versions[a], versions[b]) for a, b in pairs if a in versions)


def under_load(release, change, version):
    """Gives the load, and whether KV moved between the two releases."""
    old_pods, load = {pod.name for pod in release.pods()}, Load(release, release.expected)
    try:
        with kv_paths(release) as paths:
            change()
            release.settle()
            release.busy("decode")
    finally:
        load.finish()
    assert not old_pods & {pod.name for pod in release.pods()}
    assert {pod.container["restartCount"] for pod in release.pods()} == {0}
    for pod in release.pods("router", "controller"):
        assert release.kubectl("exec", pod.name, "--", "kvbaton", "--version").strip() == version
    assert {worker["version"] for worker in release.admin().workers()} == {version}
    load.assert_kv_moved()
    assert load.growth["kv_transfer_failures"] == 0
    return load, any(source != destination for source, destination in paths)


def test_with_the_released_values_each_stream_finishes_on_its_own_release(released):
    """Today's default has other activations, and so another fingerprint."""
    token = released.token()

    def upgrade():
        values = run("helm", "--namespace", released.namespace, "get", "values", "old", "-o=json")
        released.helm("upgrade", CHART, "--values=-", stdin=json.loads(values))

    load, kv_crossed = under_load(released, upgrade, __version__)
    todays = undisturbed(released.client)
    assert todays != released.expected
    load.assert_unchanged(todays)
    assert not kv_crossed
    released.helm("test")

    load, kv_crossed = under_load(released, lambda: released.helm("rollback"), RELEASED)
    load.assert_unchanged(todays)
    assert not kv_crossed
    assert undisturbed(released.client) == released.expected
    assert released.token() == token


def test_with_the_released_arithmetic_streams_move_between_the_releases(released):
    def upgrade():
        released.upgrade({"model": {"activationDtype": "float32"}})

    load, kv_crossed = under_load(released, upgrade, __version__)
    load.assert_unchanged()
    assert kv_crossed

    load, kv_crossed = under_load(released, lambda: released.helm("rollback"), RELEASED)
    load.assert_unchanged()
    assert kv_crossed
