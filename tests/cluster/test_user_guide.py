"""The commands of docs/kubernetes.md, word for word, with the chart's default values."""

import json
import os
import re
import shutil
import subprocess

import httpx
import pytest

from tests.cluster.release import CHART, IMAGE, STATE, Release, claim, run, until

ROOT = CHART.parents[1]
# The node has no registry and no hub. It has the image that this Dockerfile gave, and the model.
DOCKER = f"""docker() {{
  [ "$1" = push ] || ctr --namespace=k8s.io images tag {IMAGE["repository"]}:{IMAGE["tag"]} "$3"
}}"""
MODEL_FROM_A_VOLUME = """cat >> demo.yaml <<END
  cache: {persistentVolumeClaim: {claimName: guide-cache}}
  hub: {offline: true}
END"""


def commands_under(heading):
    page = (ROOT / "docs/kubernetes.md").read_text()
    section = re.search(rf"^## {heading}\n(.*?)^##", page, re.M | re.S)[1]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


@pytest.fixture
def terminal(namespace, tmp_path):
    """Popen's arguments for a clone, whose kubectl context has a namespace of its own."""
    run("kubectl", "create", "namespace", "guide")
    run("kubectl", "label", "namespace", "guide", "pod-security.kubernetes.io/enforce=restricted")
    claim("guide", "guide-cache", STATE / "hub-cache")
    config = shutil.copy(os.environ["KUBECONFIG"], tmp_path)
    run(
        "kubectl",
        f"--kubeconfig={config}",
        "config",
        "set-context",
        "--current",
        "--namespace=guide",
    )
    for name in ("charts", ".git"):
        (tmp_path / name).symlink_to(ROOT / name)
    yield {"cwd": tmp_path, "env": os.environ | {"KUBECONFIG": config}, "text": True}
    Release("demo", "guide").describe()
    run("kubectl", "delete", "namespace", "guide")


def test_a_newcomer_can_install_ask_upgrade_roll_back_and_uninstall(terminal):
    release = Release("demo", "guide")
    build, write_values, install = commands_under("Install")
    forward, ask = commands_under("Send a request")
    registry = build.splitlines()[0]

    def enter(*commands):
        script = "\n".join([DOCKER, registry, *commands])
        return subprocess.check_output(["bash", "-e", "-c", script], **terminal)

    def images():
        release.settle()
        deployments = release.get("deployments")["items"]
        return {each["spec"]["template"]["spec"]["containers"][0]["image"] for each in deployments}

    def is_forwarded():
        try:
            return httpx.get("http://127.0.0.1:8000/ready").is_success
        except httpx.TransportError:
            return False

    status = enter(build, write_values, MODEL_FROM_A_VOLUME, install)
    assert len(re.findall(r"(?:prefill|decode) .*ready", status)) == 2, status
    with subprocess.Popen(forward.split(), **terminal) as forwarding:
        try:
            until(is_forwarded, 30)
            assert "Paris" in json.loads(enter(ask))["choices"][0]["message"]["content"]
        finally:
            forwarding.terminate()

    first_images = images()
    enter(*commands_under("Upgrade"))
    assert images().isdisjoint(first_images)
    enter(*commands_under("Roll back"))
    assert images() == first_images
    assert release.replicas("decode") == 2
    enter(*commands_under("Uninstall"))
    until(lambda: not release.pods(), 90)
