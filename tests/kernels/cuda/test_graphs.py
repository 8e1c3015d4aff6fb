"""Padding and the reuse of buffers, which need no GPU."""

import functools
import itertools
import random

import pytest
import torch

from kvbaton.kernels.cuda import attention_work
from kvbaton.kernels.cuda.batch import (
    NUM_STATE_ITEMS,
    STATE_ITEMS_AT,
    DeviceBatch,
    buffer_size,
    pack,
)
from kvbaton.kernels.cuda.block_tables import NO_TABLE, BlockTables, TableShape
from kvbaton.kernels.cuda.graphs import Graphs, capture_sizes
from kvbaton.kernels.cuda.lowering import Lowered
from kvbaton.kernels.cuda.state_work import StateItem
from kvbaton.kernels.cuda.write_blocks import write_new_blocks
from kvbaton.kernels.interface import Batch, BatchLimits, Span, SpanState
from kvbaton.protocol.record import blocks_for
from tests.kernels.cuda.devices import INTERPRETED, HostDevice, new_device

pytestmark = pytest.mark.triton

WORK_LIMITS = attention_work.WorkLimits(tile_tokens=16, max_pieces=64, max_parts=4096)


class Spy(HostDevice):
    """Each launch notes what the batch that it was recorded with holds at that moment."""

    def __init__(self):
        super().__init__()
        self.seen = []
        self.ops = [
            Lowered(self._note, work_limits=WORK_LIMITS),
            Lowered(self._note, logits_only=True),
        ]

    def _note(self, batch):
        def look():
            parts = (part.tolist() if hasattr(part, "tolist") else part for part in batch)
            self.seen.append(DeviceBatch(*parts))

        look() if self.recording is None else self.recording.append(look)


