"""What the chart tells its pods. These only render it."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import typer

from kvbaton_cli.commands.flags import WorkerFlags
from kvbaton_cli.commands.model_flags import parse_extra_model
from kvbaton_cli.main import build_app
from kvbaton_router.store.settings import DAY_S, StoreSettings
from tests.cluster.release import CHART, pod_of, render
from tests.support.http_server import serving

pytestmark = pytest.mark.core

WORKERS = ("prefill", "decode")


def environment(objects, role):
    (container,) = pod_of(objects, role)["containers"]
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def volumes_at(objects, role, path):
    pod = pod_of(objects, role)
    mounts = pod["containers"][0]["volumeMounts"]
    names = [each["name"] for each in mounts if each["mountPath"].rstrip("/") == path]
    assert len({each["name"] for each in pod["volumes"]}) == len(pod["volumes"])
    return [each for each in pod["volumes"] if each["name"] in names]


@pytest.mark.parametrize(
    ("names", "expected"),
    [("a: b", "a: b"), (["llama", "gpt 4"], "llama\ngpt 4"), ("", None), ([], None)],
)
def test_routers_and_workers_get_the_same_served_names(names, expected):
    objects = render({"model": {"servedName": names}})
    for role in ("router", *WORKERS):
        assert environment(objects, role).get("KVBATON_SERVED_MODEL_NAME") == expected


def test_each_models_config_overrides_reach_its_workers_and_the_routers():
    first = {"max_position_embeddings": 1_000_000, "rope_scaling": {"factor": 2.5}}
    second = {"model": {"name": "b", "hfOverrides": {"tie_word_embeddings": False}}}
    others = {"two": second, "three": {"model": {"name": "c"}}}
    objects = render({"model": {"hfOverrides": first}, "extraModels": others})
    for role in ("router", *WORKERS):
        told = environment(objects, role)["KVBATON_HF_OVERRIDES"]
        assert told == json.dumps(first, separators=(",", ":"))
    told = environment(objects, "two-decode")["KVBATON_HF_OVERRIDES"]
    assert json.loads(told) == second["model"]["hfOverrides"]
    assert "KVBATON_HF_OVERRIDES" not in environment(objects, "three-decode")
    flag = pod_of(objects, "router")["containers"][0]["args"][-1].removeprefix("--extra-models=")
    assert json.loads(parse_extra_model(flag).hf_overrides) == second["model"]["hfOverrides"]


def test_origins_and_keep_alive_reach_the_routers_only_when_set():
    origins = ["https://a.example", "*"]
    env = environment(
        render({"allowedOrigins": origins, "router": {"keepAliveSeconds": 1_000_000}}), "router"
    )
    assert env["KVBATON_ALLOWED_ORIGINS"] == "https://a.example\n*"
    assert env["KVBATON_TIMEOUT_KEEP_ALIVE"] == "1000000"
    # With --reuse-values, the values of an older chart lack the newer ones.
    for unset in ({}, {"allowedOrigins": None}):
        names = environment(render(unset), "router").keys()
        assert not names & {"KVBATON_ALLOWED_ORIGINS", "KVBATON_TIMEOUT_KEEP_ALIVE"}


def store_variables(objects, role="router"):
    return {name: value for name, value in environment(objects, role).items() if "STORE" in name}


def test_only_the_routers_get_the_store_and_only_when_a_secret_names_it():
    limits = {"retentionDays": 0.5, "maxResponseMiB": 8, "maxTenantMiB": 2_000_000}
    objects = render({"store": {"existingSecret": "123", "key": "uri", **limits}})
    assert store_variables(objects) == {
        "KVBATON_STORE": {"secretKeyRef": {"name": "123", "key": "uri"}},
        "KVBATON_STORE_RETENTION_DAYS": "0.5",
        "KVBATON_STORE_MAX_RESPONSE_MIB": "8",
        "KVBATON_STORE_MAX_TENANT_MIB": "2000000",
    }
    for role in (*WORKERS, "controller"):
        assert store_variables(objects, role) == {}
    for unset in ({}, {"store": None}, {"store": limits}):
        assert store_variables(render(unset)) == {}


def test_the_stores_defaults_are_the_routers_own():
    told = store_variables(render({"store": {"existingSecret": "db"}}))
    assert told.pop("KVBATON_STORE")["secretKeyRef"]["key"] == "url"
    assert told == {
        "KVBATON_STORE_RETENTION_DAYS": f"{StoreSettings.retention_s / DAY_S:g}",
        "KVBATON_STORE_MAX_RESPONSE_MIB": str(StoreSettings.max_response_bytes >> 20),
    }


@pytest.mark.parametrize(
    "store", [{"url": "postgresql://db"}, {"retentionDays": 0}, {"maxResponseMiB": 257}]
)
def test_a_store_value_that_a_router_would_not_take_is_refused(store):
    with pytest.raises(AssertionError, match=next(iter(store))):
        render({"store": store})


CACHE_FLAGS = ("kv_host_gib", "kv_offload_dir", "kv_offload_gib", "prefix_fetch", "audit_rate")
EVERY_ROLE = {"mixed": {"replicas": 1}, "extraModels": {"two": {"model": {"name": "b"}}}}
EVERY_WORKER = [prefix + role for prefix in ("", "two-") for role in (*WORKERS, "mixed")]


def cache_flags(objects, role):
    """The flags of tiers and audits that a pod's command reads from its variables."""
    (container,) = pod_of(objects, role)["containers"]
    command = typer.main.get_command(build_app()).commands[container["args"][0]]
    variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    with mock.patch.dict(os.environ, variables):
        parsed = command.make_context(command.name, container["args"][1:]).params
    told = (flag.name for flag in command.params if flag.envvar in variables)
    return {name: parsed[name] for name in told if name in CACHE_FLAGS}


