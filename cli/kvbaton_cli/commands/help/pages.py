"""The order and the groups of commands and flags in `--help`, and each command's examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# Each title has the names under it, with spaces between. Both are shown in this order.
Groups = Mapping[str, str]


@dataclass(frozen=True)
class Page:
    """One command's help. A command with few flags needs no groups.

    A flag is shown in the first group that names it, and a name that the command lacks is skipped.
    """

    examples: Sequence[str] = ()
    groups: Groups = field(default_factory=dict)


_LOGS = "log-level log-format"
_TARGETS = "first-token-target token-gap-target"
_SERVING: Groups = {
    "Getting started": """
        workers role host port api-key served-model-name max-model-len tensor-parallel-size
        gpu-memory-utilization device
        """,
    "Workers and parallelism": """
        prefill decode mixed data-parallel-size placement prefill-tp decode-tp
        enable-expert-parallel ray-address require-rdma
        """,
    "The model and its precision": """
        extra-models revision hf-overrides dtype quantization kv-dtype activation-dtype numerics
        """,
    "Chat, tool calls and sampling": """
        chat-template default-chat-template-kwargs tool-call-parser reasoning-parser
        generation-config override-generation-config return-tokens-as-token-ids
        enable-force-include-usage
        """,
    "KV cache and prefix caching": """
        kv-cache-tokens enable-prefix-caching prefix-fetch kv-host-gib kv-offload-dir kv-offload-gib
        """,
    "Throughput and latency": f"""
        max-num-seqs max-batch-tokens {_TARGETS} speculative-tokens overlap threads cores kernels
        """,
    "LoRA adapters": "lora-modules adapters enable-lora max-loras max-lora-rank lora-cache-mib",
    "Tenants, limits and proxies": """
        tenants max-sequences max-queue-wait allowed-origins root-path timeout-keep-alive
        """,
    "Stored responses": """
        store private-store-mib store-retention-days store-max-response-mib store-max-tenant-mib
        """,
    "Monitoring": f"admin-port {_LOGS} metrics-on-api-port otlp-endpoint audit-rate routers",
    "Timeouts": "drain-timeout worker-timeout stall-timeout transfer-timeout lease-timeout",
}
_SERVE_EXAMPLE = "kvbaton serve HuggingFaceTB/SmolLM2-135M-Instruct"

ROOT_PAGE = Page(
    examples=[_SERVE_EXAMPLE, "kvbaton serve --help"],
    groups={
        "Serve on one host": "serve",
        "Run one service, on several hosts or in Kubernetes": "router prefill decode controller",
        "Look after a running server": "status drain",
        "Plan, measure and check": "plan profile bench drill doctor",
    },
)

PAGES = {
    "serve": Page(
        examples=[
            _SERVE_EXAMPLE,
            "kvbaton serve Qwen/Qwen3-8B --prefill 1 --decode 3 --api-key KEY",
            "kvbaton serve org/small org/large --served-model-name small large",
        ],
        groups=_SERVING,
    ),
    "router": Page(["kvbaton router MODEL --workers prefill-host:8010,decode-host:8020"], _SERVING),
    "prefill": Page(["kvbaton prefill MODEL --host 0.0.0.0"], _SERVING),
    "decode": Page(
        examples=[
            "kvbaton decode MODEL --host 0.0.0.0",
            "kvbaton decode MODEL --host 0.0.0.0 --role mixed --tensor-parallel-size 2",
        ],
        groups=_SERVING,
    ),
    "controller": Page(
        examples=["kvbaton controller --namespace llm --selector app=demo --lease demo"],
        groups={
            "Pods and the election": "namespace selector lease service-account",
            "Draining and replacing pods": """
                drain-timeout router-delay wedged-timeout watch-nodes termination-taints
                """,
            "Autoscaling": f"autoscale startup-time scaling-window {_TARGETS}",
            "Monitoring": f"host admin-port {_LOGS}",
        },
    ),
    "status": Page(["kvbaton status"]),
    "drain": Page(["kvbaton drain decode-853286e0"]),
    "plan": Page(
        examples=[
            "kvbaton plan Qwen/Qwen3-8B --gpu H100",
            "kvbaton plan MODEL --gpu H100 --profile profile.json --trace requests.csv",
        ],
        groups={
            "The hardware": "gpu gpu-memory-gib memory-gib device gpu-memory-utilization",
            "The load, for the number of workers": f"""
                profile rate prompt-tokens output-tokens trace divide prefix-hit-rate {_TARGETS}
                transfer-gbps fleet-sizes
                """,
            "Files to write": "json plot helm-values",
            "The model and its ranks": """
                max-model-len served-model-name tensor-parallel-size prefill-tp decode-tp
                """,
            **_SERVING,
        },
    ),
    "profile": Page(["kvbaton profile --output profile.json"]),
    "bench": Page(
        examples=[
            "kvbaton bench --url http://127.0.0.1:8000/v1",
            "kvbaton bench goodput --trace requests.csv --json results.json",
        ],
        groups={
            "The server": "url api-key served-model-name",
            "The requests": "requests prompt-tokens output-tokens trace divide max-tokens",
            "The rate": "rate speed seconds precision",
            "The results": f"{_TARGETS} json plot",
        },
    ),
    "drill": Page(["kvbaton drill --faults 50"]),
    "doctor": Page(["kvbaton doctor --require-rdma"]),
}
