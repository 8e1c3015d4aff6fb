"""What a simulated worker computes on. Both kinds run the product's own Runner."""

import math

from msgspec.structs import replace

from kvbaton.core.actions import LoadAdapter
from kvbaton.core.plan import Chunk, ChunkState, NewSequence, Plan
from kvbaton.executor.runner import Runner
from kvbaton.kernels.interface import Sample
from kvbaton.protocol.cache_groups import CacheGroup, with_lookahead
from kvbaton.protocol.record import BLOCK_TOKENS, Adapter, blocks_for

VOCAB, REPETITIVE = 50, 0.5
FATAL = VOCAB - 1  # never sampled; on a device that is told so, a prompt that holds it crashes
POISON = (-1,) * BLOCK_TOKENS
CHECKPOINT_INTERVAL = 32  # so that short sequences pass several


def cache_groups(windows, budget, state_blocks=0, checkpoint_interval=CHECKPOINT_INTERVAL):
    groups = with_lookahead(windows, budget)
    if not state_blocks:
        return groups
    return (*groups, CacheGroup(state_blocks=state_blocks, checkpoint_interval=checkpoint_interval))


class ChecksumGuides(dict):
    """A grammar whose mask hashes the whole output: one token missed or repeated changes it."""

    def open(self, seq, sampling, output, on_ready):
        assert seq not in self
        self[seq] = output
        on_ready()

    def follow(self, seq, output):
        assert output[: len(self[seq])] == self[seq], "a grammar cannot go back"
        self[seq] = output

    def mask(self, seq, length):
        assert length == len(self[seq]), "a step would wait for ever"
        return hash(tuple(self[seq])).to_bytes(8, signed=True)

    def close(self, seq):
        del self[seq]


class ChecksumAdapters:
    """The memory for adapters, in runs of 16 values. What a slot reads changes every token."""

    def __init__(self):
        self.memory, self.slots = {}, {}

    def begin_load(self, load):
        self._write(load, -1)

    def end_load(self, load):
        self._write(load, int(load.adapter.digest, 16))

    def checksum(self, slot):
        return hash(tuple(self.memory[at] for at in self.slots[slot])) if slot >= 0 else 0

    def _write(self, load, value):
        self.slots[load.slot] = range(load.offset, load.offset + load.adapter.num_values, 16)
        self.memory |= dict.fromkeys(self.slots[load.slot], value)


def adapter(number, num_values=16):
    return Adapter(f"{number:032x}", num_values)


class SamePages:
    """Copies recurrent states for a device on which any page can stand for the one at its place."""

    def read_state(self, blocks):
        return [self.read(block) for block in blocks]

    def write_state(self, blocks, first_page, state):
        """Fills some of this device's pages. The state's own device may have more or fewer."""
        for page, block in enumerate(blocks, first_page):
            self.write(block, state[page % len(state)])


