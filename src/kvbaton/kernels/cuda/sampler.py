"""The host's side of sampling: it sends the draws, queues the kernels and reads their results."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.kernels.cuda import draws as kernels
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.ranking import BUCKETS
from kvbaton.kernels.interface import Sample, SampleParams

_MAX_ROWS = 4096
_CHUNK = 4096


class Sampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._scratch: dict[str, Tensor] = {}
        self.sampled = self._room("sampled", _MAX_ROWS, torch.int32)  # graphs point at it

    def queue(self, logits: Tensor, draws: Sequence[SampleParams]) -> Callable[[], list[Sample]]:
        if len(draws) > _MAX_ROWS or any(draw.logprobs >= kernels.TOP.value for draw in draws):
            raise ValueError("too many draws or logprobs for the sampler")
        width = 2 * kernels.TOP.value
        results = self._room("results", len(draws) * width, torch.int32)[: len(draws) * width]
        if draws:
            self._launch(logits, draws, results)
        wait, vocab = self._device.download(results), logits.shape[1]
        return lambda: _read(wait().reshape(-1, width), draws, vocab)

    def _launch(self, logits: Tensor, draws: Sequence[SampleParams], results: Tensor) -> None:
        launch, rows, vocab = self._device.launch, len(draws), logits.shape[1]
        described, listed = _describe(draws, vocab)
        settings, adjusted = self._send("settings", described, torch.float64), logits
        masked = any(draw.allowed for draw in draws)
        if len(listed) or masked:
            adjusted = self._room("adjusted", rows * vocab, torch.float32)
            adjusted[: rows * vocab] = logits[:rows].flatten()
        if masked:
            self._mask(adjusted[: rows * vocab].view(rows, vocab), draws)
        if len(listed):
            lists = self._send("lists", listed, torch.int32)
            marks = self._room("marks", rows * vocab, torch.int32)
            launch(
                kernels.adjust, (rows,), settings, lists, self.sampled, adjusted, marks, vocab, 1024
            )

        chunk = min(_CHUNK, max(512, triton.next_power_of_2(vocab)))
        grid = (triton.cdiv(vocab, chunk), rows)
        chunks = triton.next_power_of_2(grid[0])
        shape = (vocab, chunk, chunks)
        sums = self._room("sums", rows * chunks * 2, torch.float32)
        keys = self._room("keys", rows * chunks * kernels.TOP.value, torch.int64)
        histograms = self._room("histograms", rows * 2 * BUCKETS.value, torch.int64)
        members = self._room("members", rows * vocab, torch.int64)
        scanned = (settings, logits, adjusted, sums, keys, histograms)
        launch(kernels.scan, grid, *scanned, *shape, num_warps=8)
        if any(draw.temperature for draw in draws):
            launch(kernels.count, grid, settings, adjusted, keys, histograms, *shape, num_warps=8)
        launch(
            kernels.choose, (rows,), *scanned, members, self.sampled, results, *shape, num_warps=16
        )

    def _mask(self, logits: Tensor, draws: Sequence[SampleParams]) -> None:
        rows, vocab = logits.shape
        everything = b"\xff" * (triton.cdiv(vocab, 32) * 4)
        joined = bytearray().join(draw.allowed or everything for draw in draws)
        words = np.frombuffer(joined, np.int32)
        sent = self._send("masks", words, torch.int32)[: len(words)]
        bits = sent[:, None] >> torch.arange(32, dtype=torch.int32, device=sent.device) & 1
        logits.masked_fill_(bits.view(rows, -1)[:, :vocab] == 0, -math.inf)

    def _send(self, name: str, values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        room = self._room(name, len(values), dtype)
        self._device.upload(values, room)
        return room

    def _room(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        if name not in self._scratch or len(self._scratch[name]) < size:
            self._scratch[name] = torch.zeros(size, dtype=dtype, device=self._device.place)
        return self._scratch[name]


def _describe(
    draws: Sequence[SampleParams], vocab: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """The kernels' `settings` and `lists`."""
    settings: list[float] = []
    lists: list[int] = []
    for draw in draws:
        edges = [len(lists)]
        for part in (_bias_words(draw) if draw.bias else (), draw.prompt, draw.output):
            lists += part
            edges.append(len(lists))
        coldness = 1 / draw.temperature if draw.temperature else 0.0
        settings += (coldness, draw.top_k, draw.top_p, draw.min_p, draw.uniform)
        settings += (min(draw.logprobs, vocab), draw.repetition_penalty, draw.frequency_penalty)
        settings += (draw.presence_penalty, *edges)
    return np.array(settings, np.float64), np.array(lists, np.int32)


def _bias_words(draw: SampleParams) -> list[int]:
    totals: dict[int, float] = defaultdict(float)
    for token, bias in draw.bias:
        totals[token] += bias
    bits = np.array(list(totals.values()), np.float32).view(np.int32).tolist()
    return [word for pair in zip(totals, bits, strict=True) for word in pair]


def _read(results: NDArray[np.int32], draws: Sequence[SampleParams], vocab: int) -> list[Sample]:
    samples = []
    for row, (token, draw) in enumerate(zip(results[:, 0].tolist(), draws, strict=True)):
        if token < 0 or draw.logprobs < 0:
            samples.append(Sample(token, 0.0, []))
            continue
        pairs = results[row, : 2 + 2 * min(draw.logprobs, vocab)]
        tokens, logprobs = pairs[::2].tolist(), pairs.view(np.float32)[1::2].tolist()
        samples.append(Sample(token, logprobs[0], list(zip(tokens[1:], logprobs[1:], strict=True))))
    return samples
