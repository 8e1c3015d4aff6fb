"""The router's metrics that are read from its state at each scrape."""

from kvbaton.protocol.lifecycle import Role
from kvbaton.replica.metrics import Gauge, Labelled, Metrics
from kvbaton.replica.orders import Orders
from kvbaton.targets import Targets
from kvbaton_router.api.admission import Admission
from kvbaton_router.dispatcher import Dispatcher


def router_metrics(
    dispatcher: Dispatcher, admission: Admission, orders: Orders, targets: Targets
) -> Metrics:
    supervisor = dispatcher.supervisor

    def gauges() -> list[Gauge]:
        sequences, waiting = len(supervisor.sequences), len(supervisor.unstarted)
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
            ("router_kv_usage_ratio", "Of the ready workers' pools together.", usage),
            ("router_fingerprints", "Among the ready workers.", fingerprints),
            ("router_transfer_breakers_open", "Pairs between which reads fail.", open_breakers),
            ("router_clock_skew_seconds", "Ahead of the workers'.", dispatcher.clock_skew_s),
            ("first_token_target_seconds", "The target.", targets.first_token_s),
            ("token_gap_target_seconds", "The target.", targets.token_gap_s),
            orders.drain_gauge(),
        ]

    def by_role() -> list[Labelled]:
        ready = dict.fromkeys(Role, 0)
        for worker in supervisor.fleet.workers.values():
            ready[worker.hello.role] += worker.ready
        return [Labelled("router_workers_ready", "That take new work.", "worker_role", ready)]

    return Metrics(lambda: supervisor.counters, gauges, by_role)