class ChecksumDevice(SamePages):
    """A model whose next token hashes every KV slot that it reads: one wrong slot changes it.

    It has a cache group for each of `windows`, and reads only the slots that a window shows.
    With `state_blocks` it also has a recurrent state: a hash of every token that it has taken in,
    of which each page has a copy. Its number of pages changes no token.
    """

    is_async = False
    block_bytes = 1000
    vocab_size = VOCAB

    def __init__(self, blocks, weights=0, fatal_token=None, windows=(None,), state_blocks=0):
        self.memory = [list(POISON) for _ in range(blocks)]
        self.guides = ChecksumGuides()
        self.adapters = ChecksumAdapters()
        self.runner = Runner(self, self, self.guides, num_cache_groups=len(windows))
        self.windows = windows
        self.state_blocks = state_blocks
        self.state_bytes = state_blocks * self.block_bytes
        self.weights = weights
        self.fatal_token = fatal_token

    def forward(self, batch):
        logits, row = [], 0
        assert len(batch.tokens) == sum(span.length for span in batch.spans), "tokens are missing"
        adapter_slots = batch.adapter_slots or [-1] * len(batch.spans)
        places = batch.states if self.state_blocks else [None] * len(batch.spans)
        for span, slot, place in zip(batch.spans, adapter_slots, places, strict=True):
            start, length, blocks = span
            tokens = batch.tokens[row : row + length]
            if self.fatal_token in tokens:
                raise DeviceCrash
            tokens = [token + self.adapters.checksum(slot) for token in tokens]
            groups = range(len(self.windows))
            slots = [
                self._write(each, blocks[each :: len(groups)], start, tokens) for each in groups
            ]
            states = self._recur(place, start, tokens) if place else {}
            for end in range(start + 1, start + length + 1):
                if row + end - 1 - start in batch.logits_indices:
                    seen = [states[end]] if place else []
                    for window, own in zip(self.windows, slots, strict=True):
                        seen += own[max(0, end - (window or end)) : end]
                    logits.append(hash(tuple(seen)))
            row += length
        return logits

    def _write(self, group, blocks, start, tokens):
        """Returns the group's slots from position 0 on. Those before its window may be garbage."""
        slots = [slot for block in blocks[: blocks_for(start)] for slot in self.memory[block]]
        del slots[start:]
        for position, token in enumerate(tokens, start):
            slots.append(hash((self.weights + 1000 * group, token, position, *slots[-1:])))
            self.memory[blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = slots[-1]
        return slots

    def _recur(self, place, start, tokens):
        """Returns the state after each of the tokens, by position."""
        pages = {tuple(self.memory[block]) for block in place.initial or place.blocks}
        state = min(pages)[0] if len(pages) == 1 else hash(frozenset(pages))
        states = {start: state if start else self.weights}
        for position, token in enumerate(tokens, start):
            states[position + 1] = hash((states[position], token))
        for block in place.blocks:
            self.memory[block] = [states[start + len(tokens) - place.num_draft_tokens]] * len(
                POISON
            )
        for block in place.checkpoint:
            self.memory[block] = [states[place.checkpoint_at]] * len(POISON)
        return states

    def sample(self, logits, all_params):
        samples = []
        for checksum, params in zip(logits, all_params, strict=True):
            settings = (
                params.uniform,
                *params.prompt,
                -2,
                *params.output,
                len(params.bias),
                *params.allowed,
            )
            mixed = hash((checksum, *settings))
            # Few tokens at this temperature, so that some draft tokens are accepted.
            token = mixed // 7 % (2 if params.temperature == REPETITIVE else VOCAB - 1)
            token = next((forced for forced, bias in params.bias if bias >= 100), token)
            # As in a real model, a logprob ignores the settings. The top one here shows them.
            logprob = -float(hash((checksum, token)) % 2**40)
            samples.append(Sample(token, logprob, [(token, -float(mixed % 2**40))]))
        return samples

    def read(self, block):
        return list(self.memory[block])

    def write(self, block, data):
        self.memory[block] = list(data)

    def poison(self, block):
        self.memory[block] = list(POISON)


class DeviceCrash(Exception):
    pass


class ModelDevice(SamePages):
    """A real model on the real kernels."""

    def __init__(self, model):
        self.runner, self.guides = model.runner, model.guides
        self.cache = model.cache.fill_(math.nan)
        self.block_bytes = model.memory_plan.block_bytes
        self.windows = model.config.graph.kv_layout.group_windows
        self.state_blocks = model.memory_plan.state_blocks
        self.state_bytes = model.memory_plan.state_bytes
        self.vocab_size = model.config.architecture.vocab_size

    def read(self, block):
        return self.cache[block].clone()

    def write(self, block, data):
        self.cache[block] = data

    def poison(self, block):
        self.cache[block] = math.nan


def plain_device(record, weights=0, windows=(None,), state_blocks=0):
    """Has room for a `plain_run` of the record, which frees no block."""
    blocks = blocks_for(record.max_len) * len(windows) + state_blocks
    device = ChecksumDevice(blocks, weights, windows=windows, state_blocks=state_blocks)
    if record.adapter:
        device.adapters.end_load(LoadAdapter(record.adapter, 0, 0, 0))
    return device


def plain_slot(record):
    """Returns the slot that `plain_device` has the record's adapter in."""
    return 0 if record.adapter else None


def plain_blocks(device, num_tokens):
    """Returns a sequence's block table, and the place of its state if the model has one."""
    num_blocks = blocks_for(num_tokens) * device.runner.num_cache_groups
    state_blocks = list(range(num_blocks, num_blocks + device.state_blocks))
    return list(range(num_blocks)), ChunkState(state_blocks) if state_blocks else None


def plain_run(device, prompt, sampling, adapter_slot=None):
    """One sequence alone, with no scheduler, chunks, cache or overlap: what all else must equal."""
    blocks, state = plain_blocks(device, len(prompt) + sampling.max_tokens)
    new = [NewSequence(0, list(prompt), len(prompt), sampling, adapter_slot)]
    chunk = Chunk(0, 0, len(prompt), blocks, True, state=state)
    device.guides.open(0, sampling, [], int)
    output = []
    while not output or not sampling.finish_reason(len(output), output[-1][0]):
        (result,) = device.runner.step(Plan([], new, [chunk]))
        output.append((result.token, result.logprob, result.top))
        new = []
        chunk = Chunk(0, result.position, 1, blocks, True, state=state)
    device.runner.step(Plan([0], [], []))
    device.guides.close(0)
    return output


def plain_prompt_logprobs(device, prompt, sampling, adapter_slot=None):
    blocks, state = plain_blocks(device, len(prompt))
    length = len(prompt) - 1
    new = NewSequence(0, list(prompt), len(prompt), replace(sampling, grammar=""), adapter_slot)
    chunk = Chunk(0, 0, length, blocks, False, length, state=state)
    results = device.runner.step(Plan([], [new], [chunk]))
    device.runner.step(Plan([0], [], []))
    return [(result.position, result.logprob, result.top) for result in results]
