import json
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.server import KVBATON
from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import Load, Outcome, Run
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.bench.workloads import goodput
from tests.support.forking import ForkedServer
from tests.support.tiny_model import save_model

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,374,44
2023-11-16 18:15:47.0000000,99999,1

2023-11-16 18:15:48.5000000,1,0
"""
MOONCAKE = """\
{"timestamp": 0, "input_length": 1100, "output_length": 8, "hash_ids": [0, 1, 2]}
{"timestamp": 1000, "input_length": 1500, "output_length": 8, "hash_ids": [0, 1, 3]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_is_scaled_and_filtered(tmp_path, encoding, caplog):
    (path := tmp_path / "trace").write_text(AZURE, encoding, newline="\r\n")
    assert read_trace(path, 5, 4, 1000) == [Entry(94, 11, 0), Entry(1, 1, 2)]
    assert "skipped 1 of 3 requests" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t"),
        AZURE.lower(),
        AZURE.replace("Tokens", " tokens").replace(",", " | "),
        "Conversations, November\nTimestamp:,UTC\n\n" + AZURE,
        "sep=;\n" + AZURE.upper().replace(",", ";").replace("\n\n", "\n;;\n"),
        AZURE.replace("ContextTokens", '"context_tokens"').replace("\n", ",\n"),
        AZURE.replace("47.0000000", "47Z").replace("48.5000000", "48.5+00:00"),
    ],
    ids=["semicolons", "tabs", "lower case", "bars", "title", "Excel", "quotes", "time zones"],
)
def test_a_trace_that_a_spreadsheet_saved_reads_the_same(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    assert read_trace(path, 5, 4, 1000) == [Entry(94, 11, 0), Entry(1, 1, 2)]


def test_json_lines_may_follow_a_title(tmp_path):
    (path := tmp_path / "trace").write_text("# Mooncake\n" + MOONCAKE.replace("input", "Input"))
    assert read_trace(path, 5, 1, 2000) == [
        Entry(1100, 8, 0, (0, 1, 2), 512),
        Entry(1500, 8, 1, (0, 1, 3), 512),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no request"),
        (AZURE.replace("Generated", "Output"), "line 1: the header lacks GeneratedTokens"),
        (AZURE.partition("\n")[2], "no header with TIMESTAMP, ContextTokens and GeneratedTokens"),
        (f"[{MOONCAKE.splitlines()[0]}]", "no header .* one JSON object on each line"),
        (AZURE.replace("374", "n/a"), "line 2: 'n/a' is not a number of tokens in ContextTokens"),
        (AZURE.replace("374", "1.000"), "line 2: '1.000' .* without thousands separators"),
        (AZURE.replace("374", "1,374"), "line 2: it has 4 cells, and the header has 3"),
        (AZURE.replace(",374", ""), "line 2: GeneratedTokens is missing"),
        (AZURE.replace("2023-11-16", "11/12/2023"), "line 2: '11/12/2023 .* like 2023-11-16"),
        (MOONCAKE.replace("1500", "null"), "line 2: None is not a number of tokens in input_le"),
        (AZURE.replace("374", "-3"), "line 2: '-3' is not a number of tokens"),
        (MOONCAKE + "[]", "line 3"),
        pytest.param("x" * 200_000, "line 1", id="long header"),
        pytest.param(AZURE + "x" * 200_000, "line 6", id="long row"),
        (MOONCAKE.replace('p": 1000', 'p": 1.7e18'), "span more than a year"),
    ],
)
def test_a_bad_trace_names_its_line(tmp_path, text, cause):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(SetupError, match=cause):
        read_trace(path, 5, 4, 1000)


@pytest.mark.parametrize("limit", [0, 0.3, 1.1, 20])
def test_the_search_finds_the_highest_good_rate(limit):
    def at_a_rate(timed, give_up):
        rate = len(timed) / timed[-1][0]
        missed = len(timed) // 10 + (rate > limit)
        return Run([Outcome(gaps_s=[float(i < missed)]) for i in range(len(timed))], 1)

    load = SimpleNamespace(open=at_a_rate, closed=lambda bodies, _: Run([], len(bodies)))
    assert limit / 1.07 <= goodput(load, [Entry(1, 1)] * 100, Targets(), 400, 0.05).figure <= limit


def searching(outcome_of):
    return SimpleNamespace(
        open=lambda timed, _: Run([outcome_of(timed)] * len(timed), 1),
        closed=lambda bodies, _: Run([], len(bodies)),
    )


def test_every_rate_is_tried_on_the_same_mix_of_lengths():
    def outcome_of(timed):
        means.append(sum(len(body["prompt"]) for _, body in timed) / len(timed))
        return Outcome(first_token_s=4 if len(timed) < 20 else 6)

    means, entries = [], [Entry(length, 1) for length in range(1, 300)]
    assert 0.3 < goodput(searching(outcome_of), entries, Targets(), 60, 0.05).figure < 0.33
    assert means == pytest.approx([150] * len(means), rel=0.05)


def test_the_search_gives_no_figure_for_a_dead_server_or_from_short_trials():
    search = partial(goodput, entries=[Entry(1, 1)], targets=Targets(), precision=0.05)
    assert search(searching(lambda _: Outcome("busy", refused=True)), seconds=60).figure == 0
    with pytest.raises(SetupError, match="a request failed: gone"):
        search(searching(lambda _: Outcome("gone")), seconds=60)
    with pytest.raises(SetupError, match="at least 50"):
        search(searching(lambda _: Outcome("busy", refused=True)), seconds=10)


def test_giving_up_sends_no_more():
    client = SimpleNamespace(complete=lambda *_: Completion(error="gone"))
    run = Load(client).open(
        [(at_s, {"max_tokens": 1}) for at_s in (0, 200)], give_up=lambda _: True
    )
    assert (len(run.outcomes), run.took_s < 200) == (1, True)


def test_the_command_reports_what_a_real_server_did(tmp_path):
    def bench(*words):
        command = [*KVBATON, "bench", f"--url={server.url}/v1", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True)

    (trace := tmp_path / "trace").write_text(MOONCAKE)
    outputs = [f"--json={tmp_path}/out.json", f"--plot={tmp_path}/out.svg"]
    outputs += ["--api-key=key\nanother\n"]  # as a router's KVBATON_API_KEY may be
    with ForkedServer(save_model(tmp_path / "model", vocab_size=30000), "--api-key=key") as server:
        done = bench(
            "single", "prefill", "replay", "poisson", f"--trace={trace}", "--divide=4", *outputs
        )
        assert done.returncode == 0, done.stderr
        assert "it lists no model (status 401)" in bench().stderr
        assert "there is no workload fast" in bench("fast").stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert [(each["requests"], each["errors"]) for each in results.values()] == [(1, {})] * 2 + [
        (2, {})
    ] * 2
    assert results["replay"]["share_of_prompts_cached"] == 256 / 650
    assert results["poisson"]["share_of_prompts_cached"] == 0
    assert results["prefill"]["figure"] == pytest.approx(
        1024e3 / results["prefill"]["first_token_ms"]["max"]
    )
    assert "First token, ms, p99" in done.stdout
    assert "replay" in (tmp_path / "out.svg").read_text()
