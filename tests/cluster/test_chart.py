"""The chart as `helm template` renders it, which is all that Argo CD does."""

import json
import re

import pytest
import yaml

from kvbaton_cli.commands.model_flags import parse_extra_model
from tests.cluster.release import CHART, accepted_by_the_api_server, pod_of, render, run
from tests.support.prometheus import dashboards
from tests.support.real_model import REAL_MODEL

pytestmark = pytest.mark.core


def test_two_renders_differ_at_most_in_the_generated_token():
    first, second = render(), render()
    assert [key for key in first if first[key] != second[key]] == [("Secret", "demo-kvbaton")]
    own = {"clusterToken": {"existingSecret": "mine"}}
    assert render(own) == render(own)
    assert "Secret" not in {kind for kind, _ in render(own)}


def test_the_parsers_reach_only_the_router():
    objects = render({"model": {"toolCallParser": "glm47", "reasoningParser": "glm45"}})
    (container,) = pod_of(objects, "router")["containers"]
    assert {"name": "KVBATON_TOOL_CALL_PARSER", "value": "glm47"} in container["env"]
    assert {"name": "KVBATON_REASONING_PARSER", "value": "glm45"} in container["env"]
    assert "PARSER" not in str(pod_of(objects, "decode")) + str(render())


def test_the_defaults_need_no_right_beyond_the_namespace():
    run("helm", "lint", "--strict", CHART)
    assert not [kind for kind, _ in render() if kind.startswith("Cluster")]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"terminationGracePeriodSeconds": 624}, "must be at least 625"),
        ({"drain": {"timeoutSeconds": 1_000_000}}, "must be at least 1000025"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"ranks": 0}}, "ranks"),
        ({"router": {"ranks": 2}}, "ranks"),
        ({"decode": {"keepAliveSeconds": 620}}, "keepAliveSeconds"),
        ({"router": {"keepAliveSeconds": 0}}, "keepAliveSeconds"),
        ({"allowedOrigins": "*"}, "allowedOrigins"),
        ({"model": {"servedName": ["a\nb"]}}, "servedName"),
        ({"router": {"autoscaling": {"minReplicas": 1, "maxReplicas": 1}}}, "autoscaling"),
        ({"decode": {"autoscaling": {"minReplicas": 9}}}, "exceeds maxReplicas"),
        ({"decode": {"autoscaling": {"enabled": True}}, "controller": {"enabled": False}}, "needs"),
        ({"targets": {"tokenGapSeconds": "soon"}}, "tokenGapSeconds"),
        ({"monitoring": {"alerts": {"enabled": True, "except": ["Typo"]}}}, "no alert Typo"),
        ({"controller": {"replicas": -1}}, "minimum"),
        ({"image": {"digest": "latest"}}, "digest"),
        ({"model": {"name": ""}}, "name"),
        ({"extraModels": {"Two": {"model": {"name": "a"}}}}, "Two"),
        ({"extraModels": {"two": {"model": {"name": "a", "volume": {}}}}}, "volume"),
        ({"extraModels": {"two": {"decode": {}}}}, "model"),
        (
            {
                "model": {"adapters": {"sql": "/a"}},
                "extraModels": {"two": {"model": {"name": "a", "adapters": {"sql": "/b"}}}},
            },
            "two models have an adapter named",
        ),
        ({"extraModels": {"two": {"model": {"name": REAL_MODEL}}}}, "two models are served as"),
        (
            {
                "model": {"servedName": ["a", "b: c"]},
                "extraModels": {"two": {"model": {"name": "d", "servedName": ["e", "b: c"]}}},
            },
            'two models are served as "b: c"',
        ),
        ({"workers": {"args": ["--tensor-parallel-size=2"]}}, "decode.ranks"),
        ({"prefill": {"args": ["--tensor_parallel_size", "2"]}}, "prefill.ranks"),
        ({"mixed": {"replicas": 1, "args": ["-tp", "2"]}}, "mixed.ranks"),
        ({"mixed": {"replica": 1}}, "replica"),
        ({"audits": {"rate": 1.5}}, "rate"),
        ({"audits": {"rate": "1%"}}, "rate"),
        ({"prefixCache": {"fetchFromPeers": "false"}}, "fetchFromPeers"),
        ({"prefixCache": {"hostGiB": "8Gi"}}, "hostGiB"),
        ({"prefixCache": {"disk": {"sizeGiB": 0}}}, "sizeGiB"),
        ({"prefixCache": {"disk": {"sizeGiB": "0.0"}}}, "sizeGiB"),
        ({"prefixCache": {"disk": {"emptyDir": {}}}}, "emptyDir"),
        ({"prefixCache": {"disk": {"volume": {"emptyDir": {}, "nfs": {}}}}}, "volume"),
        ({"fullnameOverride": "My_LLM"}, "fullnameOverride"),
        ({"commonLabels": {"app.kubernetes.io/component": "a"}}, "selects its pods"),
        ({"decode": {"sidecars": [{"name": "kvbaton"}]}}, "name kvbaton is taken"),
        ({"router": {"sidecars": [{"name": "a", "ports": [{"name": "admin"}]}]}}, "port admin"),
        (
            {"decode": {"initContainers": [{"name": "a", "ports": [{"containerPort": 8010}]}]}},
            "port control",
        ),
        ({"serviceAccount": {"name": "demo-kvbaton-controller"}}, "may delete pods"),
        ({"controller": {"serviceAccount": {"create": False}}}, "an existing account"),
        ({"ingress": {"hosts": [{"name": "a.example"}]}}, "hosts"),
        ({"httpRoute": {"enabled": True}}, "needs parentRefs"),
        ({"httpRoute": {"timeout": "1d"}}, "timeout"),
        ({"inferencePool": {"enabled": True}}, "needs endpointPickerRef.name"),
        ({"extraObjects": [{"kind": "Secret"}]}, "needs apiVersion, kind and metadata"),
        ({"extraObjects": ["a: [b"]}, "not an object in YAML"),
        ({"decode": {"disruptionBudget": {}}}, "disruptionBudget"),
        ({"workers": {"args": ["--drain-timeout", "9000"]}}, "drain.timeoutSeconds"),
        ({"decode": {"args": ["--shutdown_timeout=9000"]}}, "instead of --shutdown_timeout"),
        ({"decode": {"env": [{"name": "KVBATON_TENSOR_PARALLEL_SIZE"}]}}, "decode.ranks"),
        ({"router": {"env": [{"name": "KVBATON_DRAIN_TIMEOUT"}]}}, "drain.timeoutSeconds"),
    ],
)
def test_bad_values_are_refused_by_name(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error.*{cause}"):
        render(values)


def test_what_operators_set_reaches_the_pods():
    digest, name = "sha256:" + "a" * 64, 'a: "b" #c'
    decode = {
        "replicas": None,
        "args": ["--threads=3"],
        "env": [{"name": "HF_HOME", "value": "/elsewhere"}],
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "volumes": [{"name": "extra", "emptyDir": {}}],
    }
    hub = {"endpoint": "http://mirror.example", "existingSecret": "hf"}
    model = {"name": name, "revision": "1234567", "maxLen": 2_000_000, "hub": hub}
    objects = render({
        "image": {"digest": digest, "pullSecrets": ["pull"]},
        "model": model | {"activationDtype": "float32", "kvDtype": "fp8"},
        "apiKey": {"existingSecret": "key"},
        "decode": decode,
    })  # fmt: skip
    accepted_by_the_api_server(objects)
    pod = pod_of(objects, "decode")
    (container,) = pod["containers"]
    env = {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
    assert len(env) == len(container["env"])
    assert (env["KVBATON_MODEL"], env["KVBATON_REVISION"]) == (name, "1234567")
    assert (env["KVBATON_MAX_MODEL_LEN"], env["HF_HOME"]) == ("2000000", "/elsewhere")
    assert (env["KVBATON_ACTIVATION_DTYPE"], env["KVBATON_KV_DTYPE"]) == ("float32", "fp8")
    assert (env["HF_ENDPOINT"], env["HF_TOKEN"]["secretKeyRef"]["name"]) == tuple(hub.values())
    assert (container["image"], container["args"][-1]) == (f"kvbaton@{digest}", "--threads=3")
    assert (pod["tolerations"], pod["affinity"]) == (decode["tolerations"], decode["affinity"])
    assert (pod["imagePullSecrets"], pod["volumes"][-1]) == (
        [{"name": "pull"}],
        decode["volumes"][0],
    )
    assert "replicas" not in objects["Deployment", "demo-kvbaton-decode"]["spec"]
    assert "tolerations" not in pod_of(objects, "prefill")
    assert "KVBATON_API_KEY" in str(pod_of(objects, "router"))


def test_the_api_server_accepts_the_gpu_example_and_odd_names():
    objects = render({}, f"--values={CHART}/examples/gpu-rdma.yaml")
    accepted_by_the_api_server(objects)
    capabilities = pod_of(objects, "prefill")["containers"][0]["securityContext"]["capabilities"]
    assert capabilities == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    accepted_by_the_api_server(render(name="a" * 53))
    accepted_by_the_api_server(render(name="7b.llama"))


@pytest.mark.parametrize(("example", "ranks"), [("deepseek-v3-fp8", 8), ("gpt-oss-120b", 2)])
def test_the_examples_for_large_models_give_each_rank_a_gpu_and_whole_experts(example, ranks):
    files = (f"--values={CHART}/examples/{name}.yaml" for name in ("gpu-rdma", example))
    objects = render({}, *files, "--set=mixed.replicas=1")
    accepted_by_the_api_server(objects)
    for role, command in (("prefill", "prefill"), ("decode", "decode"), ("mixed", "decode")):
        (container,) = pod_of(objects, role)["containers"]
        wanted = {f"--{command}-tp={ranks}", "--enable-expert-parallel", "--require-rdma"}
        assert wanted <= set(container["args"])
        assert container["resources"]["limits"] == {"nvidia.com/gpu": ranks, "rdma/hca": 1}
    assert "--enable-expert-parallel" not in str(render())


def test_only_a_role_that_is_autoscaled_loses_its_replicas_to_the_controller():
    objects = render({"decode": {"autoscaling": {"enabled": True}}})
    accepted_by_the_api_server(objects)
    specs = [objects["Deployment", f"demo-kvbaton-{r}"]["spec"] for r in ("prefill", "decode")]
    assert ["replicas" in spec for spec in specs] == [True, False]
    (container,) = pod_of(objects, "controller")["containers"]
    assert "--autoscale=decode:demo-kvbaton-decode:1:8" in container["args"]
    assert str(objects["Role", "demo-kvbaton-controller"]).count("deployments/scale") == 1
    assert "deployments/scale" not in str(render())


def test_dashboards_and_alerts_are_shipped_whole():
    alerts = {"enabled": True, "except": ["KvbatonKvOverTcp"]}
    objects = render({"monitoring": {"alerts": alerts, "labels": {"team": "a"}}})
    shipped = objects["ConfigMap", "demo-kvbaton-dashboards"]
    assert shipped["metadata"]["labels"]["grafana_dashboard"] == "1"
    files = {name: json.loads(text) for name, text in shipped["data"].items()}
    assert len(files) == len(dashboards())
    for name, board in dashboards().items():
        (own,) = [each for file, each in files.items() if file.endswith(f".demo.{name}.json")]
        for variable in own["templating"]["list"]:
            if variable["name"] in ("namespace", "release"):
                del variable["current"]
        assert own == board | {key: own[key] for key in ("uid", "title", "tags", "links")}
    rules = objects["PrometheusRule", "demo-kvbaton"]
    assert rules["metadata"]["labels"]["team"] == "a"
    expressions = [rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]]
    assert ['release="demo"' in each and ".+" not in each for each in expressions] == [True] * 17


def test_a_tag_may_be_a_number():
    for tag in (0, 20250101, "0123"):
        (container,) = pod_of(render({"image": {"tag": tag}}), "router")["containers"]
        assert container["image"] == f"kvbaton:{tag}"


def test_the_reference_and_the_schema_name_the_same_values():
    schema = yaml.safe_load((CHART / "values.schema.json").read_text())

    def leaves(node, path=""):
        for step in node.get("$ref", "#").split("/")[1:]:
            node = (schema if step == "definitions" else node)[step]
        for name, inner in node.get("properties", {}).items():
            yield from leaves(inner, f"{path}.{name}") if inner else ()
        if "properties" not in node:
            yield path[1:]

    named = set()
    for row in re.findall(
        r"^\| (`.*?) \|", (CHART.parents[1] / "docs/values.md").read_text(), re.M
    ):
        first, *others = re.findall("`(.*?)`", row)
        named |= {first, *(first.rpartition(".")[0] + n if n[0] == "." else n for n in others)}
    shared = set(leaves(schema["definitions"]["role"]))
    copies = {f"{role}.{name}" for role in ("router", "controller") for name in shared}
    assert set(leaves(schema)) - copies - {"global"} | shared == named


SECOND = {
    "model": {"name": "team/second", "servedName": ["b", "c"], "adapters": {"x: y": "/models/x"}},
    "prefill": {"replicas": 0},
    "decode": {"autoscaling": {"enabled": True, "maxReplicas": 3}},
}


def test_another_model_gets_its_own_workers_and_changes_none_of_the_firsts():
    first = {"model": {"revision": "abc", "hub": {"offline": True}}, "decode": {"args": ["-x"]}}
    first["monitoring"] = {"podMonitor": {"enabled": True}}
    before, objects = render(first), render(first | {"extraModels": {"two": SECOND, "gone": None}})
    (endpoint,) = objects.pop(("PodMonitor", "demo-kvbaton"))["spec"]["podMetricsEndpoints"]
    accepted_by_the_api_server(objects)
    for name in ("demo-kvbaton-prefill", "demo-kvbaton-decode"):
        assert objects["Deployment", name] == before["Deployment", name]
    assert objects["Deployment", "demo-kvbaton-two-prefill"]["spec"]["replicas"] == 0
    (container,) = pod_of(objects, "two-decode")["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert (env["KVBATON_MODEL"], env["KVBATON_ENABLE_LORA"]) == ("team/second", "true")
    assert (env["HF_HUB_OFFLINE"], container["args"][-1]) == ("1", "-x")
    assert "KVBATON_REVISION" not in env

    deployments = [each["spec"] for (kind, _), each in objects.items() if kind == "Deployment"]
    all_labels = [each["template"]["metadata"]["labels"].items() for each in deployments]
    for deployment in deployments:
        wanted = deployment["selector"]["matchLabels"].items()
        assert sum(wanted <= labels for labels in all_labels) == 1
    for name in ("demo-kvbaton-workers", "demo-kvbaton-two-workers"):
        wanted = objects["Service", name]["spec"]["selector"].items()
        assert sum(wanted <= labels for labels in all_labels) == 2

    flag = pod_of(objects, "router")["containers"][0]["args"][-1].removeprefix("--extra-models=")
    second = parse_extra_model(flag)
    assert (second.served_model_name, second.workers) == ("b", [("demo-kvbaton-two-workers", 8010)])
    controller = pod_of(objects, "controller")["containers"][0]["args"]
    assert "--autoscale=two/decode:demo-kvbaton-two-decode:1:3" in controller
    assert "demo-kvbaton-two-decode" in str(objects["Role", "demo-kvbaton-controller"])
    adapters = objects["ConfigMap", "demo-kvbaton-adapters"]["data"]["adapters.yaml"]
    entry = {"name": "x: y", "path": "/models/x", "base_model_name": "b"}
    assert yaml.safe_load(adapters) == {"adapters": [entry]}
    assert [each["replacement"] for each in endpoint["relabelings"][3:]] == [REAL_MODEL, "b"]
    assert "model" not in str(before["PodMonitor", "demo-kvbaton"]["spec"]["podMetricsEndpoints"])
