"""Repetition, frequency and presence penalties, from tallies of tokens that stay on the device.

A sequence has a tally for each token of the vocabulary. Bit 0 is set if the token is in the prompt,
and the bits above it count the token in the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels.cuda.batch import resolve_placeholders
from kvbaton.kernels.cuda.device import Device, pdl_wait
from kvbaton.kernels.cuda.sampler_kernels import FREQUENCY, PRESENCE, REPETITION, SETTINGS
from kvbaton.kernels.cuda.slots import Slots
from kvbaton.kernels.interface import SampleParams

_BLOCK = 2048
_LARGEST = tl.constexpr(1e30)  # bounds a penalised logit, so that differences stay finite


class _Job(NamedTuple):
    """One penalised row of logits. All of a step's jobs are sent first, and then their tokens."""

    row: int
    slot: int
    clears_slot: int  # 1 or 0
    prompt_at: int  # this and the next three are offsets into what is sent
    output_at: int
    drafts_at: int
    end: int


_ROW = tl.constexpr(_Job._fields.index("row"))
_SLOT = tl.constexpr(_Job._fields.index("slot"))
_CLEARS_SLOT = tl.constexpr(_Job._fields.index("clears_slot"))
_PROMPT_AT = tl.constexpr(_Job._fields.index("prompt_at"))
_OUTPUT_AT = tl.constexpr(_Job._fields.index("output_at"))
_DRAFTS_AT = tl.constexpr(_Job._fields.index("drafts_at"))
_END = tl.constexpr(_Job._fields.index("end"))
_JOB_SIZE = tl.constexpr(len(_Job._fields))


def penalised_rows(all_params: Sequence[SampleParams]) -> list[int]:
    return [row for row, params in enumerate(all_params) if params.prompt or params.output]


class Penalties:
    """Keeps the tallies of recent sequences, and sends only the tokens that those do not count yet.

    Draft tokens never enter a tally. They are sent with each row that supposes them, and count for
    that row alone. There are as many slots as the largest step so far had penalised rows, and
    warm-up makes that the most that any step can have.
    """

    def __init__(self, device: Device, sampled: Tensor) -> None:
        self._device = device
        self._sampled = sampled
        self._slots = Slots(0)
        self._tallies = sampled.new_zeros(0, 0)  # [slot, token]
        self._sent = sampled.new_zeros(0)

    def apply(
        self, logits: Tensor, rows: list[int], all_params: Sequence[SampleParams], settings: Tensor
    ) -> None:
        """Queues the penalties of those rows of `logits`, in place."""
        vocab_size = logits.shape[1]
        self._reserve(len(rows), vocab_size)
        values = np.array(self._pack(rows, all_params), np.int32)
        if len(values) > len(self._sent):
            self._sent = self._sent.new_zeros(len(values))
        self._device.upload(values, self._sent)
        shared = {
            "sent": self._sent,
            "tallies": self._tallies,
            "VOCAB": vocab_size,
            "BLOCK": _BLOCK,
        }
        self._device.launch(_tally, (len(rows),), sampled=self._sampled, **shared)
        by_chunk = (triton.cdiv(vocab_size, _BLOCK), len(rows))
        self._device.launch(_penalise, by_chunk, settings=settings, logits=logits, **shared)

    def _reserve(self, num_rows: int, vocab_size: int) -> None:
        num_slots = max(num_rows, len(self._tallies))
        if self._tallies.shape != (num_slots, vocab_size):
            self._tallies = self._tallies.new_zeros(num_slots, vocab_size)
            self._slots = Slots(num_slots)

    def _pack(self, rows: list[int], all_params: Sequence[SampleParams]) -> list[int]:
        slots = self._slots.assign([all_params[row].sequence_key for row in rows])
        job_size = len(_Job._fields)
        values = [0] * (len(rows) * job_size)
        for index, (row, slot) in enumerate(zip(rows, slots, strict=True)):
            params = all_params[row]
            prompt_len = len(params.prompt)
            num_final = len(params.output) - params.num_draft_tokens
            is_empty = slot.num_sent == 0

            prompt_at = len(values)
            if is_empty:
                values += params.prompt
                slot.num_sent = prompt_len
            output_at = len(values)
            values += params.output[slot.num_sent - prompt_len : num_final]
            slot.num_sent = prompt_len + num_final
            drafts_at = len(values)
            if params.num_draft_tokens:
                values += params.output[num_final:]

            job = _Job(row, slot.index, int(is_empty), prompt_at, output_at, drafts_at, len(values))
            values[index * job_size : (index + 1) * job_size] = job
        return values


@triton.jit
def _tally(
    sent: tl.tensor, sampled: tl.tensor, tallies: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a job's new tokens to its slot. Of the jobs that share a slot, only one has any."""
    pdl_wait(PDL)
    job = sent + tl.program_id(0) * _JOB_SIZE
    own = tallies + tl.load(job + _SLOT).to(tl.int64) * VOCAB
    lanes = tl.arange(0, BLOCK)
    if tl.load(job + _CLEARS_SLOT) != 0:
        for first in range(0, VOCAB, BLOCK):
            tl.store(own + first + lanes, 0, first + lanes < VOCAB)
    tl.debug_barrier()

    output_at = tl.load(job + _OUTPUT_AT)
    end = tl.load(job + _DRAFTS_AT)
    for first in range(tl.load(job + _PROMPT_AT), end, BLOCK):
        at = first + lanes
        tally = own + resolve_placeholders(tl.load(sent + at, at < end, 0), sampled)
        tl.atomic_or(tally, 1, at < output_at, sem="relaxed")
        tl.atomic_add(tally, 2, (at >= output_at) & (at < end), sem="relaxed")


@triton.jit
def _penalise(
    sent: tl.tensor, tallies: tl.tensor, settings: tl.tensor, logits: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has one chunk of one job's logits."""
    pdl_wait(PDL)
    job = sent + tl.program_id(1) * _JOB_SIZE
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(job + _SLOT).to(tl.int64)
    tally = tl.load(tallies + slot * VOCAB + tokens, tokens < VOCAB, 0)
    for at in range(tl.load(job + _DRAFTS_AT), tl.load(job + _END)):
        tally += tl.where(tokens == tl.load(sent + at), 2, 0)

    row = tl.load(job + _ROW).to(tl.int64)
    own = settings + row * SETTINGS
    repetition = tl.load(own + REPETITION).to(tl.float32)
    frequency = tl.load(own + FREQUENCY).to(tl.float32)
    seen = tally > 0
    count = (tally >> 1).to(tl.float32)
    old = tl.load(logits + row * VOCAB + tokens, seen, 0.0)
    new = tl.where(old > 0, tl.div_rn(old, repetition), old * repetition) - frequency * count
    new -= tl.where(count > 0, tl.load(own + PRESENCE).to(tl.float32), 0.0)
    new = tl.minimum(tl.maximum(new, -_LARGEST), _LARGEST)
    tl.store(logits + row * VOCAB + tokens, new, seen & (old > float("-inf")))
