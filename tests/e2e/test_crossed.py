"""The drill, against one server that has every feature on at once."""

import os
import re
import subprocess

import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import KVBATON, Server
from kvbaton_cli.tools.admin_client import fetch
from tests.support.adapters import save_adapter
from tests.support.published import save_published

# Between them they have every kind of cache, experts, and two quantised formats.
MODELS = {"sparse": "GLM-5.2-FP8", "state": "Qwen3.5-MoE-FP8", "window": "gpt-oss"}
TENANTS = [
    {"name": "urgent", "keys": ["key-1"], "priority": -1, "models": ["sparse", "state-lora"]},
    {"name": "heavy", "keys": ["key-2"], "weight": 3, "models": ["state", "window", "sparse-lora"]},
]
# The counts in the drill's report that show that a feature has run.
PROOFS = [
    r"KV moved +(\d+)",
    r"(\d+) failovers",
    r"streams resumed +(\d+)",
    r"(\d+) from peers",
    r"(\d+) from disk",
    r"(\d+) matched",
]


def everything_on(folder):
    """Returns the arguments of `serve`."""
    models, adapters = [], []
    for name, flagship in MODELS.items():
        published, plain = save_published(folder / name, flagship)
        models.append(published)
        if name != "window":
            save_adapter(plain, folder / name / "lora")
            adapters.append(
                f'{{"name": "{name}-lora", "path": "{folder / name / "lora"}", '
                f'"base_model_name": "{name}"}}'
            )
    (folder / "tenants.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    return [
        *models,
        *(f"--served-model-name={name}" for name in MODELS),
        *(f"--lora-modules={adapter}" for adapter in adapters),
        f"--tenants={folder / 'tenants.yaml'}",
        f"--kv-offload-dir={folder / 'tier'}",
        "--kv-dtype=fp8",
        "--kv-cache-tokens=4096",
        "--lora-cache-mib=4",
        "--prefill-tp=2",
        "--enable-expert-parallel",
        "--speculative-tokens=3",
        "--max-num-seqs=4",
        "--audit-rate=0.5",
        "--threads=1",
    ]


def drill(server, *flags):
    ports = (f"--port={server.client.port}", f"--admin-port={server.admin_port}")
    keys = [f"--api-key={tenant['keys'][0]}" for tenant in TENANTS]
    environment = os.environ | {"KVBATON_CLUSTER_TOKEN": server.token}
    command = [*KVBATON, "drill", *ports, *keys, "--clients=6", "--tokens=48", *flags]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def figure(pattern, output):
    return int(re.search(pattern, output)[1])


def assert_drills_use_every_feature(server):
    # These models' streams are so short that a kill may find none under way. Then it is
    # repeated, and every drill must pass.
    unseen = set(PROOFS)
    for seed in range(4):
        output = drill(server, "--fault-kinds=drain,wave,router", "--faults=3", f"--seed={seed}")
        assert "Using sparse, state-lora, state, window, sparse-lora\n" in output
        assert "Leaving out" not in output
        unseen = {proof for proof in unseen if figure(proof, output) == 0}
        if not unseen:
            break
    assert not unseen, output


def labels_counted(server, metric, label):
    """Returns the values of a label for which the present router has counted something."""
    _, text = fetch(f"127.0.0.1:{server.admin_port}", "GET", "/metrics")
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return {each.labels[label] for each in samples if each.name == metric and each.value}


def test_the_drill_uses_every_feature_and_finds_nothing_wrong(tmp_path):
    with Server(*everything_on(tmp_path)) as server:
        assert_drills_use_every_feature(server)

        # This fault ends no process, so the metrics of a whole drill remain.
        drill(server, "--fault-kinds=disconnect", "--faults=1")
        assert labels_counted(server, "kvbaton_handoffs_total", "model") == set(MODELS)
        assert labels_counted(server, "kvbaton_tenant_tokens_total", "tenant") == {
            "urgent",
            "heavy",
        }
        workers = server.workers()
        assert {each["model"] for each in workers if each["adapters"]} == {"sparse", "state"}
        assert {each["kv_dtype"] for each in workers} == {"fp8"}
        assert {len(each["rank_pids"]) for each in workers} == {1, 2}
        assert server.total("drafted_tokens_total") > 0
        assert "audit mismatch" not in server.process.log()
