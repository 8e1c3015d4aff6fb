"""Prometheus's own `promtool` runs the rules on made-up series, a sample each 30 s."""

import re
import subprocess

import pytest
import yaml

from tests.support.programs import program
from tests.support.prometheus import CHART

RULES = CHART / "alerts.yaml"
MET, LATE = (f'kvbaton_request_targets_total{{verdict="{v}"}}' for v in ("met", "first_token_late"))
RDMA, TCP = (f'kvbaton_kv_read_bytes_total{{transport="{name}"}}' for name in ("rdma", "tcp"))
UNAUTHORIZED = 'kvbaton_request_errors_total{cause="unauthorized"}'
ROUTER_START, NEW_ROUTER_START = (
    f'process_start_time_seconds{{role="router", pod="{pod}"}}' for pod in ("old", "new")
)
CONTROLLER_UP, LEADS, STANDBY_LEADS = (
    f'{name}{{role="controller", pod="{pod}"}}'
    for name, pod in (("up", "a"), *(("kvbaton_controller_leader", pod) for pod in "ab"))
)
MATCHED, SKIPPED = (f'kvbaton_audits_total{{result="{name}"}}' for name in ("match", "skipped"))
DISK_ERRORS = 'kvbaton_kv_offload_errors_total{cause="io"}'
AT_FAULT = "decode-1a2b3c4d (pod demo-2, node n2)"
KV_PATH = "prefill-9f8e7d6c (128 tokens cached, 64 from a peer), handoff to decode-1a2b3c4d"
MISMATCH = (
    f'kvbaton_audit_mismatch_info{{role="router", at_fault="{AT_FAULT}", kv_path="{KV_PATH}"}}'
)
# It has a few misses and wrong keys, long steps, a worker's restart, a rollout and an election.
HEALTHY = {
    MET: "0+100x80",
    LATE: "0+2x80",
    "kvbaton_stall_seconds": "0 0.2 3 0x77",
    "up": "1x10 0 0 0 1x66",
    "kvbaton_router_workers_ready": "2x10 0 0 2x67",
    "kvbaton_kv_transfers_total": "0+10x80",
    "kvbaton_kv_transfer_failures_total": "0x10 50x69",
    RDMA: "0+1000x80",
    TCP: "0x80",
    "kvbaton_rdma_expected": "1x80",
    "kvbaton_kv_blocks_quarantined": "0x10 40 40 0x67",
    "kvbaton_router_transfer_breakers_open": "0x10 1 1 0x67",
    "kvbaton_drain_seconds": "0x10 20 50 80 0x66",
    "kvbaton_router_fingerprints": "1x10 2x30 1x38",
    "kvbaton_router_config_faults": "0x10 1 1 0x67",
    "kvbaton_store_errors_total": "0x10 20 40x68",
    MATCHED: "0+2x80",
    SKIPPED: "0+1x80",
    DISK_ERRORS: "0x10 5 30 40x67",
    "process_start_time_seconds": "1000x10 2000x69",
    ROUTER_START: "1000x40 stale",
    NEW_ROUTER_START: "_x38 2000x41",
    "kvbaton_requests_total": "0+110x80",
    UNAUTHORIZED: "0+3x80",
    CONTROLLER_UP: "1x80",
    LEADS: "1x20 0x59",
    STANDBY_LEADS: "0x22 1x57",
}
ALSO_HEALTHY = {
    "idle": dict.fromkeys((MET, LATE, RDMA, "kvbaton_kv_transfers_total"), "7x80")
    | {"kvbaton_kv_transfer_failures_total": "0x80"},
    "one miss at night": {MET: "0x80", LATE: "0x10 1x69"},
    "a few wrong keys at night": dict.fromkeys((UNAUTHORIZED, "kvbaton_requests_total"), "0+1x80"),
    "no audits": dict.fromkeys((MATCHED, SKIPPED), "0x80"),
    "two skipped audits at night": {MATCHED: "0x80", SKIPPED: "0x10 1x10 2x58"},
    "no controller": dict.fromkeys((CONTROLLER_UP, LEADS, STANDBY_LEADS), "_x80"),
    "a cluster without RDMA": {TCP: "0+1000x80", "kvbaton_rdma_expected": "0x80"},
}
FAULTS = {
    "KvbatonNothingServes": {"kvbaton_router_workers_ready": "2x70 0x9"},
    "KvbatonTargetsMissed": {LATE: "0+10x80"},
    "KvbatonWorkerStalled": {"kvbaton_stall_seconds": "0x75 25 stale"},
    "KvbatonPodSilent": {"up": "1x70 0x9"},
    "KvbatonRecomputeReplacesTransfers": {"kvbaton_kv_transfer_failures_total": "0+5x80"},
    "KvbatonTransfersBlocked": {"kvbaton_router_transfer_breakers_open": "0x60 1x19"},
    "KvbatonKvOverTcp": {TCP: "0x70 0+1000x9"},
    "KvbatonQuarantineGrowing": {"kvbaton_kv_blocks_quarantined": "0x60 5+5x19"},
    "KvbatonDrainStuck": {"kvbaton_drain_seconds": "0x60 0+30x19"},
    "KvbatonMixedFingerprints": {"kvbaton_router_fingerprints": "1x10 2x69"},
    "KvbatonConfigRefused": {"kvbaton_router_config_faults": "0x60 1x19"},
    "KvbatonStoreFailing": {"kvbaton_store_errors_total": "0x60 0+30x19"},
    "KvbatonAuditMismatch": {MISMATCH: "_x70 1x9"},
    "KvbatonDiskTierFailing": {DISK_ERRORS: "0x50 0+1x29"},
    "KvbatonAuditsSkipped": {SKIPPED: "0+3x80"},
    "KvbatonRouterRestarting": {NEW_ROUTER_START: "_x38 2000x30 3000x10"},
    "KvbatonUnauthorizedRequests": {UNAUTHORIZED: "0x60 0+30x19"},
    "KvbatonControllerLeaderless": {STANDBY_LEADS: "0x22 1x40 0x16"},
}


