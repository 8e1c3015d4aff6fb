"""The router's metrics that are read from its state at each scrape."""

from kvbaton.protocol.lifecycle import Role
from kvbaton.replica.metrics import Gauge, Labelled, Metrics
from kvbaton.replica.orders import Orders
from kvbaton.targets import Targets
from kvbaton_router.api.admission import Admission
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.supervisor import Supervisor


def router_metrics(
    supervisor: Supervisor,
    clock: FleetClock,
    admission: Admission,
    orders: Orders,
    targets: Targets,
) -> Metrics:
    def gauges() -> list[Gauge]:
        sequences = len(supervisor.sequences)
        waiting = len(supervisor.unstarted)
        ready = [worker for worker in supervisor.fleet.workers.values() if worker.ready]
        used = sum(worker.status.kv_blocks_used for worker in ready)
        usage = used / max(1, sum(worker.hello.endpoint.blocks for worker in ready))
        fingerprints = len({worker.hello.fingerprint for worker in ready})
        open_breakers = len(supervisor.fleet.breakers.open_pairs)
        return [
            ("router_requests", "Requests that are open.", admission.open_requests),
            ("router_sequences", "Sequences that have not ended.", sequences),
            ("router_sequences_waiting", "Sequences yet to start.", waiting),
            ("router_sequences_running", "Sequences that have started.", sequences - waiting),
            ("router_kv_usage_ratio", "Share of the ready workers' KV blocks in use.", usage),
            ("router_fingerprints", "Fingerprints among the ready workers.", fingerprints),
            ("router_transfer_breakers_open", "Pairs between which reads fail.", open_breakers),
            ("router_clock_skew_seconds", "This clock's lead on the workers'.", clock.skew_s),
            ("first_token_target_seconds", "The target for TTFT.", targets.first_token_s),
            ("token_gap_target_seconds", "The inter-token latency target.", targets.token_gap_s),
            orders.drain_gauge(),
        ]

    def by_role() -> list[Labelled]:
        ready = dict.fromkeys(Role, 0)
        for worker in supervisor.fleet.workers.values():
            if worker.ready:
                ready[worker.hello.role] += 1
        return [Labelled("router_workers_ready", "Workers that take work.", "worker_role", ready)]

    return Metrics(lambda: supervisor.counters, gauges, by_role)
