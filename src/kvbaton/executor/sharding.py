"""A rank's buffers for the graph's activations, and the collectives that fill them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.executor.collectives import Collectives
from kvbaton.executor.shared_exchange import share_exchange
from kvbaton.kernels.exchange import GatherColumns, GatherEmbeddings, ScatterResults
from kvbaton.kernels.interface import Backend, BatchLimits
from kvbaton.kernels.ops import Embedding, ExpertsOp, HostCall, Matrix, Op
from kvbaton.models.architecture import Architecture
from kvbaton.models.buffers import is_exchanged
from kvbaton.models.symbols import Activation


class ShardedActivation(NamedTuple):
    """An activation on one rank. With nothing to exchange, `written` and `read` are one tensor."""

    written: Tensor  # by an operation; usually this rank's columns
    read: Tensor  # by an operation; usually all columns
    # Given the writer, it returns the operations that fill `read` from every rank's `written`.
    exchange: Callable[[Op[Tensor]], list[Op[Tensor]]] = lambda _: []


class Sharder:
    """Allocates one rank's activations, and makes the operations by which ranks exchange them.

    Ranks on one host's CPU exchange them through shared memory, and others through `collectives`.
    All ranks must make the same calls in the same order, and all of them before the first step.
    """

    def __init__(
        self,
        backend: Backend,
        collectives: Collectives,
        architecture: Architecture,
        limits: BatchLimits,
        operand_dtype: torch.dtype,
    ) -> None:
        self._backend = backend
        self._collectives = collectives
        self._shard = collectives.shard
        self._architecture = architecture
        self._limits = limits
        self._operand_dtype = operand_dtype
        self._max_sent_bytes = 0  # by one rank in one all-gather
        self.first_expert = self._shard.experts(architecture).start  # under expert parallelism

    def allocate(self, activation: Activation) -> ShardedActivation:
        max_rows = (
            self._limits.max_logits_rows if activation.logits_only else self._limits.max_tokens
        )
        max_rows *= activation.rows_per_token
        dtype = self._dtype_of(activation)
        parts = [self._shard.part_of(run, self._architecture) for run in activation.columns]
        own = self._backend.zeros([max_rows, sum(map(len, parts))], dtype)
        if not is_exchanged(activation, self._shard):
            return ShardedActivation(own, own)
        whole = self._backend.zeros([max_rows, activation.width], dtype)
        if activation.is_scattered:
            return ShardedActivation(whole, own, self._scatter_results(activation, whole, own))
        gather = self._gather_columns(activation, own, whole)
        return ShardedActivation(own, whole, lambda _: [gather])

    def embedding(
        self, table: Matrix[Tensor], scale: float, activation: Activation, hidden: ShardedActivation
    ) -> list[Op[Tensor]]:
        """Ranks share the table by tokens, so each looks up its own, and the results are added."""
        if self._shard.ranks == 1:
            return [Embedding(table=table, scale=scale, out=hidden.read)]
        tokens = self._shard.even_part(self._architecture.vocab_size)
        (run,) = activation.columns
        columns = self._shard.part_of(run, self._architecture)
        look_up = Embedding(table=table, scale=scale, first_token=tokens.start, out=hidden.read)
        if exchange := share_exchange(self._collectives, hidden.read):
            gather = GatherEmbeddings(
                own=hidden.written,
                first_column=columns.start,
                exchange=exchange,
                first_token=tokens.start,
                end_token=tokens.stop,
                vocab_size=self._architecture.vocab_size,
                out=hidden.read,
            )
            return [look_up, gather]
        self._max_sent_bytes = max(self._max_sent_bytes, hidden.read.nbytes)

        def sum_over_ranks(num_rows: int) -> None:
            # All but one rank give zeros, and a sum of integers keeps every bit.
            bits = hidden.read[:num_rows].view(torch.int32)
            torch.sum(self._all_gather(bits, bits.shape[1]), 0, dtype=torch.int32, out=bits)
            hidden.written[:num_rows] = hidden.read[:num_rows, columns.start : columns.stop]

        return [
            *self._broadcast_samples(),
            look_up,
            HostCall(action=sum_over_ranks, out=hidden.read),
        ]

    def _dtype_of(self, activation: Activation) -> torch.dtype:
        if activation.is_integer:
            return torch.int32
        return self._operand_dtype if activation.is_operand else torch.float32

    def _gather_columns(self, activation: Activation, own: Tensor, whole: Tensor) -> Op[Tensor]:
        (run,) = activation.columns
        widths = [len(each.part_of(run, self._architecture)) for each in self._shard.everyone()]
        if exchange := share_exchange(self._collectives, whole):
            return GatherColumns(
                own=own,
                first_column=sum(widths[: self._shard.rank]),
                exchange=exchange,
                rows_per_token=activation.rows_per_token,
                logits_only=activation.logits_only,
                out=whole,
            )
        widest = max(widths)
        self._max_sent_bytes = max(self._max_sent_bytes, len(own) * widest * own.dtype.itemsize)

        def gather(num_tokens: int) -> None:
            num_rows = num_tokens * activation.rows_per_token
            received = self._all_gather(own[:num_rows], widest)
            pieces = [padded[:, :width] for padded, width in zip(received, widths, strict=True)]
            torch.cat(pieces, dim=1, out=whole[:num_rows])

        return HostCall(action=gather, logits_only=activation.logits_only, out=whole)

    def _scatter_results(
        self, activation: Activation, whole: Tensor, own: Tensor
    ) -> Callable[[Op[Tensor]], list[Op[Tensor]]]:
        (run,) = activation.columns
        parts = [each.part_of(run, self._architecture) for each in self._shard.everyone()]
        exchange = share_exchange(self._collectives, whole)

        def through_shared_memory(writer: Op[Tensor]) -> list[Op[Tensor]]:
            assert exchange
            names = [field.name for field in dataclasses.fields(ExpertsOp) if field.name != "out"]
            routing = {name: getattr(writer, name) for name in names}
            scatter = ScatterResults(
                results=whole,
                first_column=parts[self._shard.rank].start,
                first_expert=self.first_expert,
                end_expert=self._shard.experts(self._architecture).stop,
                exchange=exchange,
                out=own,
                **routing,
            )
            return [scatter]

        if exchange:
            return through_shared_memory
        widest = max(map(len, parts))
        self._max_sent_bytes = max(self._max_sent_bytes, len(own) * widest * own.dtype.itemsize)

        def scatter(num_tokens: int) -> None:
            # All but one rank give zero bits, and a sum of integers keeps every bit. This is an
            # all-gather backwards, so the two buffers change places.
            num_rows = num_tokens * activation.rows_per_token
            sent = self._receive_buffer[: len(parts) * num_rows * widest * own.dtype.itemsize]
            received = self._send_buffer[: len(sent) // len(parts)]
            by_rank = sent.view(own.dtype).view(len(parts), num_rows, widest)
            for padded, part in zip(by_rank, parts, strict=True):
                padded[:, : len(part)] = whole[:num_rows, part.start : part.stop]
            self._collectives.reduce_scatter(sent.view(torch.int32), received.view(torch.int32))
            own[:num_rows] = received.view(own.dtype).view(num_rows, widest)[:, : own.shape[1]]

        return lambda _: [HostCall(action=scatter, out=own)]

    def _broadcast_samples(self) -> list[Op[Tensor]]:
        """Only the leader samples, and on a GPU a batch can hold placeholders for its samples."""
        sampled_tokens = self._backend.sampled_tokens()
        if sampled_tokens is None:
            return []
        row = sampled_tokens[None]
        self._max_sent_bytes = max(self._max_sent_bytes, row.nbytes)

        def take_from_leader(_: int) -> None:
            row.copy_(self._all_gather(row, row.shape[1])[0])

        return [HostCall(action=take_from_leader, out=row)]

    def _all_gather(self, values: Tensor, width: int) -> Tensor:
        """Returns [rank, row, width]. All ranks must send as much, so rows are padded."""
        size = len(values) * width * values.dtype.itemsize
        sent = self._send_buffer[:size]
        received = self._receive_buffer[: size * self._shard.ranks]
        sent.view(values.dtype).view(-1, width)[:, : values.shape[1]] = values
        self._collectives.all_gather(sent, received)
        return received.view(values.dtype).view(self._shard.ranks, -1, width)

    # These two are made in the first step, when every size is known.

    @functools.cached_property
    def _send_buffer(self) -> Tensor:
        return self._backend.zeros([self._max_sent_bytes], torch.uint8)

    @functools.cached_property
    def _receive_buffer(self) -> Tensor:
        return self._backend.zeros([self._max_sent_bytes * self._shard.ranks], torch.uint8)