def on_target(selector):
    """Adds the labels of a scrape's target, where the series does not give its own."""
    name, _, own = selector.rstrip("}").partition("{")
    labels = {
        "namespace": "llm",
        "release": "demo",
        "role": "decode",
        "pod": "demo-1",
        "node": "n1",
    }
    labels |= dict(re.findall(r'(\w+)="(.*?)"', own))
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def check(folder, changes, alerts, **more_tests):
    """Those alerts, and no others, fire within the 40 minutes."""
    series = [
        {"series": on_target(name), "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    fired = 'max by (alertname, release) (max_over_time(ALERTS{alertstate="firing"}[40m]))'
    expected = [
        {"labels": f'{{alertname="{name}", release="demo"}}', "value": 1} for name in alerts
    ]
    cases = [{"expr": fired, "eval_time": "40m", "exp_samples": expected}]
    tests = [{"interval": "30s", "input_series": series, "promql_expr_test": cases, **more_tests}]
    spec = {"rule_files": [str(RULES)], "evaluation_interval": "30s", "tests": tests}
    (path := folder / "test.yaml").write_text(yaml.safe_dump(spec))
    command = [program("promtool"), "test", "rules", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("alert", FAULTS)
def test_each_alert_fires_for_its_fault_alone(tmp_path, alert):
    check(tmp_path, FAULTS[alert], [alert])


def test_nothing_serves_once_the_routers_have_gone(tmp_path):
    check(tmp_path, {"kvbaton_router_workers_ready": "2x70 stale"}, ["KvbatonNothingServes"])


def test_nothing_serves_one_of_several_models(tmp_path):
    second = {'kvbaton_router_workers_ready{model="second"}': "2x70 0x9"}
    check(tmp_path, second, ["KvbatonNothingServes"])


def check_notification(folder, changes, name, labels, summary):
    """After the 40 minutes, that alert fires once, with those labels and that summary."""
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    (rule,) = (rule for rule in group["rules"] if rule["alert"] == name)
    alert = {
        "exp_labels": {"namespace": "llm", "release": "demo"} | labels | rule["labels"],
        "exp_annotations": rule["annotations"] | {"summary": summary},
    }
    case = {"eval_time": "40m", "alertname": name, "exp_alerts": [alert]}
    check(folder, changes, [name], alert_rule_test=[case])


def test_a_router_in_a_crash_loop_is_named_with_its_node(tmp_path):
    loop = {NEW_ROUTER_START: "_x50 2000 stale _x3 2150 stale _x8 2450 stale"}
    labels = {"pod": "new", "node": "n1"}
    summary = "The router new on n1 has restarted, which ended its open streams."
    check_notification(tmp_path, loop, "KvbatonRouterRestarting", labels, summary)


def test_a_mismatch_names_the_worker_and_the_path_though_its_router_has_gone(tmp_path):
    scraped_once = {MISMATCH.replace("{", '{model="large", '): "_x75 1 stale"}
    labels = {"model": "large", "at_fault": AT_FAULT, "kv_path": KV_PATH}
    summary = (
        f"An audit found wrong output from large. At fault: {AT_FAULT}. The KV's path: {KV_PATH}."
    )
    check_notification(tmp_path, scraped_once, "KvbatonAuditMismatch", labels, summary)


def test_a_failing_disk_is_named_with_its_pod_and_cause(tmp_path):
    name, labels = "KvbatonDiskTierFailing", {"pod": "demo-1", "node": "n1", "cause": "io"}
    summary = "The disk tier of demo-1 on n1 keeps failing, with the cause io."
    check_notification(tmp_path, FAULTS[name], name, labels, summary)


def test_one_models_audits_do_not_hide_that_anothers_are_skipped(tmp_path):
    audits = {MATCHED: "0+50x80", SKIPPED.replace("{", '{model="large", '): "0+1x80"}
    summary = "100% of audits of large are skipped, so wrong output may go unnoticed."
    check_notification(tmp_path, audits, "KvbatonAuditsSkipped", {"model": "large"}, summary)


def test_controllers_that_are_silent_have_no_leader(tmp_path):
    silent = {CONTROLLER_UP: "1x60 0x19", LEADS: "0x60 stale", STANDBY_LEADS: "1x60 stale"}
    check(tmp_path, silent, ["KvbatonControllerLeaderless", "KvbatonPodSilent"])


@pytest.mark.parametrize("case", ["busy", *ALSO_HEALTHY])
def test_a_healthy_system_is_quiet(tmp_path, case):
    check(tmp_path, ALSO_HEALTHY.get(case, {}), [])


def test_every_alert_has_a_fault_above_a_runbook_and_the_charts_placeholder():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(FAULTS)
    for rule in group["rules"]:
        assert rule["annotations"].keys() == {"summary", "runbook"}
        assert rule["expr"].count('{release=~".+"') == rule["expr"].count("{") > 0
