"""What operators add to the chart: names, labels, accounts, containers, objects and a way in."""

import shutil

import pytest

from tests.cluster.release import CHART, accepted_by_the_api_server, pod_of, render

pytestmark = pytest.mark.core

ROLES = ("router", "prefill", "decode", "mixed", "controller")
CUSTOM_KINDS = ("HTTPRoute", "InferencePool", "PodMonitor", "PrometheusRule")
EVERYTHING = {
    "ingress": {"enabled": True},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "edge", "namespace": "gateways"}]},
    "inferencePool": {"enabled": True, "endpointPickerRef": {"name": "picker"}},
    "serviceAccount": {"create": True},
    "mixed": {"replicas": 1},
    "extraModels": {"two": {"model": {"name": "team/second"}}},
    "monitoring": {"podMonitor": {"enabled": True}, "alerts": {"enabled": True}},
    "controller": {"nodes": {"enabled": True}},
    "clusterToken": {"existingSecret": "token"},
    "store": {"existingSecret": "database"},
}


def selectors(objects):
    specs = {key: each.get("spec", {}) for key, each in objects.items()}
    return {key: spec.get("selector") or spec.get("podSelector") for key, spec in specs.items()}


def selected_by(objects, labels):
    return {
        name
        for (kind, name), each in objects.items()
        if kind == "Deployment"
        and labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    }


def built_in(objects):
    return {key: each for key, each in objects.items() if key[0] not in CUSTOM_KINDS}


def test_the_defaults_keep_the_released_names_selectors_and_accounts(released_chart):
    before, now = render(chart=released_chart), render()
    # The workers' policy has since been widened to the workers of every model.
    changed = {key for key, old in selectors(before).items() if selectors(now)[key] != old}
    assert changed == {("NetworkPolicy", "demo-kvbaton-workers")}
    for role in ("router", "prefill", "decode", "controller"):
        accounts = [pod_of(each, role).get("serviceAccountName") for each in (before, now)]
        assert accounts[0] == accounts[1]


@pytest.mark.parametrize(
    "values",
    [
        {"clusterToken": {"existingSecret": "token"}},
        EVERYTHING,
        EVERYTHING | {"mixed": {"ranks": 2}},
        EVERYTHING
        | {"mixed": {"autoscaling": {"enabled": True}, "rollingUpdate": {"maxSurge": 2}}},
    ],
)
def test_the_released_defaults_render_as_todays_do(released_chart, tmp_path, values):
    """With --reuse-values, Helm puts the installed chart's defaults in the new one's place."""
    chart = shutil.copytree(CHART, tmp_path / "kvbaton")
    shutil.copy(released_chart / "values.yaml", chart)
    assert render(values, chart=chart) == render(values)


def test_common_labels_reach_every_object_and_pod_and_no_selector():
    extra = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}}
    values = EVERYTHING | {"extraObjects": [extra]}
    labels = {"team": "yes", "example.com/cost": "007"}
    objects = render(values | {"commonLabels": labels})
    accepted_by_the_api_server(built_in(objects))
    for key, each in objects.items():
        assert labels.items() <= each["metadata"]["labels"].items(), key
    assert selected_by(objects, labels) == selected_by(objects, {})
    assert selectors(objects) == selectors(render(values))


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"nameOverride": "llm"}, "demo-llm"),
        ({"nameOverride": "demo"}, "demo"),
        ({"nameOverride": "llm", "fullnameOverride": "chat"}, "chat"),
    ],
)
def test_a_name_override_reaches_every_name_and_reference(values, name):
    objects = render(EVERYTHING | values)
    accepted_by_the_api_server(built_in(objects))
    assert "demo-kvbaton" not in str(objects)
    assert "kvbaton-model" not in str(objects)
    assert {("Deployment", f"{name}-{role}") for role in ROLES} <= objects.keys()
    routers = objects["Service", name]["spec"]["selector"]
    assert routers["app.kubernetes.io/name"] == values["nameOverride"]
    assert selected_by(objects, routers) == {f"{name}-router"}


