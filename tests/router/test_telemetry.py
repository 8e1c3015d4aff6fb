"""Timelines, verdicts and spans, from the real supervisor on virtual time."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton_cli.commands.flags import RouterFlags
from kvbaton_cli.commands.settings import traces_url
from kvbaton_router.telemetry import observer as module
from kvbaton_router.telemetry.spans import spans_of
from kvbaton_router.telemetry.timeline import ObservedRequest, TargetVerdict
from tests.sim.scenes import prompt
from tests.sim.world import World


class Watched:
    def __init__(self, monkeypatch, seed=0, jitter=0.0):
        self.world = world = World(seed, jitter=jitter)
        self.workers = [
            world.add_worker(role) for role in ("prefill", "decode", "decode", "decode")
        ]
        clock = SimpleNamespace(monotonic=lambda: world.now, time=lambda: world.now)
        monkeypatch.setattr(module, "time", clock)
        self.registry = CollectorRegistry()
        self.observer = module.Observer(self.registry, Targets())
        self.router = world.add_router(on_actions=self.observer.on_actions)
        world.connect()

    def submit(self, length, max_tokens):
        observed = ObservedRequest("id", "/", {}, self.world.now)
        seq = self.router.submit(prompt(length, len(self.router.submitted)), max_tokens=max_tokens)
        self.observer.follow(observed, [seq])
        return observed, seq

    def verdict(self, observed, ending):
        def counts():
            name = "kvbaton_request_targets_total"
            return {v: self.registry.get_sample_value(name, {"verdict": v}) for v in TargetVerdict}

        before = counts()
        self.observer.end(observed, ending)
        return next((v for v, count in counts().items() if count > before[v]), None)


@pytest.mark.parametrize("seed", range(60))
def test_under_any_faults_spans_follow_one_another_and_hold_every_token(monkeypatch, seed):
    watched = Watched(monkeypatch, seed, jitter=0.02)
    world, choose = watched.world, watched.world.random
    requests = [watched.submit(choose.randrange(1, 400), 60) for _ in range(8)]
    for worker in choose.sample(watched.workers, 3):
        fault = choose.choice([worker.kill, worker.drain, worker.freeze])
        world.after(choose.uniform(0, 2), fault)
    world.run_until(lambda: not watched.router.supervisor.sequences)
    for observed, seq in requests:
        spans = spans_of(observed.timelines[0], world.now)
        assert all(observed.arrived_at <= each.start <= each.end <= world.now for each in spans)
        in_turn = [each for each in spans if each.name != "transfer"]
        assert all(a.end <= b.start for a, b in pairwise(in_turn))
        assert sum(each.num_tokens for each in in_turn) == len(seq.output)
        assert all(each.name == "decode" or each.num_tokens <= 1 for each in in_turn)
        transfers = [each for each in spans if each.name == "transfer"]
        assert all(each.result and each.source not in (None, each.worker) for each in transfers)
        watched.observer.end(observed, "ok")
    assert not watched.observer._timelines


@pytest.mark.parametrize(
    ("frozen_at", "wait_s", "ending", "verdict"),
    [
        (None, 9, "ok", TargetVerdict.MET),
        (None, 0.5, "cancelled", TargetVerdict.MET),
        (None, 0.5, "a code of a later release", TargetVerdict.FAILED),
        (None, 0.5, "grammar_failed", None),
        (0, 1, "cancelled", None),
        (0, 6, "cancelled", TargetVerdict.FIRST_TOKEN_LATE),
        (5, 1, "cancelled", TargetVerdict.GAP_TOO_LONG),
    ],
)
def test_a_client_that_gives_up_waiting_is_a_miss(monkeypatch, frozen_at, wait_s, ending, verdict):
    watched = Watched(monkeypatch)
    observed, seq = watched.submit(20, 200)
    if frozen_at is not None:
        watched.world.run_until(lambda: len(seq.output) >= frozen_at)
        for worker in watched.workers:
            worker.freeze()
    watched.world.run_for(wait_s)
    assert watched.verdict(observed, ending) == verdict


def test_traces_are_off_unless_an_endpoint_is_set(monkeypatch):
    for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    assert traces_url(RouterFlags()) is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://a/")
    assert traces_url(RouterFlags()) == "http://a/v1/traces"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://b/own")
    assert traces_url(RouterFlags()) == "http://b/own"
    assert traces_url(RouterFlags(otlp_endpoint="http://c/v1/traces")) == "http://c/v1/traces"
    with pytest.raises(SetupError, match="HTTP URL"):
        traces_url(RouterFlags(otlp_endpoint="collector:4317"))
