import contextlib
import copy
import dataclasses
import os
import random
import re
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.server import KVBATON, Server
from kvbaton.errors import SetupError
from kvbaton_cli.completions import Choice, Completion, CompletionsClient
from kvbaton_cli.tools.drill.command import choose_kinds, count_leaked_blocks, drill
from kvbaton_cli.tools.drill.conversations import Conversation, Turn, record_conversations
from kvbaton_cli.tools.drill.faults import FAULTS, Saboteur, order_faults
from kvbaton_cli.tools.drill.load import Load, Tally
from kvbaton_cli.tools.drill.report import Report
from tests.python_client.scripted import Answer, Scripted, refusal
from tests.support import releases
from tests.support.pods import Pods


def completion():
    choice = Choice([1, 2], [(-0.5, {"a": -0.5}), (-1.0, {"b": -0.25})], "ab", "length", [0.0, 3.0])
    return Completion({0: choice, 1: copy.deepcopy(choice)}, status=200)


def test_the_tally_tells_lost_changed_and_refused_streams_apart():
    tally, results = Tally(), [completion() for _ in range(6)]
    results[0].choices[0].times = [0.0, 9.0]
    results[1].choices[0].tokens[1] = 3
    results[2].choices[1].logprobs[1][1]["b"] = -0.2500001
    results[3].choices[1].finish_reason = None
    results[4].error = "gone"
    results[5].status = 503
    for result in results:
        tally.add(result, completion())
    assert (tally.streams, tally.changed, tally.refused) == (10, 2, 1)
    assert tally.lost == ["no finish reason", "gone", "gone"]
    assert max(tally.pauses_s) == 9


def test_a_stream_that_was_accepted_is_lost_and_not_refused():
    with Scripted() as server:
        server.script += [Answer([], "break"), refusal(503)]
        client = CompletionsClient("127.0.0.1", server.server_port, resume_within_s=1e-9)
        result = client.complete({})
    tally = Tally()
    tally.add(result, completion())
    assert (tally.refused, set(tally.lost)) == (0, {"refused with 503"})


def test_an_interrupted_drill_does_not_wait_for_its_router():
    with Scripted() as server:
        server.script += [Answer([], "break"), *50 * [refusal(503)], refusal(400)]
        client = CompletionsClient("127.0.0.1", server.server_port)
        load = Load([Conversation(client, [Turn({}, completion())])], num_clients=1, seed=0)
        with contextlib.suppress(KeyboardInterrupt), load.running(resume_within_s=600):
            while len(server.requests) < 2:
                time.sleep(0.01)
            raise KeyboardInterrupt
    assert server.script


@pytest.mark.parametrize(("result", "passes"), [("match", True), ("mismatch", False)])
def test_an_audits_mismatch_fails_the_drill(result, passes):
    report = Report([], Tally(streams=1), Counter({f"audits:{result}": 2}), num_leaked_blocks=0)
    assert report.has_passed == passes
    assert f" 2 {result}ed" in "\n".join(report.lines())


@pytest.mark.parametrize("num_leaked", [0, 3])
def test_the_blocks_of_audits_that_are_still_running_are_not_leaked(monkeypatch, num_leaked):
    monkeypatch.setattr("kvbaton_cli.tools.drill.command._SETTLE_S", 0.15)
    audited = Counter()

    def read():
        audited["computed_tokens"] = min(audited["computed_tokens"] + 1, 5)
        return audited

    def workers():
        return [{"kv_blocks_used": 40 if audited["computed_tokens"] < 5 else num_leaked}]

    fleet = SimpleNamespace(workers=workers, read=read)
    assert count_leaked_blocks(fleet, fleet) == num_leaked


def test_a_follow_up_that_exceeds_the_context_is_left_out():
    with Scripted() as server:
        server.script += [Answer([b"data: [DONE]\n\n"]), refusal(400)]
        client = CompletionsClient("127.0.0.1", server.server_port)
        (conversation,) = record_conversations([client], 1, 8, random.Random(0))
    assert (len(server.requests), len(conversation.turns)) == (2, 1)


def test_a_round_has_each_chosen_kind_once_in_an_order_that_the_seed_fixes():
    rounds = [order_faults(FAULTS, random.Random(seed)) for seed in (0, 0, 1)]
    assert rounds[0] == rounds[1] != rounds[2]
    assert set(rounds[0][:5]) == {"kill", "freeze", "pause", "terminate", "drain"}
    assert rounds[0][5:] == ["disconnect", "wave", "router", "router-and-worker"]
    assert order_faults(["wave", "kill", "wave"], random.Random(0)) == ["kill", "wave"]


