"""What must hold after every event, and what must be gone at the end."""

from collections import Counter

from kvbaton.core.sequence import SequencePhase
from kvbaton.protocol.cache_groups import peak_blocks
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for

WINDOW_MOVED = "a window left blocks behind"
WINDOW_RECEIVED = "a destination got a window without the blocks before it"
CHECKPOINT_HIT = "a sequence began from a checkpoint of its state"
CHECKPOINT_IN_OUTPUT = "a decode saved a checkpoint"
STATE_IN_PARTS = "a state took several reads"
STATE_EVENTS = {CHECKPOINT_HIT, CHECKPOINT_IN_OUTPUT, STATE_IN_PARTS}


def check_worker(worker):
    engine, pool, scheduler = worker.engine, worker.engine.pool, worker.engine.scheduler
    closing = {
        seq
        for step in scheduler.steps_in_flight
        for seq, _ in step
        if seq.phase is SequencePhase.CLOSING
    }
    owners = Counter(
        block for seq in (*scheduler.queues.running, *closing) for block in seq.block_table
    )
    fetches = [wanted.fetch for wanted in engine.fleet_cache.prefetcher.in_flight.values()]
    owners.update(block for each in fetches for block in (*each.cached_blocks, *each.load.blocks))
    assert owners == pool.ref_counts, "a held block has no owner, or the reverse"
    states = [
        *pool.free,
        *pool.evictable,
        *pool.ref_counts,
        *(pool.quarantined - pool.ref_counts.keys()),
    ]
    assert sorted(states) == list(range(pool.size)), "a block is in two states, or in none"
    queues = scheduler.queues
    queued = sum(map(len, [queues.running, *queues.waiting.values(), queues.waiting_to_receive]))
    assert queued == len(engine.sequences), "a sequence is in two queues, or in none"

    assert len(engine.adapters.residents) <= engine.config.max_adapters, "too many adapters"
    assert len(scheduler.queues.running) <= engine.config.max_running, (
        "too many sequences hold blocks"
    )
    reads = (engine.destination.imports[seq].read for seq in engine.destination.reading.values())
    assert sum(len(read.written_blocks) for read in reads) <= (pool.size + 1) // 2, "too many reads"
    if any(seq.isolated for step in scheduler.steps_in_flight for seq, _ in step):
        assert sum(map(len, scheduler.steps_in_flight)) == 1, "an isolated sequence shares a step"

    for seq in engine.source.exports:
        leased = worker.leased.get((seq.router_id, seq.epoch), set())
        assert leased.issubset(seq.block_table), "a block was freed while a lease names it"
    check_trust(worker)
    windows = worker.device.windows
    if any(windows):
        check_windows(worker, windows)

    written = set()
    for plan in worker.plans:
        for chunk in plan.chunks:
            start, end = chunk.start // BLOCK_TOKENS, blocks_for(chunk.start + chunk.length)
            written.update(chunk.blocks[start * len(windows) : end * len(windows)])
    if worker.device.state_blocks:
        written |= check_states(worker)
    assert all(owners[block] == 1 for block in written), "a step writes to a free or shared block"
    for read in worker.reads.values():
        reader = engine.destination.reading.get(read.id)
        kept = set(reader.block_table) if reader else pool.quarantined
        if wanted := engine.fleet_cache.prefetcher.in_flight.get(read.id):
            reader, kept = wanted, wanted.fetch.load.blocks
        for block in read.written_blocks:
            assert block not in written, "a read and a step write to one block"
            assert block in kept, "a read can write to a block that is up for reuse"
            assert owners[block] == bool(reader), "a read writes to another sequence's block"


def check_trust(worker):
    """No KV that the worker has been told to distrust outlives the poll that drops it."""
    engine, trust = worker.engine, worker.engine._trust
    entries = engine.prefix_cache.entries.values()
    if trust.generation > worker.checked_generation:
        worker.checked_generation = trust.generation
        assert not entries, "distrusted KV is still cached"
    if trust._distrusted and not trust.undropped:
        assert all(trust.accepts(each.origins) for each in entries), "distrusted KV is still cached"
        running = engine.scheduler.queues.running
        assert all(trust.accepts(seq.origins) for seq in running), "distrusted KV is still in use"


def check_windows(worker, windows):
    scheduler = worker.engine.scheduler
    for seq, chunk in (each for step in scheduler.steps_in_flight for each in step):
        for table, window in zip(seq.block_table.tables, windows, strict=True):
            first = max(0, chunk.start + 1 - window) // BLOCK_TOKENS if window else 0
            end = blocks_for(chunk.start + chunk.length)
            named = chunk.blocks[table.number :: len(windows)][first:end]
            assert named == table.between(first, end), "a block was freed while a step names it"
    for seq in scheduler.queues.running:
        peak = peak_blocks(seq.block_table.groups, seq.record.max_len)
        assert num_held(seq) <= peak, "a sequence holds more than was planned"
        if any(table.first for table in seq.block_table.tables):
            worker.world.note(WINDOW_RECEIVED if seq.is_incoming else WINDOW_MOVED)