@pytest.mark.parametrize(
    "source",
    [
        {"persistentVolumeClaim": {"claimName": "kv"}},
        {"emptyDir": {}},
        {"ephemeral": {"volumeClaimTemplate": {"spec": {"accessModes": ["ReadWriteOnce"]}}}},
    ],
)
def test_the_tiers_reach_the_workers_of_every_role_and_model(source):
    tiers = {"hostGiB": 1.5, "disk": {"volume": source, "sizeGiB": 2_000_000}}
    objects = render(EVERY_ROLE | {"prefixCache": tiers})
    expected = {"kv_host_gib": 1.5, "kv_offload_dir": "/kv-offload", "kv_offload_gib": 2_000_000}
    for role in EVERY_WORKER:
        assert cache_flags(objects, role) == expected
        assert volumes_at(objects, role, "/kv-offload") == [{"name": "kvbaton-kv-offload"} | source]
    without = render(EVERY_ROLE)
    for role in ("router", "controller"):
        assert pod_of(objects, role) == pod_of(without, role)


def test_audits_and_fetching_are_set_on_the_routers_and_replace_no_worker():
    objects = render(EVERY_ROLE, "--set=audits.rate=0.01,prefixCache.fetchFromPeers=false")
    assert cache_flags(objects, "router") == {"audit_rate": 0.01, "prefix_fetch": False}
    without = render(EVERY_ROLE)
    for role in EVERY_WORKER:
        assert pod_of(objects, role) == pod_of(without, role)


def test_pods_hear_of_no_tier_or_audit_unless_one_is_set():
    size_alone = {"prefixCache": {"disk": {"sizeGiB": 1}}}
    for unset in ({}, {"prefixCache": None, "audits": None}, size_alone):
        objects = render(unset)
        for role in ("router", *WORKERS):
            assert cache_flags(objects, role) == {}
            assert volumes_at(objects, role, "/kv-offload") == []


@pytest.mark.parametrize(("size", "expected"), [("0.5", 0.5), ("null", WorkerFlags.kv_offload_gib)])
def test_the_disks_size_may_be_a_fraction_or_left_out(size, expected):
    values = {"prefixCache": {"disk": {"volume": {"emptyDir": {}}}}}
    objects = render(values, f"--set=prefixCache.disk.sizeGiB={size}")
    assert cache_flags(objects, "decode")["kv_offload_gib"] == expected


def test_the_example_of_tiers_requests_memory_for_the_host_tier():
    files = [f"--values={CHART}/examples/{name}.yaml" for name in ("gpu-rdma", "cache-tiers")]
    without = render({}, files[0], "--set=mixed.replicas=1")
    objects = render({}, *files, "--set=mixed.replicas=1")

    def requested_gib(objects, role):
        (container,) = pod_of(objects, role)["containers"]
        return int(container["resources"]["requests"]["memory"].removesuffix("Gi"))

    for role in (*WORKERS, "mixed"):
        more_gib = requested_gib(objects, role) - requested_gib(without, role)
        assert more_gib == cache_flags(objects, role)["kv_host_gib"]


