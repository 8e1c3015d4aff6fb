"""The router's metrics that are read from its state at each scrape."""

from dataclasses import dataclass

from kvbaton.counters import counter
from kvbaton.protocol.lifecycle import Role
from kvbaton.replica.metrics import Gauge, Labelled, Metrics, StateMetrics
from kvbaton.replica.orders import Orders
from kvbaton.targets import Targets
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.stored.state import ResponseState
from kvbaton_router.pool import ModelPool
from kvbaton_router.store.errors import ERROR_KINDS
from kvbaton_router.supervision.state import Worker
from kvbaton_router.tenants.directory import Tenants


@dataclass
class _StoreCounters:
    background_takeovers: int = counter("Background responses taken over from another router.")
    store_evictions: int = counter("Responses that the private store removed to make room.")


def router_metrics(
    admission: Admission,
    orders: Orders,
    targets: Targets,
    tenants: Tenants,
    adapters: AdapterLibrary,
) -> Metrics:
    def gauges() -> list[Gauge]:
        return [
            ("router_requests", "Requests that are open.", admission.open_requests),
            ("router_adapters", "LoRA adapters that are served.", len(adapters.by_name)),
            ("first_token_target_seconds", "The target for TTFT.", targets.first_token_s),
            ("token_gap_target_seconds", "The inter-token latency target.", targets.token_gap_s),
            orders.drain_gauge(),
        ]

    def by_file() -> list[Labelled]:
        is_broken = tenants.file is not None and tenants.file.is_broken
        faults = {"tenants": int(is_broken), "adapters": adapters.num_faults()}
        return [Labelled("router_config_faults", "Files and entries refused.", "file", faults)]

    return Metrics(lambda: None, gauges, by_file)


def store_metrics(state: ResponseState | None) -> StateMetrics:
    """With no store they stay at 0, but for `store_up`, which is then left out."""

    def counters() -> _StoreCounters:
        if state is None:
            return _StoreCounters()
        return _StoreCounters(state.background.num_takeovers, state.store.num_evicted)

    def gauges() -> list[Gauge]:
        num_owned = len(state.background.owners) if state else 0
        owned = ("background_responses", "Background responses that this router runs.", num_owned)
        if state is None:
            return [owned]
        return [owned, ("store_up", "Whether the store answers.", int(state.store.database.is_up))]

    def by_kind() -> list[Labelled]:
        counts = state.store.database.error_counts if state else dict.fromkeys(ERROR_KINDS, 0)
        return [Labelled("store_errors_total", "Transactions that failed.", "kind", counts)]

    return StateMetrics(counters, gauges, by_kind)


def ready_workers(pool: ModelPool) -> list[Worker]:
    return [worker for worker in pool.supervisor.fleet.workers.values() if worker.ready]


def kv_usage(pool: ModelPool) -> float:
    ready = ready_workers(pool)
    used = sum(worker.status.kv_blocks_used for worker in ready)
    return used / max(1, sum(worker.hello.endpoint.blocks for worker in ready))


def pool_metrics(pool: ModelPool) -> StateMetrics:
    supervisor, clock = pool.supervisor, pool.clock

    def gauges() -> list[Gauge]:
        sequences = len(supervisor.sequences)
        waiting = len(supervisor.unstarted)
        usage = kv_usage(pool)
        fingerprints = len({worker.hello.fingerprint for worker in ready_workers(pool)})
        open_breakers = len(supervisor.fleet.breakers.open_pairs)
        return [
            ("router_sequences", "Sequences that have not ended.", sequences),
            ("router_sequences_waiting", "Sequences yet to start.", waiting),
            ("router_sequences_running", "Sequences that have started.", sequences - waiting),
            ("router_kv_usage_ratio", "Share of the ready workers' KV blocks in use.", usage),
            ("router_fingerprints", "Fingerprints among the ready workers.", fingerprints),
            ("router_transfer_breakers_open", "Pairs between which reads fail.", open_breakers),
            ("router_clock_skew_seconds", "This clock's lead on the workers'.", clock.skew_s),
        ]

    def by_role() -> list[Labelled]:
        ready = dict.fromkeys(Role, 0)
        for worker in supervisor.fleet.workers.values():
            if worker.ready:
                ready[worker.hello.role] += 1
        return [Labelled("router_workers_ready", "Workers that take work.", "worker_role", ready)]

    return StateMetrics(lambda: supervisor.counters, gauges, by_role)
