"""The dashboard of who uses the service."""

from monitoring.grafana import Board, Figure, Graph
from monitoring.queries import rate


def _tokens(kind: str) -> dict[str, str]:
    return {"{{tenant}}": rate("tenant_tokens", "tenant", f'kind="{kind}"')}


def _last_day(kind: str) -> dict[str, str]:
    tokens = f'kvbaton_tenant_tokens_total{{kind="{kind}"}}'
    return {"{{tenant}}": f"sum by (tenant) (increase({tokens}[1d]))"}


BOARD = Board(
    "tenants",
    "tenants",
    "Who uses how much?",
    [
        Figure(
            "Active tenants",
            "Those with a request that ended in the last five minutes.",
            "short",
            "count(sum by (tenant) (increase(kvbaton_tenant_requests_total[5m])) > 0)",
        ),
        Figure("Adapters", "That routers serve.", "short", "max(kvbaton_router_adapters)"),
        Figure(
            "Refused settings",
            "Broken files of tenants or adapters, and adapters that cannot be loaded.",
            "short",
            "sum(max by (file) (kvbaton_router_config_faults))",
            {None: "green", 1: "red"},
        ),
    ],
    {
        "Tokens each second": [
            Graph("Prompt", "A request counts when it ends.", "short", _tokens("prompt")),
            Graph(
                "Cached", "The part of the prompts that a cache had.", "short", _tokens("cached")
            ),
            Graph("Output", "A request counts when it ends.", "short", _tokens("output")),
        ],
        "Tokens in the 24 hours before": [
            Graph("Prompt, one day", "With the cached ones.", "short", _last_day("prompt")),
            Graph("Cached, one day", "Of the prompts.", "short", _last_day("cached")),
            Graph("Output, one day", "With reasoning.", "short", _last_day("output")),
        ],
        "Requests": [
            Graph(
                "Answered",
                "Requests that ended well.",
                "reqps",
                {"{{tenant}}": rate("tenant_requests", "tenant", 'outcome="ok"')},
            ),
            Graph(
                "Refused",
                "For the tenant's own limits, or for overload.",
                "reqps",
                {"{{tenant}}": rate("tenant_requests", "tenant", 'outcome="refused"')},
            ),
            Graph(
                "Adapter loads",
                "If they never stop, raise --max-loras or --lora-cache-mib.",
                "short",
                {"loads": rate("adapter_loads")},
            ),
        ],
    },
)
