"""A Helm release on the rig's cluster, as an operator handles it."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import yaml

from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.admin_client import AdminClient, scrape

CHART = Path(__file__).parents[2] / "charts/kvbaton"
STATE = Path(os.environ.get("KVBATON_RIG_STATE", ""))
NODE = "10.244.0.1"
IMAGE = {"repository": "localhost/kvbaton", "tag": "dev", "pullPolicy": "Never"}
ADMIN_PORTS = {"router": 8001, "prefill": 8011, "decode": 8011, "mixed": 8011, "controller": 8031}
WORKER = {"minReadySeconds": 3, "resources": {"requests": {"cpu": "150m"}}}  # DNS has no cache here
VALUES = {
    "model": {"name": "/models/smol", "volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "workers": {"args": ["--kv-cache-tokens=8192"]},
    "router": {"args": ["--placement=split"]},
    "prefill": WORKER,
    "decode": WORKER | {"replicas": 2},
    "controller": {"replicas": 2, "wedgedTimeoutSeconds": 15, "nodes": {"enabled": True}},
}


def run(*command, stdin=None):
    words = [str(word) for word in command]
    text = None if stdin is None else json.dumps(stdin, ensure_ascii=False)
    result = subprocess.run(words, input=text, capture_output=True, text=True)
    assert result.returncode == 0, f"{' '.join(words)}: {result.stdout}{result.stderr}"
    return result.stdout


def render(values=None, *flags, name="demo", chart=CHART):
    text = run("helm", "template", name, chart, "--values=-", *flags, stdin=values or {})
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each
    }


def accepted_by_the_api_server(objects):
    items = {"apiVersion": "v1", "kind": "List", "items": list(objects.values())}
    return run("kubectl", "apply", "--dry-run=server", "--filename=-", stdin=items)


def claim(namespace, name, folder):
    """The restricted profile forbids a hostPath in a pod, but not behind a claim."""
    run("chmod", "-R", "a+rwX", folder)
    size, shared = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    for kind, spec in {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": str(folder)}},
        "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": name},
    }.items():
        made = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec | shared}
        run("kubectl", f"--namespace={namespace}", "apply", "--filename=-", stdin=made)


def pod_of(objects, role):
    return objects["Deployment", f"demo-kvbaton-{role}"]["spec"]["template"]["spec"]


def until(find, within_s=240):
    """Slowly, since each look costs the two cores a kubectl."""
    deadline = time.monotonic() + within_s
    while not (found := find()):
        assert time.monotonic() < deadline, f"still not so after {within_s} s"
        time.sleep(1)
    return found


@contextlib.contextmanager
def frozen(component):
    pid = int((STATE / f"{component}.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Pod:
    def __init__(self, raw):
        meta, status = raw["metadata"], raw["status"]
        self.name, self.created, self.ip = (
            meta["name"],
            meta["creationTimestamp"],
            status.get("podIP"),
        )
        self.role = meta["labels"].get("app.kubernetes.io/component")
        self.annotations = meta.get("annotations", {})
        self.deleted = "deletionTimestamp" in meta
        containers = {each["name"]: each for each in status.get("containerStatuses", [])}
        self.container = containers.get("kvbaton", {})
        self.ready = self.container.get("ready") and not self.deleted

    def metrics(self):
        return scrape(f"http://{self.ip}:{ADMIN_PORTS[self.role]}/metrics")

    def signal(self, name):
        """Behind Kubernetes' back."""
        task = self.container["containerID"].removeprefix("containerd://")
        run("ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={name}", task)


class Release:
    def __init__(self, name, namespace, prefix=None):
        self.name, self.namespace = name, namespace
        self.prefix = self.secret = prefix or f"{name}-kvbaton"

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def helm(self, verb, *arguments, stdin=None):
        return run(
            "helm", f"--namespace={self.namespace}", verb, self.name, *arguments, stdin=stdin
        )

    def install(self, values, *flags, chart=CHART):
        notes = self.helm("install", chart, "--values=-", *flags, stdin={"image": IMAGE, **values})
        self.client = CompletionsClient(self.get("service", self.prefix)["spec"]["clusterIP"], 8000)
        return notes

    def upgrade(self, values):
        self.helm("upgrade", CHART, "--reuse-values", "--values=-", stdin=values)

    def scale(self, role, replicas):
        self.kubectl("scale", f"deployment/{self.prefix}-{role}", f"--replicas={replicas}")

    def replicas(self, role):
        return self.get("deployment", f"{self.prefix}-{role}")["spec"]["replicas"]

    def pods(self, *roles):
        found = self.get("pods", f"--selector=app.kubernetes.io/instance={self.name}")["items"]
        return [pod for pod in map(Pod, found) if not roles or pod.role in roles]

    def steps(self, pod):
        """The reasons of the controller's Events, in order."""
        selector = f"--field-selector=involvedObject.name={pod.name},source=kvbaton-controller"
        events = self.get("events", selector)["items"]
        return [
            e["reason"] for e in sorted(events, key=lambda e: int(e["metadata"]["resourceVersion"]))
        ]

    def token(self):
        return base64.b64decode(self.get("secret", self.secret)["data"]["token"]).decode()

    def admin(self):
        router = next(pod for pod in self.pods("router") if pod.ready)
        return AdminClient(router.ip, 8001, self.token().split()[0])

    def scrapes(self):
        return {pod.name: pod.metrics() for pod in self.pods() if pod.ready}

    def settle(self):
        """Until every Deployment has just its own pods, all ready."""

        def settled():
            found = self.get("deployments", f"--selector=app.kubernetes.io/instance={self.name}")
            wanted = [(each["spec"]["replicas"], each) for each in found["items"]]
            current = all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and each["status"].get("updatedReplicas", 0) == count
                and each["status"].get("availableReplicas", 0) == count
                for count, each in wanted
            )
            return current and [p.ready for p in self.pods()] == [True] * sum(n for n, _ in wanted)

        until(settled, 480)

    def busy(self, role):
        """A pod that has just had work; on decode, a stream new enough to outlast a kubectl."""
        sign = "kv_transfers_total" if role == "decode" else "computed_tokens_total"
        before = {pod: pod.metrics()[sign] for pod in self.pods(role)}
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            for pod, count in before.items():
                if pod.metrics()[sign] > count:
                    return pod
            time.sleep(0.1)
        raise AssertionError(f"no {role} pod is busy")

    def wait_until_gone(self, pod, within_s=90):
        """Far sooner than the grace period, so a pod that only SIGKILL would end fails this."""
        until(lambda: pod.name not in [each.name for each in self.pods()], within_s)

    def describe(self):
        print(self.kubectl("get", "pods,events", "--output=wide")[-8000:])
        for pod in self.pods():
            with contextlib.suppress(AssertionError):
                print(f"--- {pod.name}\n{self.kubectl('logs', pod.name, '--tail=25')}")
