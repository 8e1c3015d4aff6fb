"""What an operator meets first."""

import http.server
import re
import shlex

import httpx
import pytest

from tests.cluster.release import NODE, Release, run, until
from tests.support.http_server import serving


@pytest.mark.core
def test_helm_test_and_the_command_in_the_notes_work(release):
    assert "Succeeded" in release.helm("test")
    table = run(*shlex.split(re.search(r"kubectl .* kvbaton status", release.notes)[0]))
    assert re.search(r"^id +role +state .*running .*version +fingerprint +transport", table)
    assert re.search(r"^decode-\w+ +decode +ready .* [0-9a-f]{12} +tcp", table, re.MULTILINE)


@pytest.mark.core
def test_each_router_names_the_workers_pods_and_covers_the_other_router(release):
    routers, headers = release.pods("router"), {"Authorization": f"Bearer {release.token()}"}
    places = {(worker["pod"], worker["node"]) for worker in release.admin().workers()}
    assert places == {(pod.name, "node1") for pod in release.pods("prefill", "decode")}
    assert len(routers) == 2
    for router in routers:
        rows = httpx.get(f"http://{router.ip}:8001/admin/overview", headers=headers).json()[
            "routers"
        ]
        assert [row["fault"] for row in rows] == [None, None]
        assert {row["identity"]["pod"] for row in rows} == {pod.name for pod in routers}


@pytest.mark.core
def test_the_controller_can_read_no_secret_and_the_other_pods_have_no_credentials(release):
    account = f"--as=system:serviceaccount:{release.namespace}:{release.prefix}-controller"
    assert release.kubectl("auth", "can-i", "list", "pods", account) == "yes\n"
    for right in ("get secrets", "create pods", "list pods --namespace=default", "patch nodes"):
        with pytest.raises(AssertionError, match=": no"):
            release.kubectl("auth", "can-i", *right.split(), account)
    (prefill,) = release.pods("prefill")
    script = "id -u; ls /var/run/secrets 2>&1 || true"
    assert re.match(
        r"10001\n.*No such file", release.kubectl("exec", prefill.name, "--", "sh", "-c", script)
    )


@pytest.mark.core
def test_a_worker_knows_its_memory_request_and_has_shared_memory(release):
    (prefill,) = release.pods("prefill")
    script = "echo $KVBATON_MEMORY_REQUEST $LD_LIBRARY_PATH; stat --file-system -c '%b %S' /dev/shm"
    printed = release.kubectl("exec", prefill.name, "--", "sh", "-c", script)
    request, libraries, blocks, block_bytes = printed.split()
    assert (int(request), libraries) == (1536 << 20, "/usr/local/nvidia/lib64")
    assert int(blocks) * int(block_bytes) >= 1 << 30


class EmptyMirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(401 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


@pytest.fixture
def mirror():
    with serving(http.server.ThreadingHTTPServer((NODE, 0), EmptyMirror)) as server:
        yield f"http://{NODE}:{server.server_port}"


ERROR = '"level":"ERROR","logger":"kvbaton_cli.commands.services","message":"'  # pods log JSON


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("nothing", {}, ERROR + "unknown model nobody/nothing"),
        ("gated", {}, "it is gated; accept its terms on the hub and set HF_TOKEN"),
        (
            "nothing",
            {"clusterToken": {"existingSecret": "absent"}},
            ERROR + "the cluster token is missing",
        ),
    ],
)
def test_what_stops_a_pod_shows_in_its_status_and_log(namespace, mirror, name, values, message):
    release = Release("broken", namespace)
    model = {"name": f"nobody/{name}", "hub": {"endpoint": mirror}}
    few = {"router": {"replicas": 1}, "prefill": {"replicas": 0}, "controller": {"enabled": False}}
    release.install({"model": model, **few, **values})
    try:

        def failed():
            pods = release.pods()
            return len(pods) == 2 and all(message in str(pod.container) for pod in pods) and pods

        for pod in until(failed, 90):
            until(lambda pod=pod: message in release.kubectl("logs", pod.name), 30)
    finally:
        release.describe()
        release.helm("uninstall", "--wait")
    until(lambda: not release.pods(), 60)
