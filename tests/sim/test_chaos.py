"""A fixed share of the simulator's seeds, and proof that it notices faults."""

import re
from collections import Counter

import pytest

from kvbaton.core.adapters import ResidentAdapters
from kvbaton.core.destination import Destination
from kvbaton.core.engine import Engine
from kvbaton.core.kept_streams import KeptStreams
from kvbaton.core.kv_manager import KvCacheManager
from kvbaton.core.prefix_cache import PrefixCache
from kvbaton.core.queues import Queues
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence
from kvbaton.core.source import Source
from kvbaton.core.state_checkpoints import StateCheckpoints
from kvbaton.executor.runner import Runner
from kvbaton.protocol import prefixes
from kvbaton_router.supervision.blame import Blame
from kvbaton_router.supervision.breakers import Breakers
from kvbaton_router.supervision.progress import ProgressTracker
from kvbaton_router.supervision.recalls import Recall
from kvbaton_router.supervision.send_queue import SendQueue
from kvbaton_router.supervision.supervisor import Supervisor
from tests.sim.chaos import (
    RARE_EVENTS,
    has_resumption,
    has_state,
    has_tenants,
    has_windows,
    run_seed,
)
from tests.support.planting import plant

SEEDS = range(1500)
FAULTS = {
    "no commit check": (Destination.on_resume, "= resume.commit and ", "= "),
    "no quarantine": (
        Destination._abandon_read,
        "self._pool.quarantine(read.written_blocks)",
        "pass",
    ),
    "a lease with a step in flight": (
        Source._extend_lease,
        "seq.num_computed_tokens // BLOCK_TOKENS",
        "seq.num_planned_tokens // BLOCK_TOKENS",
    ),
    "a release dropped on an empty step": (
        Scheduler.schedule,
        "not self._released_ids:",
        "not self._released_ids.clear():",
    ),
    "a token accepted twice": (
        ProgressTracker._on_token,
        "token.position != len(record.tokens)",
        "token.position > len(record.tokens)",
    ),
    "a cache hit on a prompt that wants logprobs": (
        Sequence.reusable_hashes,
        " - self.record.unscored",
        "",
    ),
    "a wrong draft token accepted": (Runner._accept_all, "== [row.after_draft]", "!= []"),
    "blocks freed under a step": (Scheduler.remove, "if seq.num_steps_in_flight:", "if False:"),
}
# Each with what the simulator must say of it.
FAULTS_OF_LIVENESS = {
    "no back-pressure": (
        (SendQueue.put, "elif self.is_full and", "elif False and"),
        "a sequence stalls|a sound request failed.*no_worker",
    ),
    "a broken link taken for a crash": (
        (Blame.on_worker_back, "if seq.crashes:", "if False:"),
        "a sound request failed.*worker_crash",
    ),
    "a short prompt that preempts those it passes": (
        (
            Queues.outranks_all_running,
            "if self.running and _precedence",
            "if False and _precedence",
        ),
        "a later arrival took the blocks",
    ),
    "no breaker": (
        (Breakers.trip, "if not self.is_open(source, destination):", "if False:"),
        "hanging reads stall one request after another",
    ),
    "suspects tried in the middle of a wave": (
        (Blame.verdict, "waited_s = now - seq.crashes[-1].at", "waited_s = 99"),
        "a sound request failed.*worker_crash",
    ),
    "an unreadable message dropped in silence": (
        (Engine.on_message, "self._outbox.send(router_id, m.Failed(epoch, fault))", "pass"),
        "nothing more happens",
    ),
}

FAULTS_OF_WINDOWS = {
    "a window that moves with the steps in flight": (
        (
            Scheduler._mark_computed,
            "slide_windows(seq, num_tokens)",
            "slide_windows(seq, seq.num_planned_tokens)",
        ),
        "a block was freed while a step names it",
    ),
    "a window leased before the cut": (
        (Source._send_lease, "is_final=is_final", "is_final=True"),
        "a block was freed while a lease names it",
    ),
    "a prefix hit without its window": (
        (
            KvCacheManager.allocate,
            "self._prefix_cache.match(",
            "self._prefix_cache.match_full_groups(",
        ),
        "a stream changed",
    ),
    "a recompute from hits whose window was never read": (
        (Destination.on_resume, "(needs_more and not is_committed)", "False"),
        "a stream changed|a block was freed while a step names it",
    ),
}

