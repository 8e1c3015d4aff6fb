"""The host's milliseconds in one decode step on the GPU path. It needs no GPU.

The runner and the CUDA back end are the real ones, but every launch and graph replay does nothing.
So the figures leave out the driver's time, and the scheduler's.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.runner import Broadcast, Masks, Runner
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.interface import BatchLimits
from kvbaton.kernels.ops import Embedding
from kvbaton.protocol.record import Sampling, blocks_for

# It is small because the copy of the logits, which is a GPU's work, is done by the host here.
VOCAB_SIZE = 512
_STEPS = 128
_SAMPLINGS = {
    "repetition penalty": Sampling(_STEPS, temperature=0.7, repetition_penalty=1.05),
    "no penalty": Sampling(_STEPS, temperature=0.7),
}


class IdleDevice(Device):
    """Takes uploads, counts their bytes, and computes nothing. So every sample is token 0."""

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.name = "idle device"
        self.architecture = 90
        self.uploaded_bytes = 0

    def activate(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def launch(self, kernel: Any, grid: Sequence[int], **arguments: Any) -> None:
        pass

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def upload(self, values: NDArray[Any], out: Tensor) -> None:
        out.numpy()[: len(values)] = values
        self.uploaded_bytes += values.nbytes

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        return lambda: np.asarray(values)


class _NoMasks:
    def follow(self, seq: int, output: Sequence[int]) -> None:
        pass

    def mask(self, seq: int, length: int) -> bytes:
        return b""


def new_decoder(backend: CudaBackend, limits: BatchLimits) -> Decoder:
    """One operation stands for a model, since a graph's replay costs the same with any number."""
    table = backend.new_matrix(VOCAB_SIZE, VOCAB_SIZE, torch.float16)
    logits = backend.zeros([limits.max_tokens, VOCAB_SIZE], torch.float32)
    decoder = Decoder([Embedding(table=table, out=logits)], backend)
    decoder.program.warm_up(limits)
    return decoder


def new_runner(
    device: Device, max_len: int, masks: Masks | None = None, broadcast: Broadcast = lambda _: None
) -> Runner:
    backend = CudaBackend(device)
    decoder = new_decoder(backend, BatchLimits(256, 256, max_len))
    return Runner(decoder, backend, masks or _NoMasks(), broadcast)


def decode_plans(
    num_sequences: int, context: int, sampling: Sampling, num_steps: int
) -> Iterator[Plan]:
    """The first plan brings the sequences, half prompt and half output, as a handoff would."""
    ids = range(num_sequences)
    tokens = random.Random(0).choices(range(VOCAB_SIZE), k=context)
    new_sequences = [NewSequence(i, list(tokens), context // 2, sampling) for i in ids]
    size = blocks_for(context + num_steps)
    tables = [list(range(i * size, (i + 1) * size)) for i in ids]
    for start in range(context - 1, context - 1 + num_steps):
        yield Plan([], new_sequences, [Chunk(i, start, 1, tables[i], True) for i in ids])
        new_sequences = []


def measure(num_sequences: int, context: int, sampling: Sampling) -> tuple[float, float]:
    """Returns a step's median CPU seconds and mean uploaded bytes. Steps overlap, as usual."""
    device = IdleDevice()
    runner = new_runner(device, context + _STEPS + 1)
    first, *plans = decode_plans(num_sequences, context, sampling, _STEPS + 1)
    finish = runner.start(first)
    device.uploaded_bytes = 0
    times_s = []
    for plan in plans:
        started = time.thread_time()
        finish_next = runner.start(plan)
        finish()
        times_s.append(time.thread_time() - started)
        finish = finish_next
    return statistics.median(times_s), device.uploaded_bytes / len(plans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=64, help="at most 256")
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 4096, 32768])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{f'{arguments.sequences} sequences':20}  context  ms a step  bytes uploaded")
    for name, sampling in _SAMPLINGS.items():
        for context in arguments.contexts:
            step_s, num_bytes = measure(arguments.sequences, context, sampling)
            print(f"{name:20}{context:9,}{1e3 * step_s:11.2f}{num_bytes:16,.0f}", flush=True)


if __name__ == "__main__":
    main()
