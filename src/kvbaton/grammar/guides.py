"""Which tokens a grammar allows next. A guide's state follows from a record's output alone."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher

from kvbaton.grammar.compiler import STACK_BYTES, Compiler
from kvbaton.protocol.record import Sampling


class Guide:
    """One sequence's way through its grammar. Masks are computed while the forward pass runs."""

    def __init__(self, compiler: Compiler, sampling: Sampling, vocab_size: int) -> None:
        self._compiler = compiler
        self._sampling = sampling
        self._nothing = bytes(-(-vocab_size // 32) * 4)  # the mask that allows no token
        self._matcher: LLMatcher | None = None
        self._length = -1  # of the output that `_mask` follows
        self._mask: Future[bytes | None] | None = None
        self._asked = threading.Condition()

    def follow(self, output: list[int], threads: ThreadPoolExecutor) -> "Future[bytes | None]":
        with self._asked:
            if self._mask is None or len(output) != self._length:
                new, self._length = output[max(self._length, 0) :], len(output)
                self._mask = threads.submit(self._advance, self._mask, new, len(output))
                self._asked.notify()
            return self._mask

    def mask(self, length: int) -> bytes | None:
        """On a GPU, this also waits for the step before to deliver its token."""
        with self._asked:
            self._asked.wait_for(lambda: self._length == length)
            assert self._mask
            return self._mask.result()

    def cancel(self) -> None:
        if self._mask:
            self._mask.cancel()

    def _advance(
        self, earlier: "Future[bytes | None] | None", tokens: list[int], length: int
    ) -> bytes | None:
        if earlier:
            earlier.result()
        try:
            matcher = self._matcher or self._compiler.matcher(self._sampling.grammar)
        except ValueError:
            return None
        self._matcher = matcher
        if tokens:
            matcher.consume_tokens(tokens)
        mask = matcher.compute_bitmask()[: len(self._nothing)].ljust(len(self._nothing), b"\0")
        if matcher.is_error():
            return None
        stops = self._sampling.stop_token_ids
        mask = _with_tokens(mask, [self._compiler.tokenizer.eos_token], allowed=False)
        if matcher.is_accepting():
            mask = _with_tokens(mask, stops, allowed=True)
        if length < self._sampling.min_tokens:
            going_on = _with_tokens(mask, stops, allowed=False)
            mask = mask if going_on == self._nothing else going_on  # the grammar prevails
        return None if mask == self._nothing else mask


def _with_tokens(mask: bytes, tokens: Iterable[int], *, allowed: bool) -> bytes:
    """Byte by byte: one large integer would cost more than the mask does, and hold the GIL."""
    edited = bytearray(mask)
    for place, bit in (divmod(token, 8) for token in tokens):
        if place < len(edited):
            edited[place] = edited[place] & ~(1 << bit) | allowed << bit
    return bytes(edited)


class Guides:
    """The guides of a worker's sequences, by id."""

    def __init__(self, compiler: Compiler, vocab_size: int) -> None:
        self._compiler = compiler
        self._vocab_size = vocab_size
        self._guides: dict[int, Guide] = {}
        threading.stack_size(STACK_BYTES)
        # Apart, so that no step waits behind a compilation.
        self._compiling = ThreadPoolExecutor(2, "grammars")
        self._masking = ThreadPoolExecutor(4, "masks")

    def __len__(self) -> int:
        return len(self._guides)

    def open(
        self, seq: int, sampling: Sampling, output: list[int], on_ready: Callable[[], object]
    ) -> None:
        guide = self._guides[seq] = Guide(self._compiler, sampling, self._vocab_size)
        guide.follow(output, self._compiling).add_done_callback(lambda _: on_ready())

    def follow(self, seq: int, output: list[int]) -> None:
        self._guides[seq].follow(output, self._masking)

    def mask(self, seq: int, length: int) -> bytes | None:
        return self._guides[seq].mask(length)

    def close(self, seq: int) -> None:
        self._guides.pop(seq).cancel()