@pytest.mark.parametrize(
    ("account", "name", "is_made"),
    [
        ({}, None, False),
        ({"create": True}, "demo-kvbaton", True),
        ({"annotations": {"eks.amazonaws.com/role-arn": "arn:a"}}, "demo-kvbaton", True),
        ({"create": True, "name": "mine", "annotations": {"a": "b"}}, "mine", True),
        ({"name": "mine"}, "mine", False),
        ({"create": False, "name": "mine", "annotations": {"a": "b"}}, "mine", False),
    ],
)
def test_routers_and_workers_run_as_the_account_that_is_made_or_named(account, name, is_made):
    objects = render({"serviceAccount": account, "mixed": {"replicas": 1}})
    for role in ("router", "prefill", "decode", "mixed"):
        pod = pod_of(objects, role)
        assert (pod.get("serviceAccountName"), pod["automountServiceAccountToken"]) == (name, False)
    del objects["ServiceAccount", "demo-kvbaton-controller"]
    made = [each["metadata"] for (kind, _), each in objects.items() if kind == "ServiceAccount"]
    expected = [(name, account.get("annotations"))] if is_made else []
    assert [(each["name"], each.get("annotations")) for each in made] == expected


def test_the_controllers_rights_go_to_an_account_that_exists():
    controller = {"serviceAccount": {"create": False, "name": "mine"}, "nodes": {"enabled": True}}
    objects = render({"controller": controller})
    assert "ServiceAccount" not in {kind for kind, _ in objects}
    assert pod_of(objects, "controller")["serviceAccountName"] == "mine"
    bound = [each["subjects"][0]["name"] for each in objects.values() if "subjects" in each]
    assert bound == ["mine", "mine"]


def test_init_containers_and_sidecars_join_only_their_roles_pods():
    first, beside = ({"name": name, "image": "busybox"} for name in ("fetch", "envoy"))
    guests = {"initContainers": [first], "sidecars": [beside]}
    objects = render({"decode": guests, "controller": guests})
    accepted_by_the_api_server(objects)
    for role in ("decode", "controller"):
        pod = pod_of(objects, role)
        assert (pod["initContainers"], pod["containers"][1:]) == ([first], [beside])
    assert "busybox" not in str(pod_of(objects, "prefill")) + str(pod_of(objects, "router"))


def test_extra_objects_are_templates():
    name = '{{ include "kvbaton.fullname" . }}-a'
    data = {"long": "word " * 20 + "{{ .Release.Name }}", "kept": "{{`{{ $labels.pod }}`}}"}
    as_object = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
    as_text = """{{- range list "b" "c" }}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: {{ . }}}
spec: {hard: {pods: 10000000}}
{{- end }}"""
    objects = render({"extraObjects": [as_object, as_text, "{{ if false }}a{{ end }}"]})
    accepted_by_the_api_server(objects)
    expected = {"long": "word " * 20 + "demo", "kept": "{{ $labels.pod }}"}
    assert objects["ConfigMap", "demo-kvbaton-a"]["data"] == expected
    assert [objects["ResourceQuota", n]["spec"]["hard"]["pods"] for n in "bc"] == [10_000_000] * 2


def test_mixed_workers_are_workers_of_their_model():
    second = {"model": {"name": "b"}, "mixed": {"replicas": 0, "autoscaling": {"enabled": True}}}
    objects = render({"mixed": {"replicas": 3, "ranks": 2}, "extraModels": {"two": second}})
    accepted_by_the_api_server(objects)
    assert objects["Deployment", "demo-kvbaton-mixed"]["spec"]["replicas"] == 3
    command, *flags = pod_of(objects, "mixed")["containers"][0]["args"]
    assert (command, {"--role=mixed", "--decode-tp=2"} <= set(flags)) == ("decode", True)
    for prefix in ("demo-kvbaton", "demo-kvbaton-two"):
        workers = selected_by(objects, objects["Service", f"{prefix}-workers"]["spec"]["selector"])
        assert workers == {f"{prefix}-{role}" for role in ("prefill", "decode", "mixed")}
    controller = pod_of(objects, "controller")["containers"][0]["args"]
    assert "--autoscale=two/mixed:demo-kvbaton-two-mixed:1:8" in controller
    assert "demo-kvbaton-two-mixed" in str(objects["Role", "demo-kvbaton-controller"])
    assert ("Deployment", "demo-kvbaton-mixed") not in render()


def test_an_ingress_takes_hosts_in_either_form_and_needs_none():
    def rules(**ingress):
        made = render({"ingress": {"enabled": True, **ingress}})["Ingress", "demo-kvbaton"]
        accepted_by_the_api_server({"ingress": made})
        paths = {each.get("host"): each["http"]["paths"] for each in made["spec"]["rules"]}
        return made, {host: [each["path"] for each in paths[host]] for host in paths}

    _, bare = rules()
    assert list(bare) == [None]
    assert "/v1" in bare[None]
    assert not {"/", "/metrics"} & set(bare[None])

    timeout = "nginx.ingress.kubernetes.io/proxy-read-timeout"
    tls = [{"secretName": "tls", "hosts": ["*.example.com"]}]
    hosts = ["*.example.com", {"host": "b.example", "paths": [{"path": "/", "pathType": "Prefix"}]}]
    made, paths = rules(hosts=hosts, tls=tls, className="nginx", annotations={timeout: "60"})
    assert paths == {"*.example.com": bare[None], "b.example": ["/"]}
    assert (made["spec"]["tls"], made["spec"]["ingressClassName"]) == (tls, "nginx")
    annotations = made["metadata"]["annotations"]
    assert annotations[timeout] == "60"
    assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"


