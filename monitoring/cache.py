"""The dashboard of the prefix cache's tiers, and of audits."""

from monitoring.grafana import Board, Figure, Graph, Table
from monitoring.queries import POD, rate, recent

_PROMPTS = f"({rate('prompt_tokens')} > 0)"
_CACHED = rate("cached_prompt_tokens")
# Workers of an earlier release have no such counter.
_FETCHED = f"({rate('prefix_fetched_tokens')} or vector(0))"
# Routers count hits and workers count fetches, so the two may fall into different scrapes.
_FROM_LOCAL_POOL = f"clamp_min({_CACHED} - {_FETCHED}, 0)"


def _audits_last_hour(result: str) -> str:
    return f'round(sum(increase(kvbaton_audits_total{{result="{result}"}}[1h])))'


BOARD = Board(
    "cache",
    "prefix cache and audits",
    "Where do cached prefixes come from, and is the cache right?",
    [
        Figure(
            "Prefix hits",
            "The share of prompt tokens that a KV pool or a tier had.",
            "percentunit",
            f"{_CACHED} / {_PROMPTS}",
        ),
        Figure(
            "Audits passed, last hour",
            "Requests that gave the same logprobs when they were computed again.",
            "short",
            _audits_last_hour("match"),
        ),
        Figure(
            "Audits skipped, last hour",
            "Requests that were chosen for an audit, and not checked.",
            "short",
            _audits_last_hour("skipped"),
        ),
        Figure(
            "Mismatches, last hour",
            "Requests that gave other logprobs when they were computed again.",
            "short",
            _audits_last_hour("mismatch"),
            {None: "green", 1: "red"},
        ),
    ],
    {
        "Tiers": [
            Graph(
                "Hits by tier",
                "Tokens each second. The local pool's are all hits minus the fetched tokens.",
                "short",
                {
                    "local pool": _FROM_LOCAL_POOL,
                    "{{tier}}": rate("prefix_fetched_tokens", "tier"),
                },
            ),
            Graph(
                "Saved to disk",
                "What all workers write to the disk tier.",
                "Bps",
                {"saved": rate("kv_offload_saved_bytes")},
            ),
            Graph(
                "Fetch failures and tier errors",
                "Within 5 minutes. They cost a recompute, and change no token.",
                "short",
                {
                    "fetch from a peer": recent("prefix_fetch_failures"),
                    "disk: {{cause}}": recent("kv_offload_errors", "cause"),
                },
            ),
        ],
        "Audits": [
            Graph(
                "Audits by result",
                "Within 5 minutes. There are none unless audits.rate is set.",
                "short",
                {"{{result}}": recent("audits", "result")},
            ),
            Graph(
                "Faults by worker",
                "How often audits have found a worker at fault. At 2 it drains and exits.",
                "short",
                {POD: "kvbaton_audit_faults"},
            ),
        ],
        "Mismatches": [
            Table(
                "Recent mismatches",
                "Those of the last day. Routers log each with its request id.",
                "max by (model, at_fault, kv_path) "
                "(max_over_time(kvbaton_audit_mismatch_info[1d]))",
                {"model": "Model", "at_fault": "At fault", "kv_path": "The KV's path"},
            ),
        ],
    },
)