def test_workers_of_every_role_may_fetch_from_each_other_on_any_port():
    objects = render({"mixed": {"replicas": 1}})
    policy = objects["NetworkPolicy", "demo-kvbaton-workers"]["spec"]
    (on_any_port,) = (rule for rule in policy["ingress"] if "ports" not in rule)
    assert on_any_port["from"] == [{"podSelector": policy["podSelector"]}]
    for role in (*WORKERS, "mixed"):
        pod = objects["Deployment", f"demo-kvbaton-{role}"]["spec"]["template"]
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_a_worker_with_no_memory_limit_is_told_its_request():
    objects = render({"decode": {"resources": {"limits": {"memory": "8Gi"}}}})
    told = environment(objects, "prefill")["KVBATON_MEMORY_REQUEST"]
    assert told == {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1"}}
    assert "KVBATON_MEMORY_REQUEST" not in environment(objects, "decode")
    bare = render({"decode": {"resources": None}})
    assert "KVBATON_MEMORY_REQUEST" not in environment(bare, "decode")


def test_triton_compiles_into_a_volume_of_the_pods_own():
    objects = render({"model": {"cache": {"persistentVolumeClaim": {"claimName": "shared"}}}})
    for role in WORKERS:
        folder = environment(objects, role)["TRITON_CACHE_DIR"]
        (volume,) = volumes_at(objects, role, folder.rpartition("/")[0])
        assert "emptyDir" in volume


@pytest.mark.parametrize("path", ["/dev/shm", "/dev/shm/"])
def test_workers_get_shared_memory_unless_the_operator_mounts_some(path):
    own = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "9Gi"}}
    decode = {"ranks": 4, "volumes": [own], "volumeMounts": [{"name": "shm", "mountPath": path}]}
    objects = render({"prefill": {"ranks": 2}, "decode": decode})
    (given,) = volumes_at(objects, "prefill", "/dev/shm")
    assert given["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}
    assert volumes_at(objects, "decode", "/dev/shm") == [own]


def test_no_two_releases_share_a_dashboards_file_uid_or_title():
    names, boards = [], []
    for namespace, release in (("a", "b-c"), ("a-b", "c"), ("a", "c"), ("n" * 63, "r" * 53)):
        objects = render({}, f"--namespace={namespace}", name=release)
        (files,) = [each["data"] for (_, name), each in objects.items() if "-dashboards" in name]
        names += files
        for board in map(json.loads, files.values()):
            boards.append(board)
            opens_on = {v["name"]: v.get("current") for v in board["templating"]["list"]}
            assert opens_on["namespace"]["value"] == namespace
            assert opens_on["release"]["value"] == release
    uids, titles = ({board[key] for board in boards} for key in ("uid", "title"))
    assert len(set(names)) == len(uids) == len(titles) == 20
    assert max(map(len, uids)) <= 40  # Grafana's limit
    for board in boards:
        (link,) = board["links"]
        assert sum(set(link["tags"]) <= set(other["tags"]) for other in boards) == 5


class KeyedApi(BaseHTTPRequestHandler):
    """Takes one key. Like some proxies, it quotes a header that it refuses."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        given = self.headers.get("Authorization", "")
        chunk = {"choices": [{"index": 0, "text": "there was", "token_ids": [1] * 8}]}
        stream = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        known = given in ("", "Bearer secret-one")
        self.send_response(200 if known else 401)
        self.end_headers()
        self.wfile.write((stream if known else f"refused: {given}").encode())


@pytest.fixture(scope="module")
def helm_test():
    """Runs the program of the chart's test pod, with the given content of the key's Secret."""
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), KeyedApi)) as server:
        pod = render({"service": {"port": server.server_port}})["Pod", "demo-kvbaton-test"]
        program = pod["spec"]["containers"][0]["command"][-1].replace("demo-kvbaton", "127.0.0.1")
        yield lambda keys: subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | {"KVBATON_API_KEY": keys},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ("", 0),
        ("secret-one", 0),
        ("secret-one\n", 0),
        ("\r\n secret-one\r\nsecret-two\r\n", 0),
        ("secret-old\nsecret-two\n", 1),
    ],
)
def test_helm_test_sends_the_first_key_and_prints_none(helm_test, keys, status):
    done = helm_test(keys)
    assert done.returncode == status, done.stdout
    assert ("status 401" if status else "there was") in done.stdout
    assert "secret-" not in done.stdout
