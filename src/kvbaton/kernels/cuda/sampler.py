"""The host's side of sampling: it sends parameters, queues the kernels and reads the samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.kernels.cuda import sampler_kernels as kernels
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.penalties import Penalties, penalised_rows
from kvbaton.kernels.cuda.ranking import BUCKETS
from kvbaton.kernels.interface import Sample, SampleParams

_MAX_ROWS = 4096
_MAX_CHUNK = 4096  # logits that one Triton program scans
_RESULT_WIDTH = 2 * kernels.TOP.value  # pairs of a token and its logprob


class _Packed(NamedTuple):
    settings: NDArray[np.float64]  # a row for each sample, as `sampler_kernels` describes it
    biases: NDArray[np.int32]  # sample after sample


class Sampler:
    """Samples on the GPU, and never makes the host wait while it queues the work."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Tensor] = {}
        # CUDA graphs point at this buffer, so it must never grow.
        self.sampled = self._buffer("sampled", _MAX_ROWS, torch.int32)
        self._penalties = Penalties(device, self.sampled)

    def queue(self, logits: Tensor, params: Sequence[SampleParams]) -> Callable[[], list[Sample]]:
        if len(params) > _MAX_ROWS or any(each.logprobs >= kernels.TOP.value for each in params):
            raise ValueError("too many rows or logprobs for the sampler")
        size = len(params) * _RESULT_WIDTH
        results = self._buffer("results", size, torch.int32)[:size]
        if params:
            self._launch(logits, params, results)
        wait = self._device.download(results)
        vocab_size = logits.shape[1]
        return lambda: _read(wait().reshape(-1, _RESULT_WIDTH), params, vocab_size)

    def _launch(self, logits: Tensor, params: Sequence[SampleParams], results: Tensor) -> None:
        num_rows = len(params)
        vocab_size = logits.shape[1]
        packed = _pack(params, vocab_size)
        settings = self._upload("settings", packed.settings, torch.float64)
        adjusted = self._adjust(logits, params, settings, packed.biases)

        chunk = min(_MAX_CHUNK, max(512, triton.next_power_of_2(vocab_size)))
        num_chunks = triton.cdiv(vocab_size, chunk)
        by_chunk = (num_chunks, num_rows)
        padded_chunks = triton.next_power_of_2(num_chunks)
        sums = self._buffer("sums", num_rows * padded_chunks * 2, torch.float32)
        members = self._buffer("members", num_rows * vocab_size, torch.int64)
        keys = self._buffer("keys", num_rows * padded_chunks * kernels.TOP.value, torch.int64)
        shared = {
            "settings": settings,
            "adjusted": adjusted,
            "keys": keys,
            "histograms": self._buffer("histograms", num_rows * 2 * BUCKETS.value, torch.int64),
            "VOCAB": vocab_size,
            "CHUNK": chunk,
            "CHUNKS": padded_chunks,
        }
        self._device.launch(kernels.scan, by_chunk, logits=logits, sums=sums, num_warps=8, **shared)
        if any(each.temperature for each in params):
            self._device.launch(kernels.count, by_chunk, num_warps=8, **shared)
        self._device.launch(
            kernels.choose,
            grid=(num_rows,),
            logits=logits,
            sums=sums,
            members=members,
            sampled=self.sampled,
            results=results,
            num_warps=16,
            **shared,
        )

    def _adjust(
        self,
        logits: Tensor,
        params: Sequence[SampleParams],
        settings: Tensor,
        biases: NDArray[np.int32],
    ) -> Tensor:
        """Returns a copy with masks, biases and penalties applied, or `logits` if none apply."""
        num_rows = len(params)
        vocab_size = logits.shape[1]
        size = num_rows * vocab_size
        has_masks = any(each.allowed for each in params)
        penalised = penalised_rows(params)
        if not has_masks and len(biases) == 0 and not penalised:
            return logits
        adjusted = self._buffer("adjusted", size, torch.float32)[:size].view(num_rows, vocab_size)
        adjusted.copy_(logits[:num_rows])
        if has_masks:
            self._mask(adjusted, params)
        if len(biases):
            self._device.launch(
                kernels.add_bias,
                grid=(num_rows,),
                settings=settings,
                biases=self._upload("biases", biases, torch.int32),
                adjusted=adjusted,
                VOCAB=vocab_size,
                BLOCK=1024,
            )
        if penalised:
            self._penalties.apply(adjusted, penalised, params, settings)
        return adjusted

    def _mask(self, logits: Tensor, params: Sequence[SampleParams]) -> None:
        num_rows, vocab_size = logits.shape
        everything = b"\xff" * (triton.cdiv(vocab_size, 32) * 4)
        joined = bytearray().join(each.allowed or everything for each in params)
        words = np.frombuffer(joined, np.int32)
        sent = self._upload("masks", words, torch.int32)[: len(words)]
        bits = (sent[:, None] >> torch.arange(32, dtype=torch.int32, device=sent.device)) & 1
        logits.masked_fill_(bits.view(num_rows, -1)[:, :vocab_size] == 0, -math.inf)

    def _upload(self, name: str, values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        buffer = self._buffer(name, len(values), dtype)
        self._device.upload(values, buffer)
        return buffer

    def _buffer(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """Returns the buffer of that name, which grows to hold at least `size` values."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.zeros(size, dtype=dtype, device=self._device.place)
        return self._buffers[name]


def _pack(all_params: Sequence[SampleParams], vocab_size: int) -> _Packed:
    settings: list[float] = []
    biases: list[int] = []
    for params in all_params:
        bias_at = len(biases)
        if params.bias:
            biases += _bias_words(params)
        settings += [
            1 / params.temperature if params.temperature else 0.0,
            params.top_k,
            params.top_p,
            params.min_p,
            params.uniform,
            min(params.logprobs, vocab_size),
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            bias_at,
            len(biases),
        ]
    return _Packed(np.array(settings, np.float64), np.array(biases, np.int32))


def _bias_words(params: SampleParams) -> list[int]:
    """Returns each biased token once, followed by the bits of its total bias."""
    totals: dict[int, float] = defaultdict(float)
    for token, bias in params.bias:
        totals[token] += bias
    bits = np.array(list(totals.values()), np.float32).view(np.int32).tolist()
    return [word for pair in zip(totals, bits, strict=True) for word in pair]


def _read(
    results: NDArray[np.int32], all_params: Sequence[SampleParams], vocab_size: int
) -> list[Sample]:
    samples = []
    for row, (token, params) in enumerate(zip(results[:, 0].tolist(), all_params, strict=True)):
        if token < 0 or params.logprobs < 0:
            samples.append(Sample(token, 0.0, []))
            continue
        pairs = results[row, : 2 + 2 * min(params.logprobs, vocab_size)]
        tokens = pairs[::2].tolist()
        logprobs = pairs.view(np.float32)[1::2].tolist()
        alternatives = list(zip(tokens[1:], logprobs[1:], strict=True))
        samples.append(Sample(token, logprobs[0], alternatives))
    return samples
