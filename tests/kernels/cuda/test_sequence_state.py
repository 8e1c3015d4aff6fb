"""The block tables and tallies on the device agree with each sequence, whatever happens to it."""

import functools

import msgspec
import pytest
import torch

from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.executor.batch_deltas import DeltaDecoder
from kvbaton.executor.runner import Runner
from kvbaton.kernels.cuda import sampler
from kvbaton.kernels.cuda.attention_work import Item
from kvbaton.kernels.cuda.batch import NUM_ITEMS
from kvbaton.kernels.cuda.graphs import Graphs
from kvbaton.kernels.cuda.lowering import Lowered
from kvbaton.kernels.cuda.penalties import Penalties, penalised_rows
from kvbaton.kernels.cuda.write_blocks import write_new_blocks
from kvbaton.kernels.interface import Batch, BatchLimits, SampleParams
from kvbaton.kernels.reference.sampler import _adjust
from kvbaton.protocol.record import Sampling, blocks_for
from tests.kernels.cuda.devices import INTERPRETED, new_backend, new_device, on
from tests.kernels.running import assert_same_bits
from tests.sim.devices import REPETITIVE, VOCAB, ChecksumDevice
from tests.sim.world import World

pytestmark = pytest.mark.triton
interpreted = pytest.mark.skipif(not INTERPRETED, reason="a real graph cannot call Python")

PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.25, "presence_penalty": 0.5}


class CheckedDevice(ChecksumDevice):
    """The simulator's model, which in each step also runs and checks the kernels that keep state.

    Their batch is the one that a following rank would get.
    """

    def __init__(self, blocks, num_slots):
        super().__init__(blocks)
        self.runner = Runner(self, self, self.guides, self._receive)
        self._deltas = DeltaDecoder()
        self._device = device = new_device()
        self._penalties = Penalties(device, torch.zeros(1, dtype=torch.int32))
        ops = [functools.partial(write_new_blocks, device), self._queue_check]
        self._graphs = Graphs(device, [Lowered(launch) for launch in ops])
        self._graphs.record(BatchLimits(64, num_slots, 128))
        self._num_checks = 0

    def forward(self, batch):
        assert self._received == batch, "the ranks have different batches"
        self._graphs.run(self._received)
        assert self._num_checks == self._device.replays, "a step ran outside the graphs"
        return super().forward(batch)

    def sample(self, logits, all_params):
        given = torch.linspace(-3, 3, VOCAB)
        penalised = given.repeat(len(all_params), 1)
        if rows := penalised_rows(all_params):
            settings = torch.from_numpy(sampler._pack(all_params, VOCAB).settings)
            self._penalties.apply(penalised, rows, all_params, settings)
        for got, params in zip(penalised, all_params, strict=True):
            assert_same_bits(got, _adjust(given, params._replace(bias=())))
        return super().sample(logits, all_params)

    def _receive(self, delta):
        decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(delta), type=Batch)
        self._received = self._deltas.decode(decoded)

    def _queue_check(self, batch):
        self._device.queue(functools.partial(self._check_tables, batch))

    def _check_tables(self, batch):
        """Reads each span's table as attention does."""
        size = len(Item._fields)
        values = batch.work[: batch.header[NUM_ITEMS.value] * size].view(-1, size).tolist()
        items = sorted(Item(*each) for each in values)
        for item, span in zip(items, self._received.spans, strict=True):
            count = blocks_for(span.start + span.length)
            assert batch.block_tables[item.table :][:count].tolist() == span.blocks[:count]
        self._num_checks += 1


def serve(roles, blocks, prompt_lens, config=(), **sampling):
    world = World()
    for role in roles:
        world.add_worker(role, device=CheckedDevice(blocks, 3), blocks=blocks, **dict(config))
    router = world.add_router()
    world.connect()
    for seed, length in enumerate(prompt_lens):
        prompt = [(seed + 1) * i % 11 for i in range(length)]
        router.submit(prompt, seed=seed, **PENALTIES | sampling)
    world.finish()
    return world


@interpreted
def test_a_preempted_sequence_returns_with_its_id_and_other_blocks():
    runner = CheckedDevice(16, num_slots=2).runner
    sampling = Sampling(9, **PENALTIES)
    runner.step(Plan([], [NewSequence(0, [5] * 20, 20, sampling)], [Chunk(0, 0, 20, [1, 2], True)]))
    again = NewSequence(0, list(runner.sequences[0].tokens), 20, sampling)
    runner.step(Plan([0], [again], [Chunk(0, 0, 21, [3, 4], True)]))


@interpreted
def test_sequences_share_a_pool_that_is_too_small_for_both():
    world = serve(["mixed"], 4, [15, 14], max_tokens=22)
    assert world.total("preemptions") > 0


@interpreted
def test_a_sequence_that_is_handed_off_brings_its_output():
    world = serve(["prefill", "decode"], 16, [30, 14], max_tokens=5)
    assert world.total("kv_transfers") == 2


@interpreted
@pytest.mark.parametrize("repetition_penalty", [1.0, 1.5])
def test_only_accepted_draft_tokens_stay_counted(repetition_penalty):
    sampling = {"temperature": REPETITIVE, "repetition_penalty": repetition_penalty}
    world = serve(["mixed"], 16, [12], {"speculative_tokens": 3}, max_tokens=24, **sampling)
    assert 0 < world.total("accepted_draft_tokens") < world.total("drafted_tokens")


@interpreted
def test_rows_of_prompt_logprobs_are_not_penalised():
    serve(["mixed"], 16, [5, 40], max_tokens=3, logprobs=0, prompt_logprobs=True)


@interpreted
def test_sequences_that_take_turns_in_fewer_slots_lose_nothing():
    runner = CheckedDevice(16, num_slots=2).runner
    sampling = Sampling(9, **PENALTIES)
    runner.step(Plan([], [NewSequence(i, [i + 1] * 15, 15, sampling) for i in range(4)], []))
    computed = [0] * 4
    # In the second step, the newcomer must not take the oldest slot, which is in use.
    steps = [([], [0, 1]), ([], [0, 2]), ([], [1, 0]), ([0], [3, 2]), ([], [1, 3])]
    for released, ids in steps:
        chunks = []
        for i in ids:
            length = 1 if computed[i] else 15
            chunks.append(Chunk(i, computed[i], length, [1 + i, 8 + i], True))
            computed[i] += length
        runner.step(Plan(released, [], chunks))


def test_a_token_that_the_host_has_not_seen_is_counted_once():
    backend = new_backend()
    logits = on(backend, torch.tensor([[9.0, 0, 0, 0], [0, 0, 1.5, 3]]))

    def queue(output):
        params = SampleParams(frequency_penalty=1, output=output, sequence_key=0)
        return backend.queue_sample(logits, [SampleParams(), params])

    # Token 3 stays the best until it has been counted twice.
    steps = [queue([]), queue([~1]), queue([3, ~1])]
    assert [wait()[1].token for wait in steps] == [3, 3, 2]
