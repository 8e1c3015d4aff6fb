"""`kvbaton plan` from its command line, and beside a real worker."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.planning import measure_profile, resident_bytes
from benchmarks.server import Server
from kvbaton.errors import SetupError
from kvbaton_cli.main import build_app
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.plan.memory import find_card
from kvbaton_cli.tools.plan.profile import read_profile
from tests.sim.planning import EXAMPLE
from tests.support.flagships import save_flagship_config
from tests.support.tiny_model import save_model

GIB = 1 << 30
PROFILE = EXAMPLE / "h100.json"
CHART = EXAMPLE.parents[2] / "charts/kvbaton"
FLEET = ("--gpu=H100", f"--profile={PROFILE}", "--transfer-gbps=400", "--fleet-sizes=8")
LOAD = ("--rate=100", "--prompt-tokens=2048", "--output-tokens=128")


@pytest.fixture
def plan(tmp_path):
    """Gives the JSON, with the printed text under "text". It raises the command's error."""
    app = build_app()

    def run(*flags, model=EXAMPLE):
        path = tmp_path / "plan.json"
        words = ["plan", str(model), f"--json={path}", *flags]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        if done.exit_code:
            raise SetupError(done.output)
        return json.loads(path.read_text()) | {"text": done.output}

    return run


def test_the_memory_of_llama_on_an_h100_adds_up_by_hand(plan):
    row = plan("--gpu=H100")["memory"][0]
    assert (row["ranks"], row["weight_bytes"]) == (1, 2 * 8_030_261_248)
    assert row["kv_pool_bytes"] == row["kv_tokens"] * 32 * 2 * 8 * 128 * 2
    assert row["total_bytes"] == pytest.approx(0.9 * 81_559 * 2**20, abs=2 << 20)


def test_a_workers_flags_change_the_memory(plan):
    def row(*flags):
        return plan("--gpu=H100", *flags)["memory"][0]

    usual = row()
    assert row("--kv-dtype=fp8")["kv_tokens"] == pytest.approx(2 * usual["kv_tokens"], abs=16)
    assert row("--quantization=int8")["weight_bytes"] / usual["weight_bytes"] < 0.51
    assert row("--gpu-memory-utilization=0.45")["total_bytes"] < 0.51 * usual["total_bytes"]
    assert row("--enable-lora")["other_bytes"] > usual["other_bytes"] + GIB
    assert row("--max-model-len=4096")["longest_sequence"] == 4096


def test_adapters_count_however_they_are_asked_for(plan):
    def other_bytes(*flags):
        return plan("--memory-gib=64", *flags)["memory"][0]["other_bytes"]

    assert other_bytes("--lora-modules=a=org/a") == other_bytes("--enable-lora") > other_bytes()
    sized = [other_bytes("--enable-lora", f"--lora-cache-mib={mib}") for mib in (1024, 2048)]
    assert sized[1] - sized[0] == GIB


def test_on_a_cpu_the_host_tier_is_taken_from_the_workers_memory(plan):
    (smaller,) = plan("--memory-gib=20", "-tp=2")["memory"]
    (row,) = plan("--memory-gib=30", "-tp=2", "--kv-host-gib=10")["memory"]
    assert row["kv_tokens"] == smaller["kv_tokens"] < 131_072
    for size in ("total_bytes", "reserved_bytes"):
        assert row[size] - smaller[size] == row["host_tier_bytes"] == 5 * GIB


def test_on_a_gpu_the_host_tier_is_in_the_pods_request(plan):
    result = plan(*FLEET, *LOAD, "--kv-host-gib=99.5", "--kv-offload-dir=/mnt/kv")
    values = result["helm_values"]
    assert values["mixed"]["resources"]["requests"]["memory"] == "116Gi"
    assert values["prefixCache"] == {"hostGiB": 99.5, "disk": {"sizeGiB": 16}}
    assert "workers" not in values
    assert "also needs 99.5 GiB of its host's memory" in result["text"]
    assert "prefixCache.disk.volume" in result["notes"][0]
    assert result["memory"][0]["total_bytes"] == plan("--gpu=H100")["memory"][0]["total_bytes"]


def test_the_fewest_ranks_that_start_may_be_too_few_for_the_context(plan):
    result = plan("--gpu=L4")
    lengths = {row["ranks"]: row["longest_sequence"] for row in result["memory"]}
    assert lengths[1] < lengths[2] == lengths[8] == 131_072
    assert "The fewest ranks: 1, with room for" in result["text"]
    assert "A whole one needs 2." in result["text"]


