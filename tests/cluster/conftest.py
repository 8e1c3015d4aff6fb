"""These run only on the node of `make test-cluster`. They share one release, and leave it whole."""

import os
import shutil

import pytest

from kvbaton.checkpoint.files import Checkpoint
from tests.cluster.load import Load, undisturbed
from tests.cluster.release import STATE, VALUES, Release, claim, run
from tests.support.real_model import REAL_MODEL
from tests.support.releases import export

if "KVBATON_RIG_STATE" not in os.environ:
    collect_ignore_glob = ["*"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def namespace():
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    made = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "llm", "labels": labels}}
    run("kubectl", "apply", "--filename=-", stdin=made)
    snapshot = Checkpoint.find(REAL_MODEL).folder
    repository = snapshot.parents[1]
    shutil.copytree(snapshot, STATE / "models/smol", dirs_exist_ok=True)
    shutil.copytree(repository, STATE / "hub-cache/hub" / repository.name, dirs_exist_ok=True)
    claim("llm", "models", STATE / "models")
    claim("llm", "hub-cache", STATE / "hub-cache")
    return "llm"


@pytest.fixture(scope="session")
def released_chart(tmp_path_factory):
    """The chart of the first release, from git's history."""
    folder = tmp_path_factory.mktemp("released")
    export("0.1.0", folder, "charts")
    return folder / "charts/kvbaton"


@pytest.fixture(scope="session")
def installed(namespace):
    release = Release("demo", namespace)
    release.notes = release.install(VALUES)
    try:
        release.settle()
        release.expected = undisturbed(release.client)
    except BaseException:
        release.describe()
        raise
    return release


@pytest.fixture
def release(installed):
    installed.settle()
    yield installed
    installed.describe()  # pytest shows it only for a failure


@pytest.fixture
def load(release):
    started = Load(release, release.expected)
    yield started
    started.finish()