def check_states(worker):
    """Returns the blocks of the states that steps in flight write."""
    engine, written = worker.engine, set()
    for seq, chunk in (each for step in engine.scheduler.steps_in_flight for each in step):
        state = chunk.state
        written.update(state.blocks, state.checkpoint)
        leased = worker.leased.get((seq.router_id, seq.epoch), set())
        if seq in engine.source.exports:
            assert leased.isdisjoint(state.blocks), "a state is leased while a step writes it"
        if state.initial:
            worker.world.note(CHECKPOINT_HIT)
        if state.checkpoint_at > seq.record.prompt_len:
            worker.world.note(CHECKPOINT_IN_OUTPUT)
    assert written.isdisjoint(engine.prefix_cache.entries), "a step writes to a checkpoint"
    for seq in engine.scheduler.queues.running:
        peak = peak_blocks(seq.block_table.groups, seq.record.max_len)
        assert num_held(seq) <= peak, "a sequence holds more than was planned"
    if any(read.first_state_page for read in worker.reads.values()):
        worker.world.note(STATE_IN_PARTS)
    return written


def num_held(seq):
    """Leaves out the checkpoints that it is saving, which take only spare blocks."""
    state = seq.block_table.state
    num_saving = sum(map(len, state.saving.values())) if state else 0
    return len(list(seq.block_table)) - num_saving


def watch_preemptions(engine):
    """Checks each preemption as it happens: none may be for a sequence that arrived later."""
    scheduler = engine.scheduler
    preempt_for = scheduler._preempt_for

    def checked(seq):
        before = list(scheduler.queues.running)
        has_preempted = preempt_for(seq)
        if has_preempted:
            (victim,) = set(before).difference(scheduler.queues.running)
            # Only two copies of one request are equal, as when the older has yet to be cancelled.
            assert seq.precedence <= victim.precedence, "a later arrival took the blocks"
        return has_preempted

    scheduler._preempt_for = checked


def check_router(supervisor):
    num_assignments = 0
    for seq in supervisor.sequences:
        assert len(seq.record.tokens) == seq.record.prompt_len + len(seq.output)
        assert seq.assignment or not seq.handoff, "a handoff has no source"
        for assignment in (seq.assignment, seq.handoff and seq.handoff.destination):
            if assignment:
                num_assignments += 1
                assert assignment.worker.assignments[assignment.epoch] is assignment
                assert seq.fingerprint in (None, assignment.worker.hello.fingerprint)
    assert num_assignments == sum(len(w.assignments) for w in supervisor.fleet.workers.values()), (
        "an assignment leaked"
    )


def held(world):
    """Names whatever is still held."""
    found = {}
    for worker in world.workers:
        if worker.alive:
            engine = worker.engine
            found |= {
                f"{worker.name} blocks": engine.pool.num_used,
                f"{worker.name} sequences": len(engine.sequences),
                f"{worker.name} runner": len(worker.device.runner.sequences),
                f"{worker.name} grammars": len(worker.device.guides),
                f"{worker.name} flows": len(engine.scheduler.queues.flows.shares),
                f"{worker.name} adapters": sum(
                    len(resident.users) for resident in engine.adapters.residents.values()
                ),
                f"{worker.name} open streams": len(engine.kept_streams.open),
                f"{worker.name} leases": len(engine.source.exports),
                f"{worker.name} imports": len(engine.destination.imports),
                f"{worker.name} reads": len(engine.destination.reading) + len(worker.reads),
                f"{worker.name} fetches": len(engine.fleet_cache.prefetcher.in_flight),
                f"{worker.name} wanted prefixes": len(engine.fleet_cache.prefetcher.wanted),
                f"{worker.name} offers": len(engine.fleet_cache.prefetcher.offers),
            }
    for index, router in enumerate(world.routers):
        if router.alive:
            supervisor = router.supervisor
            found[f"router {index}"] = len(supervisor.sequences) + len(supervisor.unstarted)
            found[f"router {index} recalls"] = len(supervisor.recalls.by_stream)
            found[f"router {index} accounts"] = len(supervisor.accounts._accounts)
            found[f"router {index} fetches"] = len(supervisor.cache.fetches.open)
            found[f"router {index} offers"] = len(supervisor.cache.offers.open)
            runner = supervisor.auditor.runner
            computations = len(runner.running) + len(runner.unplaced)
            found[f"router {index} audits"] = len(supervisor.auditor.open) + computations
            for name, worker in supervisor.fleet.workers.items():
                queued = worker.prefill_queue.num_tokens + len(worker.start_queues._queues)
                queued += worker.send_queue.num_held
                found[f"router {index} on {name}"] = len(worker.assignments) + queued
    return {name: count for name, count in found.items() if count}


def prompt_logprobs(seq):
    return [(token.position, token.logprob, token.top) for token in seq.prompt_logprobs]


def output(seq):
    return [(token.token, token.logprob, token.top) for token in seq.output]
