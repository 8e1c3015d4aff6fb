"""Autoscaling on the cluster, watched by a real Prometheus with the chart's own settings."""

import contextlib
import os
import re

import yaml

from tests.cluster.load import Load
from tests.cluster.release import VALUES, WORKER, Release, until
from tests.cluster.test_chart import render
from tests.support.prometheus import Prometheus

MONITORING = {"monitoring": {"podMonitor": {"enabled": True}, "alerts": {"enabled": True}}}


def watch(release, folder):
    """Does with the PodMonitor and the PrometheusRule what Prometheus's operator would."""
    objects = render(MONITORING, f"--namespace={release.namespace}", name=release.name)
    monitor = objects["PodMonitor", release.prefix]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    meta, labels = "__meta_kubernetes_", monitor["selector"]["matchLabels"].items()
    wanted = {f"pod_label_{re.sub('[./]', '_', name)}": value for name, value in labels}
    wanted["pod_container_port_name"] = endpoint["port"]
    steps = [{"action": "keep", "source_labels": [meta + k], "regex": v} for k, v in wanted.items()]
    copies = {f"{meta}namespace": "namespace", f"{meta}pod_name": "pod"}
    copies |= {each["sourceLabels"][0]: each["targetLabel"] for each in endpoint["relabelings"]}
    steps += [{"source_labels": [source], "target_label": to} for source, to in copies.items()]
    discovery = [{"role": "pod", "kubeconfig_file": os.environ["KUBECONFIG"]}]
    rules = folder / "rules.yaml"
    rules.write_text(yaml.safe_dump(objects["PrometheusRule", release.prefix]["spec"]))
    job = {"kubernetes_sd_configs": discovery, "relabel_configs": steps}
    return Prometheus(folder, job, 2, [str(rules)])


def test_both_roles_grow_under_load_and_shrink_after_it_with_no_stream_lost(release, tmp_path):
    scaled, small = Release("scaled", release.namespace), {"requests": {"cpu": "10m"}}
    worker = WORKER | {"resources": small, "autoscaling": {"enabled": True, "maxReplicas": 2}}
    quick = {"startupSeconds": 0, "windowSeconds": 20}
    values = {"model": VALUES["model"], "workers": {"args": ["--kv-cache-tokens=1536"]}}
    values |= {"router": VALUES["router"] | {"replicas": 1, "resources": small}}
    values |= {"controller": {"resources": small, "autoscaling": quick}}
    scaled.install(values | {"prefill": worker, "decode": worker})

    def sizes():
        return [scaled.replicas("prefill"), scaled.replicas("decode")]

    with contextlib.ExitStack() as stack:
        stack.callback(scaled.helm, "uninstall", "--wait")
        stack.callback(scaled.describe)
        prometheus = stack.enter_context(contextlib.closing(watch(scaled, tmp_path)))
        scaled.settle()
        assert sizes() == [1, 1]
        stack.callback((steady := Load(scaled, release.expected, streams=1)).finish)
        stack.callback((surge := Load(scaled, release.expected)).finish)
        stack.callback((prompts := Load.of_prompts(scaled)).finish)
        until(lambda: sizes() == [2, 2])
        until(lambda: len(scaled.admin().workers()) == 4)
        surge.assert_unchanged()
        prompts.assert_unchanged()
        until(lambda: sizes() == [1, 1])
        scaled.settle()
        steady.assert_unchanged()
        assert steady.growth["kv_transfer_bytes"] > 0
        assert steady.growth["failovers"] == 0
        events = scaled.kubectl("events", f"--for=deployment/{scaled.prefix}-prefill")
        assert re.search(r"(?s)ScaledUp.*from 1 to 2: prompts need.*ScaledDown", events)

        assert prometheus.value('kvbaton_controller_scalings_total{node="node1"}') >= 4
        # Whether a scrape falls into a worker's drain is chance, and no audit has a mismatch.
        may_be_empty = re.compile("kvbaton_drain_seconds|kvbaton_audit_mismatch_info")
        empty = prometheus.empty_panels(scaled.namespace, scaled.name)
        assert [query for query in empty if not may_be_empty.search(query)] == []
        (group,) = prometheus.get("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
