"""The dashboard of lifecycle and faults."""

from monitoring.grafana import Board, Figure, Graph
from monitoring.queries import POD, by_role, quantile, recent

_READY = by_role("router_workers_ready")
_ALARM: dict[float | None, str] = {None: "green", 1: "red"}

BOARD = Board(
    "lifecycle",
    "lifecycle and faults",
    "What is moving, and what has failed?",
    [
        Figure(
            "Ready workers",
            "As the routers see them.",
            "short",
            f"sum({_READY})",
            {None: "red", 1: "green"},
        ),
        Figure(
            "Failovers, last 5 minutes",
            "Sequences whose worker was lost.",
            "short",
            f"round({recent('failovers')})",
            {None: "green", 1: "orange"},
        ),
        Figure(
            "Longest stall",
            "Of a step that makes no progress.",
            "s",
            "max(kvbaton_stall_seconds)",
            {None: "green", 15: "red"},
        ),
        Figure(
            "Longest drain",
            "Of those in progress.",
            "s",
            "max(kvbaton_drain_seconds)",
            {None: "green", 300: "red"},
        ),
        Figure(
            "Quarantined blocks",
            "Under reads that were given up and have not ended.",
            "short",
            "sum(kvbaton_kv_blocks_quarantined)",
            _ALARM,
        ),
        Figure(
            "Fingerprints",
            "Workers exchange streams only within one.",
            "short",
            "max(kvbaton_router_fingerprints)",
            {None: "green", 2: "orange"},
        ),
    ],
    {
        "Replicas": [
            Graph(
                "Workers by state",
                "As they report it themselves.",
                "short",
                {"{{role}} {{state}}": "sum by (role, state) (kvbaton_worker_state) > 0"},
            ),
            Graph(
                "Drain progress",
                "Sequences left on routers and workers that drain.",
                "short",
                {
                    POD: "(kvbaton_router_sequences or kvbaton_sequences_running + "
                    "kvbaton_sequences_waiting) and ignoring (model) kvbaton_drain_seconds > 0"
                },
            ),
            Graph(
                "Memory",
                "Of each pod's first process.",
                "bytes",
                {POD: "process_resident_memory_bytes"},
            ),
        ],
        "Moves and faults": [
            Graph(
                "Moves",
                "Within 5 minutes. A migration keeps its KV, and a failover does not.",
                "short",
                {"migrations": recent("migrations"), "failovers": recent("failovers")},
            ),
            Graph(
                "Pause of a move, p95",
                "What the client sees of it.",
                "s",
                {"{{kind}}": quantile(0.95, "move_pause", "kind")},
            ),
            Graph(
                "Transfer faults",
                "Counts within 5 minutes; blocks and breakers now.",
                "short",
                {
                    "ended in recompute": recent("kv_transfer_failures"),
                    "leases revoked": recent("lease_revocations"),
                    "quarantined blocks": "sum(kvbaton_kv_blocks_quarantined)",
                    "open breakers": "max(kvbaton_router_transfer_breakers_open)",
                },
            ),
        ],
        "Stored responses": [
            Graph(
                "Background responses",
                "Those that run now, and within 5 minutes those that changed their router.",
                "short",
                {
                    "running": "sum(kvbaton_background_responses)",
                    "taken over": recent("background_takeovers"),
                },
            ),
            Graph(
                "Store errors",
                "Transactions that failed within 5 minutes.",
                "short",
                {"{{kind}}": recent("store_errors", "kind")},
            ),
        ],
        "Controller": [
            Graph(
                "Actions",
                "Within 5 minutes.",
                "short",
                {
                    "{{step}}": recent("controller_steps", "step") + " > 0",
                    "scaled {{direction}}": recent("controller_scalings", "direction"),
                },
            ),
            Graph(
                "Autoscaling",
                "Demand and wanted replicas show only while it is on.",
                "short",
                {
                    "{{worker_role}} ready": _READY + " > 0",
                    "{{worker_role}} wanted": by_role("controller_wanted_replicas"),
                    "{{worker_role}} demand": by_role("controller_demand_workers"),
                },
            ),
            Graph(
                "Health",
                "There should be one leader, and no failed pass or refused call in 5 minutes.",
                "short",
                {
                    "leaders": "sum(kvbaton_controller_leader)",
                    "failed passes": recent("controller_failed_passes"),
                    "refused calls": recent("controller_refusals"),
                },
            ),
        ],
    },
)