def test_one_rank_less_than_the_fewest_does_not_fit(plan, tmp_path):
    model = save_flagship_config(tmp_path, "gpt-oss-120b")
    fewest = plan("--gpu=L4", "--enable-expert-parallel", model=model)["memory"][0]
    assert fewest["ranks"] == 4  # 61 GiB of weights, and 20 GiB on each card less 3 to run
    one_fewer = f"--tensor-parallel-size={fewest['ranks'] - 1}"
    with pytest.raises(SetupError, match=r"does not fit on \d+ x L4: not enough GPU memory"):
        plan("--gpu=L4", "--enable-expert-parallel", one_fewer, model=model)


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("NVIDIA-A100-SXM4-40GB", "A100-40GB"),
        ("a100_80gb", "A100"),
        ("L4 24GB", "L4"),
    ],
)
def test_a_card_is_found_by_the_names_that_tools_give_it(name, card):
    assert find_card(name).name == card


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu=MI300X"], "is not one of"),
        (["--gpu=H100 94GB"], "--gpu-memory-gib"),
        (["--gpu-memory-gib=nan"], "Invalid value"),
        (["--gpu-memory-gib=2"], "does not fit on .*not enough GPU memory"),
        (["--memory-gib=8"], "does not fit on 1 x CPU: not enough memory"),
        (["--memory-gib=64", "--kv-host-gib=64"], "--kv-host-gib would take all"),
        (["--gpu=H100", "--device=cpu"], "leave out the GPU"),
        (["--gpu=H100", "--max-model-len=200000"], "exceeds the model's"),
        (["--gpu=H100", *LOAD], "needs --profile"),
        ([f"--profile={PROFILE}", *LOAD], "say what the profile ran on"),
        ([*FLEET, "--rate=1"], "--profile needs --trace, or"),
        ([*FLEET, *LOAD, "--decode-tp=2"], "other ranks"),
        ([*FLEET, *LOAD, "--max-model-len=2048"], "a request has 2,176 tokens"),
        ([*FLEET, *LOAD, "--fleet-sizes=1,x"], "numbers from 2"),
        ([*FLEET, *LOAD, "--plot=plan.png"], "ends in .svg"),
        ([*FLEET, *LOAD, "--helm-values=/no/such/values.yaml"], "cannot write"),
        ([*FLEET, *LOAD, "--token-gap-target=0.004"], "no fleet meets"),
        ([*FLEET, *LOAD, "--first-token-target=0.02"], "no fleet meets"),
        ([*FLEET, *LOAD, "--rate=1000000"], "no fleet meets"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_cause(plan, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(*flags)


def test_the_fleet_has_the_autoscalers_headroom(plan):
    """A prompt of 2,048 takes about 53 ms of a prefill worker, so 100 a second keep 5.3 busy."""
    fleet = plan(*FLEET, *LOAD)["fleet"]
    assert (fleet["split"]["prefill"], fleet["split"]["decode"]) == (6, 3)
    assert 100 / 0.95 < fleet["split"]["goodput"] < 6 / 0.053
    assert 100 / 0.9 <= fleet["mixed"]["goodput"] < 130
    assert not fleet["splitting_pays"]


def test_splitting_pays_with_a_tight_first_token_and_fails_with_a_tight_gap(plan):
    wins = plan(*FLEET, *LOAD, "--first-token-target=0.08", "--token-gap-target=0.05")
    assert wins["fleet"]["splitting_pays"]
    assert wins["helm_values"]["router"] == {"args": ["--placement=split"]}
    assert wins["helm_values"]["mixed"] == {"replicas": 0}
    loses = plan(*FLEET, *LOAD, "--token-gap-target=0.015")
    assert (loses["fleet"]["split"], loses["fleet"]["splitting_pays"]) == (None, False)
    assert "a handoff pauses a stream" in loses["text"]


def test_a_slow_link_limits_a_split_fleet(plan):
    (row, *_) = plan(*FLEET, *LOAD, "--transfer-gbps=20")["fleet"]["goodput"]
    prompts_per_link = 20e9 / 8 / (2048 * 131_072)
    assert 3 * prompts_per_link < row["split"] <= 4 * prompts_per_link


def test_replies_of_one_token_need_only_prefill(plan):
    fleet = plan(*FLEET, *LOAD, "--output-tokens=1")["fleet"]
    assert (fleet["mixed"]["mixed"], fleet["split"]["decode"]) == (6, 1)


def test_a_trace_is_planned_for_its_busiest_minute(plan, tmp_path):
    times_s = [*range(0, 300, 2), *(300 + tenth / 10 for tenth in range(600))]
    rows = [
        {"timestamp": 1000 * at, "input_length": 1024, "output_length": 9, "hash_ids": [0, at * 10]}
        for at in times_s[1:]
    ]
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    result = plan(*FLEET, f"--trace={trace}")
    assert result["fleet"]["rate"] == 10
    assert result["notes"][0].startswith("50% of the trace's prompt tokens repeat")
    cached = plan(*FLEET, f"--trace={trace}", "--prefix-hit-rate=0.5")
    gain = cached["fleet"]["goodput"][0]["mixed"] / result["fleet"]["goodput"][0]["mixed"]
    assert (gain, cached["notes"]) == (pytest.approx(2, rel=0.1), [])


def test_the_values_fit_the_charts_schema_and_keep_the_flags(plan, tmp_path):
    path = tmp_path / "values.yaml"
    flags = ["--kv-dtype=fp8", "--max-num-seqs=64", "--speculative-tokens=3", "--require-rdma"]
    flags += ["--no-overlap", "--lora-modules=sql=org/sql", "--served-model-name=llama"]
    result = plan(*FLEET, *LOAD, *flags, f"--helm-values={path}")
    values = yaml.safe_load(path.read_text())
    own = {"servedName": ["llama"], "adapters": {"sql": "org/sql"}, "kvDtype": "fp8"}
    assert values["model"] == {"name": str(EXAMPLE)} | own
    arguments = ["--max-num-seqs=64", "--speculative-tokens=3", "--no-overlap", "--require-rdma"]
    assert values["workers"] == {"args": arguments}
    assert values["mixed"]["replicas"] == result["fleet"]["mixed"]["mixed"]
    assert "KV of another size" in result["notes"][0]
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    merged = defaults | {key: defaults[key] | value for key, value in values.items()}
    jsonschema.validate(merged, json.loads((CHART / "values.schema.json").read_text()))


def test_the_plot_has_its_axes_and_keeps_a_name_as_text(plan, tmp_path):
    path = tmp_path / "plan.svg"
    plan(*FLEET, *LOAD, "--gpu=<b>&", "--gpu-memory-gib=80", f"--plot={path}")
    texts = [each.text for each in ElementTree.parse(path).findall(".//{*}text")]
    assert {"Workers", "Requests/s", "Mixed", "The planned rate"} <= set(texts)
    assert any("1 x <b>& for each worker" in text for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_reads_the_same(tmp_path, encoding):
    (path := tmp_path / "profile").write_text(PROFILE.read_text(), encoding, newline="\r\n")
    assert read_profile(path) == read_profile(PROFILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("5.65", "-5", r"decode_steps\[0\].ms"),
        ("5.65", "5,65", "malformed"),
        ("prefill_steps", "prefills", "missing required field `prefill_steps`"),
    ],
)
def test_a_bad_profile_is_refused_by_its_field(tmp_path, old, new, message):
    (path := tmp_path / "profile").write_text(PROFILE.read_text().replace(old, new))
    with pytest.raises(SetupError, match=message):
        read_profile(path)


def test_it_loads_no_torch():
    words = ["plan", str(EXAMPLE), *FLEET, *LOAD]
    program = (
        "import sys; from kvbaton_cli.main import build_app;"
        f"build_app()({words}, standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "Splitting does not pay" in done.stdout) == (0, True), done.stderr


def test_a_real_worker_has_the_planned_memory_and_gives_a_profile(plan, tmp_path):
    model = save_model(tmp_path / "model", vocab_size=30000, max_position_embeddings=2048)
    flags = ("--kv-cache-tokens=600000", "--max-num-seqs=16", "--threads=1")
    with Server(model, "--mixed=1", *flags) as server:
        profile = measure_profile(server, "--step-seconds=0.05")
        (worker,) = server.workers()
        metrics, resident = scrape(worker["metrics_url"]), resident_bytes(worker["pid"])
    batches = [step["sequences"] for step in profile["decode_steps"]]
    assert batches == pytest.approx([1, 4, 16, 8, 16], rel=0.3)

    (path := tmp_path / "profile.json").write_text(json.dumps(profile))
    load = ("--rate=1", "--prompt-tokens=100", "--output-tokens=10", "--fleet-sizes=2")
    result = plan("--device=cpu", *flags, f"--profile={path}", *load, model=model)
    (row,) = result["memory"]
    assert row["weight_bytes"] == metrics["weight_bytes"] == profile["weight_bytes"]
    assert row["kv_pool_bytes"] == metrics["kv_pool_bytes"]
    assert row["total_bytes"] == pytest.approx(resident, rel=0.2)  # the benchmark asks for 5%
    assert not any("another size" in note for note in result["notes"])
    assert result["fleet"]["mixed"]["goodput"] >= 1


@pytest.mark.parametrize("output_tokens", [8000, 32000])
def test_long_replies_to_short_prompts_need_one_prefill_worker_and_do_not_pay_for_it(
    plan, output_tokens
):
    load = ("--rate=1", "--prompt-tokens=100", f"--output-tokens={output_tokens}")
    result = plan(*FLEET, "--fleet-sizes=40", *load, "--first-token-target=0.5")
    assert "Splitting does not pay" in result["text"]
    assert "1 prefill + 39 decode" in result["text"]
    at_40 = result["fleet"]["goodput"][-1]
    assert at_40["split"] / at_40["mixed"] == pytest.approx(39 / 40, abs=0.01)


def test_requests_that_the_fleet_would_refuse_are_counted(plan, tmp_path):
    trace = tmp_path / "trace.jsonl"
    rows = [{"timestamp": i, "input_length": 500 * i + 9, "output_length": 9} for i in range(4)]
    trace.write_text("\n".join(map(json.dumps, rows)))
    (note,) = plan(*FLEET, f"--trace={trace}", "--rate=1", "--max-model-len=600")["notes"]
    assert note.startswith("2 of the trace's 4 requests have over 600 tokens")
