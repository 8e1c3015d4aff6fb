"""Audits of real workers, whose memory the tests corrupt."""

import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import wait_for
from tests.support.live import assert_clean, assert_same, request
from tests.support.pods import Pods


class AuditedFleet:
    """A prefill and a decode worker, so that no third worker can settle a dispute."""

    def __init__(self, pods, orders):
        self.orders = orders
        self.workers = {
            role: pods.worker(role, step_s=0, CORRUPT_BY=str(orders / role))
            for role in ("prefill", "decode")
        }
        self.router = pods.router(list(self.workers.values()), "--audit-rate=1")
        for worker in self.workers.values():  # each gives its known answer
            wait_for(lambda worker=worker: worker.metric("computed_tokens_total"))

    def corrupt(self, role, what):
        (self.orders / role).write_text(what)

    def audit(self, body):
        """Returns the reply, and what its audit found."""
        before = self.router.audits()
        reply = self.router.client.complete(body)
        wait_for(lambda: self.router.audits() != before)
        (found,) = self.router.audits() - before
        return reply, found

    def id_of(self, role):
        (worker,) = self.router.workers(role)
        return worker["id"]

    def last_report(self):
        def reports():
            return re.findall(r"audit mismatch.*", self.router.process.log())

        wait_for(lambda: len(reports()) == self.router.audits()["mismatch"])
        return reports()[-1]


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    with Pods(tiny) as pods:
        yield AuditedFleet(pods, tmp_path_factory.mktemp("orders"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": None},
        {"max_tokens": 1},
        {"temperature": 0, "logit_bias": {"7": 5}, "min_tokens": 3},
        {"temperature": 1.7, "top_k": 3, "n": 2},
        {"echo": True},
        {"allowed_token_ids": [5, 6, 7]},
        {"structured_outputs": {"regex": "[a-z]{12}"}, "ignore_eos": False},
    ],
    ids=str,
)
def test_a_sound_request_matches_and_its_reply_is_unchanged(fleet, plain, fields):
    body = request(70, 20) | fields
    reply, found = fleet.audit(body)
    assert found == "match"
    assert_same(reply, plain.client.complete(body))
    assert_clean(fleet.router)


def test_a_value_corrupted_in_a_handoff_is_traced_to_the_destination(fleet):
    prefill, decode = fleet.id_of("prefill"), fleet.id_of("decode")
    fleet.corrupt("decode", "handoff")
    assert fleet.audit(request(100, 8, seed=1))[1] == "mismatch"
    path = f"{prefill} (0 tokens cached), handoff to {decode}"
    assert f"at fault: {decode} " in fleet.last_report()
    assert path in fleet.last_report()
    metrics = httpx.get(f"{fleet.router.admin_url}/metrics").text
    families = {each.name: each for each in text_string_to_metric_families(metrics)}
    (shown,) = families["kvbaton_audit_mismatch_info"].samples
    assert (shown.labels["at_fault"].split()[0], shown.labels["kv_path"]) == (decode, path)
    wait_for(lambda: fleet.workers["decode"].metric("audit_faults") == 1)
    assert fleet.audit(request(100, 8, seed=1))[1] == "match"


def test_a_corrupted_cached_block_is_traced_to_its_worker_which_loses_its_cache(fleet):
    body = request(100, 8, seed=2)
    right, _ = fleet.audit(body)
    fleet.corrupt("prefill", "cache")
    wrong, found = fleet.audit(body)
    assert wrong.choices != right.choices
    assert found == "mismatch"
    assert f"at fault: {fleet.id_of('prefill')} " in fleet.last_report()
    assert "(96 tokens cached)" in fleet.last_report()
    wait_for(lambda: fleet.workers["prefill"].metric("audit_faults") == 1)
    again, found = fleet.audit(body)
    assert_same(again, right)
    assert (found, again.usage["prompt_tokens_details"]["cached_tokens"]) == ("match", 0)


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_corrupted_weight_is_traced_to_its_worker_which_is_drained_at_its_second_fault(
    fleet, role
):
    worker, worker_id = fleet.workers[role], fleet.id_of(role)
    fleet.corrupt(role, "weights")
    for num_faults in range(int(worker.metric("audit_faults")) + 1, 3):
        assert fleet.audit(request(100, 8, seed=10 * len(role) + num_faults))[1] == "mismatch"
        assert f"at fault: {worker_id} " in fleet.last_report()
        if num_faults == 1:
            wait_for(lambda: worker.metric("audit_faults") == 1)
    assert worker.exit_status() == 0
    worker.restart()
    fleet.router.wait_for_workers(2, gone=worker_id)
    wait_for(lambda: worker.metric("computed_tokens_total"))
    assert fleet.audit(request(100, 8, seed=3))[1] == "match"
