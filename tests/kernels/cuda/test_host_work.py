"""The host's work in a decode step is the same at a short context and at a long one."""

import sys
import tracemalloc
from collections import Counter
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from benchmarks.gpu_host import VOCAB_SIZE, IdleDevice, decode_plans, new_decoder, new_runner
from kvbaton.executor.batch_deltas import DeltaDecoder
from kvbaton.executor.probes import probe_logits, probe_sampler
from kvbaton.grammar.guides import Guide
from kvbaton.kernels.cuda import attention_work
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.graphs import Graphs
from kvbaton.kernels.cuda.lowering import Lowered
from kvbaton.kernels.interface import Batch, BatchLimits, Span, SpanState
from kvbaton.protocol.record import BLOCK_TOKENS, Sampling

pytestmark = pytest.mark.triton

SHORT, LONG = 1024, 262_144
SEQUENCES = 4  # few, so that a copy of one block table stands out in a step's peak of memory
WARM_STEPS = 2 * BLOCK_TOKENS  # after these, no list has to move to make room
PENALTIES = Sampling(99, temperature=0.7, repetition_penalty=1.05, presence_penalty=0.5)


class UncomputedGuides(dict):
    """Real guides, whose threads do nothing."""

    def follow(self, seq, output):
        if seq not in self:
            self[seq] = Guide(Mock(), PENALTIES, VOCAB_SIZE)
        self[seq].follow(output, threads=self)

    def submit(self, *_):
        return Future()

    def mask(self, seq, length):
        return b""


def work_at(context, sampling, draft_tokens):
    """Counts a leader's and a follower's work in as many steps as fill one block."""
    counts, device, follower = Counter(), IdleDevice(), DeltaDecoder()

    def broadcast(delta):
        counts["blocks broadcast"] += sum(len(span.blocks) for span in delta.spans)
        follower.decode(delta)

    def count_line(frame, event, _):
        counts["lines of Python"] += "kvbaton" in frame.f_globals["__name__"]
        return count_line

    runner = new_runner(device, LONG + 99, UncomputedGuides(), broadcast)
    plans = list(decode_plans(SEQUENCES, context, sampling, WARM_STEPS + 2 * BLOCK_TOKENS))
    plans = plans[: WARM_STEPS + BLOCK_TOKENS]  # the block tables have room for draft tokens
    for plan in plans:
        for chunk in plan.chunks:
            chunk.draft_tokens = draft_tokens
            chunk.length += len(draft_tokens)
    for plan in plans[:WARM_STEPS]:
        runner.step(plan)
    counts.clear()
    device.uploaded_bytes = 0

    *plain, traced, measured = plans[WARM_STEPS:]
    for plan in plain:
        runner.step(plan)
    tracer = sys.gettrace()
    sys.settrace(count_line)
    try:
        runner.step(traced)
    finally:
        sys.settrace(tracer)
    tracemalloc.start()
    try:
        runner.step(measured)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return {**counts, "bytes uploaded": device.uploaded_bytes}, peak_bytes


@pytest.mark.parametrize(
    ("sampling", "draft_tokens"),
    [(PENALTIES, []), (PENALTIES, [7]), (replace(PENALTIES, grammar="any"), [])],
    ids=["penalties", "draft tokens", "grammar"],
)
def test_a_decode_step_takes_the_same_work_at_any_context(sampling, draft_tokens, monkeypatch):
    # As in a batch of 64. With fewer, long decodes are cut into more pieces, up to this limit.
    monkeypatch.setattr(attention_work, "DECODE_PROGRAMS", SEQUENCES)
    monkeypatch.setattr(attention_work, "MIN_PIECES", SEQUENCES)
    short, short_peak_bytes = work_at(SHORT, sampling, draft_tokens)
    long, long_peak_bytes = work_at(LONG, sampling, draft_tokens)
    assert long == short
    assert long["blocks broadcast"] == SEQUENCES
    # A slice is one line whatever its length, but it takes memory.
    assert long_peak_bytes - short_peak_bytes < 4096


def test_a_decode_step_does_not_look_at_the_blocks_of_a_recurrent_state():
    def uploaded_bytes(num_blocks):
        device = IdleDevice()
        graphs = Graphs(device, [Lowered(lambda _: None, num_state_blocks=num_blocks)])
        graphs.record(BatchLimits(8, 8, max_len=16))
        for start, blocks in enumerate([range(num_blocks), object()]):
            device.uploaded_bytes = 0
            states = [SpanState(blocks)]
            graphs.run(Batch([1], [Span(start, 1, [0])], [], sequence_keys=[7], states=states))
        return device.uploaded_bytes

    assert uploaded_bytes(900) == uploaded_bytes(1)


def test_the_probes_leave_the_graphs_in_use_under_a_short_max_model_len():
    device, replay = IdleDevice(), Mock()
    device.record = lambda work: replay
    backend = CudaBackend(device)
    decoder = new_decoder(backend, BatchLimits(8, 8, max_len=16))
    probe_sampler(backend, VOCAB_SIZE)
    replay.reset_mock()
    probe_logits(decoder, backend, VOCAB_SIZE)
    assert replay.call_count == 3
