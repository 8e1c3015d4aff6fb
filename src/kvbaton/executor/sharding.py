"""A rank's buffers for the graph's activations, and the all-gathers that join their columns."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.executor.collectives import Collectives
from kvbaton.executor.shared_exchange import share_exchange
from kvbaton.kernels.exchange import GatherColumns, GatherEmbeddings
from kvbaton.kernels.interface import Backend, BatchLimits
from kvbaton.kernels.ops import Embedding, HostCall, Matrix, Op
from kvbaton.models.architecture import Architecture
from kvbaton.models.symbols import Activation, Split


class ShardedActivation(NamedTuple):
    """An activation on one rank. With nothing to gather, `own` and `whole` are one tensor."""

    own: Tensor  # what an operation writes
    whole: Tensor  # what an operation reads
    all_gather: list[Op[Tensor]]  # fills `whole` from every rank's `own`; may be empty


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

    def allocate(self, activation: Activation) -> ShardedActivation:
        max_rows = (
            self._limits.max_logits_rows if activation.logits_only else self._limits.max_tokens
        )
        max_rows *= activation.rows_per_token
        dtype = self._operand_dtype if activation.is_operand else torch.float32
        parts = [self._shard.part_of(run, self._architecture) for run in activation.columns]
        own = self._backend.zeros([max_rows, sum(map(len, parts))], dtype)
        is_replicated = all(run.split is Split.NONE for run in activation.columns)
        if self._shard.ranks == 1 or activation.stays_on_rank or is_replicated:
            return ShardedActivation(own, own, [])
        whole = self._backend.zeros([max_rows, activation.width], dtype)
        return ShardedActivation(own, whole, [self._gather_columns(activation, own, whole)])

    def embedding(
        self, table: Matrix[Tensor], activation: Activation, hidden: ShardedActivation
    ) -> list[Op[Tensor]]:
        """Ranks share the table by tokens, so each looks up its own, and the results are added."""
        if self._shard.ranks == 1:
            return [Embedding(table=table, out=hidden.whole)]
        tokens = self._shard.even_part(self._architecture.vocab_size)
        (run,) = activation.columns
        columns = self._shard.part_of(run, self._architecture)
        look_up = Embedding(table=table, first_token=tokens.start, out=hidden.whole)
        if exchange := share_exchange(self._collectives, hidden.whole):
            gather = GatherEmbeddings(
                own=hidden.own,
                first_column=columns.start,
                exchange=exchange,
                first_token=tokens.start,
                end_token=tokens.stop,
                vocab_size=self._architecture.vocab_size,
                out=hidden.whole,
            )
            return [look_up, gather]
        self._max_sent_bytes = max(self._max_sent_bytes, hidden.whole.nbytes)

        def sum_over_ranks(num_rows: int) -> None:
            # All but one rank give zeros, and a sum of integers keeps every bit.
            bits = hidden.whole[:num_rows].view(torch.int32)
            torch.sum(self._all_gather(bits, bits.shape[1]), 0, dtype=torch.int32, out=bits)
            hidden.own[:num_rows] = hidden.whole[:num_rows, columns.start : columns.stop]

        return [
            *self._broadcast_samples(),
            look_up,
            HostCall(action=sum_over_ranks, out=hidden.whole),
        ]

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