@pytest.mark.parametrize(("kinds", "named"), [("kill, flood", "'flood'"), ("", "''")])
def test_an_unknown_kind_of_fault_is_named_before_anything_is_struck(kinds, named):
    with pytest.raises(SetupError, match=f"--fault-kinds has {named}, which is none of kill, "):
        drill(fault_kinds=kinds)


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--prefill=1", "--decode=3", "--threads=1") as started:
        yield started


def run_drill_for_output(server, *flags):
    ports = (f"--port={server.client.port}", f"--admin-port={server.admin_port}")
    command = [*KVBATON, "drill", *ports, "--tokens=150", "--clients=8", *flags]
    environment = os.environ | {"KVBATON_CLUSTER_TOKEN": server.token}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for line in ("streams lost      0", "streams changed   0", "blocks leaked     0"):
        assert line in run.stdout
    return run.stdout


def run_drill(server, *flags):
    """Returns the line of each fault."""
    return re.findall(r"^\d+/\d+: (.*)", run_drill_for_output(server, *flags), re.MULTILINE)


def pids(server):
    return {worker["id"]: worker["pid"] for worker in server.workers()}


def test_dropped_links_lose_no_stream_and_restart_no_worker(server):
    before, failovers = pids(server), server.total("failovers_total")
    faults = run_drill(server, "--fault-kinds=disconnect", "--faults=3")
    victims = [re.match(r"disconnect (\S+),", fault)[1] for fault in faults]
    assert len(victims) == 3
    for victim in victims:
        assert server.process.log().count(f"{victim} has joined") == 1 + victims.count(victim)
    assert pids(server) == before
    assert server.total("failovers_total") > failovers


def test_a_wave_kills_three_workers_of_four_and_loses_no_stream(server):
    before, failovers = pids(server), server.total("failovers_total")
    (fault,) = run_drill(server, "--fault-kinds=wave", "--faults=1")
    victims = re.match(r"wave of kills: (.*), which held", fault)[1].split(", ")
    after = pids(server)
    assert (len(victims), len(after)) == (3, 4)
    assert before.keys() - after.keys() == set(victims)
    assert server.total("failovers_total") > failovers


def test_a_killed_router_loses_no_stream_and_the_counts_go_on(server):
    before = pids(server)
    output = run_drill_for_output(server, "--fault-kinds=router,router-and-worker", "--faults=2")
    assert server.process.log().count("router was ended by signal 9") == 2
    victim = re.search(r"2/2: router-and-worker kill of process \d+ and (\S+),", output)[1]
    assert before.keys() - pids(server).keys() == {victim}
    assert int(re.search(r"streams resumed +(\d+)", output)[1]) > 0
    handoffs = int(re.search(r"with (-?\d+) handoffs", output)[1])
    assert handoffs > server.admin.metrics()["handoffs_total"] > 0


def test_another_server_at_the_admin_port_is_spared(server, monkeypatch):
    """As when one of two servers on a host is named by --port alone."""
    monkeypatch.setenv("KVBATON_CLUSTER_TOKEN", server.token)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(Saboteur, "strike", lambda *_: pytest.fail("it struck the other server"))
    with Scripted() as named:
        named.script += 100 * [Answer([b"data: [DONE]\n\n"])]
        with pytest.raises(SetupError, match="belong to different servers"):
            drill(port=named.server_port, admin_port=server.admin_port, fault_kinds="kill")


def test_a_router_that_nothing_would_start_again_is_spared(server, tiny):
    workers = [SimpleNamespace(address=worker["address"]) for worker in server.workers()]
    with Pods(tiny, token=server.token) as pods:
        router = pods.router(workers)
        assert_router_is_spared(router, "would not restart it", FAULTS[:7])


def test_the_router_of_the_first_release_is_spared(tiny, monkeypatch):
    if not releases.is_installed("0.1.0"):
        pytest.skip("run make test-releases")
    monkeypatch.setattr(
        "benchmarks.server.KVBATON", releases.programs_of("0.1.0")["router_program"]
    )
    with Server(tiny, "--mixed=1", "--threads=1") as old:
        assert_router_is_spared(old, "cannot resume streams", [*FAULTS[:5], "wave"])


def assert_router_is_spared(front, reason, default_kinds):
    saboteur = Saboteur(front.admin, front.admin_port, random.Random(0))
    client = dataclasses.replace(front.client, resume_within_s=1)
    assert choose_kinds(None, saboteur, client) == list(default_kinds)
    assert choose_kinds(["kill"], saboteur, client) == ["kill"]
    with pytest.raises(SetupError, match=f"--fault-kinds has 'router', but .*{reason}"):
        choose_kinds(["kill", "router"], saboteur, client)