FAULTS_OF_STATE = {
    "state leased while a step writes it": (
        (Source._extend_lease, "is_paused and not seq.num_steps_in_flight", "is_paused"),
        "a state is leased while a step writes it",
    ),
    "state leased before the cut": (
        (Source._send_lease, "if state and is_final:", "if state:"),
        "a state is leased while a step writes it",
    ),
    "state kept after a rejected guess": (
        (Runner._span_states, "len(chunk.draft_tokens)", "0"),
        "a stream changed",
    ),
    "an accepted guess that never enters the state": (
        (Scheduler.append_token, "if seq.block_table.state is None:", "if True:"),
        "a stream changed",
    ),
    "a prefix hit without its state": (
        (PrefixCache.match, "longest_hit(groups,", "longest_hit(groups[:-1],"),
        "a stream changed",
    ),
    "the sequence's own state cached as a checkpoint": (
        (StateCheckpoints.end_chunk, "_cache(seq, blocks,", "_cache(seq, state.blocks,"),
        "a step writes to a checkpoint",
    ),
}

FAULTS_OF_ADAPTERS = {
    "an adapter evicted under its sequences": (
        (ResidentAdapters._find_room, "not each.users or each in leaving", "True"),
        "KeyError|a stream changed",
    ),
    "two adapters in one place": (
        (ResidentAdapters._first_gap, "resident.offset + resident.adapter.num_values", "0"),
        "a stream changed",
    ),
    "a step before its adapter is loaded": (
        (ResidentAdapters.acquire, "not resident.is_loaded", "False"),
        "a stream changed",
    ),
}

FAULTS_OF_RESUMPTION = {
    "a stream resumed on any fingerprint": (
        (Supervisor.restore, "seq.fingerprint = earlier.fingerprint", "pass"),
        "stream changed",
    ),
    "one choice's tokens kept for another": (
        (KeptStreams.on_removed, "outputs[record.stream_choice] =", "outputs[0] ="),
        "stream changed",
    ),
    "kept tokens used in place of those with logprobs": (
        (Recall.earlier_output, "output[:limit]", "output"),
        "a resumed stream changed|logprobs changed",
    ),
    "a finished stream run on": (
        (Supervisor.restore, "if record.finish_reason():", "if False:"),
        "stream changed|a sound request failed",
    ),
}


def test_every_seed_passes_and_together_they_reach_every_rare_branch():
    reached = sum(map(run_seed, SEEDS), Counter())
    assert set(reached) >= RARE_EVENTS


@pytest.mark.parametrize("seed", [1574, 26044], ids=["a starved destination", "a framed suspect"])
def test_a_rare_story_beyond_those_passes(seed):
    assert run_seed(seed)


def test_a_seed_replays_exactly():
    assert [run_seed(seed) for seed in range(30)] == [run_seed(seed) for seed in range(30)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_its_seed_is_named(monkeypatch, fault):
    plant(monkeypatch, *FAULTS[fault])
    with pytest.raises(AssertionError, match=r"python -m tests.sim --seed \d+"):
        list(map(run_seed, SEEDS))


@pytest.mark.parametrize("fault", FAULTS_OF_LIVENESS)
def test_a_planted_hang_or_false_blame_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS_OF_LIVENESS[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, SEEDS))
    assert re.search(reason, str(failure.value.__cause__))


@pytest.mark.parametrize("fault", FAULTS_OF_WINDOWS)
def test_a_planted_fault_of_window_groups_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS_OF_WINDOWS[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, (seed for seed in SEEDS if has_windows(seed) and not has_tenants(seed))))
    assert re.search(reason, str(failure.value.__cause__))


@pytest.mark.parametrize("fault", FAULTS_OF_STATE)
def test_a_planted_fault_of_recurrent_state_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS_OF_STATE[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, filter(has_state, SEEDS)))
    assert re.search(reason, str(failure.value.__cause__))


@pytest.mark.parametrize("fault", FAULTS_OF_ADAPTERS)
def test_a_planted_fault_of_adapters_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS_OF_ADAPTERS[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, filter(has_tenants, SEEDS)))
    assert re.search(reason, repr(failure.value.__cause__))


@pytest.mark.parametrize("fault", FAULTS_OF_RESUMPTION)
def test_a_planted_fault_of_resumption_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS_OF_RESUMPTION[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, filter(has_resumption, SEEDS)))
    assert re.search(reason, str(failure.value.__cause__))


def test_a_prefix_that_is_shared_between_adapters_is_found(monkeypatch):
    monkeypatch.setattr(prefixes, "_root", lambda record: record.cache_salt.encode())
    with pytest.raises(AssertionError, match="--seed") as failure:
        list(map(run_seed, filter(has_tenants, SEEDS)))
    assert "a stream changed" in str(failure.value.__cause__)