def test_capture_sizes_cover_every_size_with_bounded_padding():
    for most in (1, 8, 100, 4096, 20000):
        sizes = capture_sizes(most)
        assert sizes[-1] == most
        assert len(sizes) < 60
        assert all(a < b <= max(a + 128, a * 9 // 8) for a, b in itertools.pairwise(sizes))


def test_padding_leaves_no_trace_of_a_larger_batch():
    spy = Spy()
    graphs = Graphs(spy, spy.ops)
    graphs.record(BatchLimits(8, 8, 64))
    graphs.run(Batch([9] * 8, [Span(12, 8, [5, 6])], [7]))
    graphs.run(Batch([1, ~0, 3, 4, 5], [Span(31, 1, [1, 2]), Span(15, 4, [3, 7])], [0, 4]))
    *_, body, head = spy.seen
    assert (spy.replays, body.num_rows, head.num_rows) == (2, 8, 2)
    assert body.header[:3] == [5, 2, 0]
    assert body.tokens == [1, -1, 3, 4, 5, 0, 0, 0]
    assert body.positions == [31, 15, 16, 17, 18, 0, 0, 0]
    assert body.slot_mapping == [[47, 63, 112, 113, 114, -1, -1, -1]]
    assert body.table_offsets == [32, 64, 64, 64, 64, 0, 0, 0]
    assert head.logits_indices[:2] == [0, 4]


@pytest.mark.parametrize(
    "batch",
    [
        Batch([1], [Span(600, 1, [3] * 38)], []),
        Batch([1] * 500, [Span(0, 500, [3] * 32)], []),
    ],
    ids=["the block tables", "the buffer"],
)
def test_a_batch_beyond_the_limits_retires_the_graphs_that_point_into_what_moves(batch):
    spy = Spy()
    graphs = Graphs(spy, spy.ops)
    graphs.record(BatchLimits(2, 1, 16))
    graphs.run(batch)
    graphs.run(Batch([2], [Span(0, 1, [3])], []))
    assert (spy.replays, [batch.tokens[0] for batch in spy.seen]) == (0, [1, 2])


@pytest.mark.skipif(not INTERPRETED, reason="a real graph cannot call Python")
def test_each_span_finds_its_states_blocks_whichever_sequences_lose_their_slots():
    rng, device, size, seen = random.Random(0), new_device(), 50, []

    def look(batch):
        count, at = (batch.header[place.value] for place in (NUM_STATE_ITEMS, STATE_ITEMS_AT))
        values = batch.work[at : at + count * len(StateItem._fields)].view(count, -1)
        for item in sorted(map(StateItem._make, values.tolist())):
            tables = (item.source_table, item.own_table, item.checkpoint_table)
            lists = [[] if t == NO_TABLE else batch.block_tables[t : t + size] for t in tables]
            seen.append([list(map(int, blocks)) for blocks in lists])

    def new_blocks():
        return rng.sample(range(999), size + 2)  # a rank may need fewer than it is given

    ops = [
        Lowered(functools.partial(write_new_blocks, device)),
        Lowered(lambda batch: device.queue(functools.partial(look, batch)), num_state_blocks=size),
    ]
    graphs = Graphs(device, ops)
    graphs.record(BatchLimits(6, 3, 512))
    own = [new_blocks() for _ in range(5)]
    for step in range(30):
        is_largest = step == 0  # that the limits allow
        keys = rng.sample(range(len(own)), 3 if is_largest else rng.randint(1, 3))
        spans, states, expected = [], [], []
        for key in keys:
            start = 510 if is_largest else rng.choice([0, 7])
            initial = new_blocks() if is_largest or rng.random() < 0.3 else []
            checkpoint = new_blocks() if is_largest or rng.random() < 0.3 else []
            spans.append(Span(start, 2 if is_largest else rng.randint(1, 2), range(32)))
            states.append(SpanState(own[key], initial, 0, checkpoint, start + 1))
            source = (initial or own[key]) if start else []
            expected.append([source[:size], own[key][:size], checkpoint[:size]])
        seen.clear()
        tokens = [0] * sum(span.length for span in spans)
        graphs.run(Batch(tokens, spans, [], sequence_keys=keys, states=states))
        assert seen == expected
    assert device.replays == 30


def test_a_model_with_recurrent_layers_refuses_a_batch_without_states():
    graphs = Graphs(HostDevice(), [Lowered(print, num_state_blocks=1)])
    with pytest.raises(ValueError, match="needs a state for each span"):
        graphs.run(Batch([1], [Span(0, 1, [0])], []))


@pytest.mark.parametrize("seed", range(30))
def test_work_covers_each_token_and_key_once_and_fits_the_buffer(seed):
    rng, max_len = random.Random(seed), 10 ** (3 + seed % 3)
    lengths = rng.choices([1, 1, 1, 2, 40], k=rng.choice([1, 3, 100]))
    spans = [Span(rng.randrange(max_len - n), n, range(blocks_for(max_len))) for n in lengths]
    items, merges = attention_work.divide(spans, [0] * len(spans), WORK_LIMITS)
    covered = torch.zeros(sum(lengths), dtype=torch.long)
    for item in items:
        assert item.first_key % attention_work.SEGMENT_KEYS == 0
        ends = torch.arange(item.position + 1, item.position + item.tokens + 1)
        covered[item.row : item.row + item.tokens] += ends.clamp(max=item.end_key) - item.first_key
    assert covered.tolist() == [at + 1 for s in spans for at in range(s.start, s.start + s.length)]
    assert {merge.row for merge in merges} == {item.row for item in items if item.part >= 0}
    parts = [
        m.part + i for m in merges for i in range(m.last_key // attention_work.SEGMENT_KEYS + 1)
    ]
    assert len(set(parts)) == len(parts)
    assert max(parts, default=0) < WORK_LIMITS.max_parts
    batch = Batch([0] * len(covered), spans, [])
    limits = BatchLimits(len(covered), len(spans), max_len)
    update = BlockTables(TableShape.for_limits(limits), 1, HostDevice.place).update_for(batch)
    packed = pack(batch, update, len(covered), WORK_LIMITS._replace(tile_tokens=1), 1)
    assert len(packed) <= buffer_size(limits, WORK_LIMITS, 1)