def test_a_route_outlasts_streams_and_sends_only_generation_to_the_pool():
    def rules(values):
        return render(values)["HTTPRoute", "demo-kvbaton"]["spec"]["rules"]

    backends = {
        match["path"]["value"]: (rule["backendRefs"][0]["kind"], rule["timeouts"]["request"])
        for rule in rules(EVERYTHING)
        for match in rule["matches"]
    }
    assert backends["/v1/chat/completions"] == backends["/v1/messages"] == ("InferencePool", "1h")
    assert backends["/v1"] == backends["/tokenize"] == ("Service", "1h")
    assert not {"/", "/metrics"} & backends.keys()
    own = {"matches": [{"path": {"value": "/llm"}}]}
    (rule,) = rules({"httpRoute": EVERYTHING["httpRoute"] | {"timeout": "", "rules": [own]}})
    assert rule == own | {"backendRefs": rule["backendRefs"]}
    assert (rule["backendRefs"][0]["name"], rule["backendRefs"][0]["port"]) == (
        "demo-kvbaton",
        8000,
    )


def test_the_pool_is_the_routers_api_ports():
    objects = render(EVERYTHING | {"service": {"port": 80}})
    pool = objects["InferencePool", "demo-kvbaton"]["spec"]
    assert selected_by(objects, pool["selector"]["matchLabels"]) == {"demo-kvbaton-router"}
    ports = pod_of(objects, "router")["containers"][0]["ports"]
    assert {"name": "api", "containerPort": pool["targetPorts"][0]["number"]} in ports
    serves_metrics = {"name": "KVBATON_METRICS_ON_API_PORT", "value": "true"}
    assert serves_metrics in pod_of(objects, "router")["containers"][0]["env"]
    assert serves_metrics["name"] not in str(render({"ingress": {"enabled": True}}))


def test_a_narrow_policy_still_admits_the_gateway_and_the_other_routers():
    policy = {"adminFrom": [], "apiFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}
    objects = render(EVERYTHING | {"networkPolicy": policy})
    peers = {"admin": [], "api": []}
    for rule in objects["NetworkPolicy", "demo-kvbaton-router"]["spec"]["ingress"]:
        peers[rule["ports"][0]["port"]] += rule["from"]
    admitted = [selected_by(objects, each["podSelector"]["matchLabels"]) for each in peers["admin"]]
    assert admitted == [{"demo-kvbaton-controller"}, {"demo-kvbaton-router"}]
    gateway = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateways"}},
        "podSelector": {"matchLabels": {"gateway.networking.k8s.io/gateway-name": "edge"}},
    }
    assert gateway in peers["api"]


def test_strings_that_yaml_would_fold_or_escape_are_templates_too():
    long = "The pod has had a long queue for more than ten minutes, so look: "
    name = '{{ include "kvbaton.fullname" . }}'
    data = {"folded": long + '{{ "{{ $value }}" }} requests', "escaped": f"🔥 {name} \n<", name: ""}
    made = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data}
    made |= {"others": [10_000_000, True, None, [], {}]}
    assert render({"extraObjects": [made]})["ConfigMap", "a"] == made | {
        "data": {
            "folded": long + "{{ $value }} requests",
            "escaped": "🔥 demo-kvbaton \n<",
            "demo-kvbaton": "",
        }
    }


def test_the_charts_defaults_leave_a_rule_of_ones_own_valid():
    redirect = {"filters": [{"type": "RequestRedirect", "requestRedirect": {"scheme": "https"}}]}
    slow = {"timeouts": {"backendRequest": "2h"}}
    route = EVERYTHING["httpRoute"] | {"rules": [redirect, slow]}
    first, second = render({"httpRoute": route})["HTTPRoute", "demo-kvbaton"]["spec"]["rules"]
    assert (first, second["timeouts"]) == (redirect, slow["timeouts"])
    assert second["backendRefs"][0]["name"] == "demo-kvbaton"


def test_a_volume_with_the_name_of_one_of_the_charts_is_refused():
    with pytest.raises(AssertionError, match="cannot have the name cache"):
        render({"router": {"volumes": [{"name": "cache", "emptyDir": {}}]}})
