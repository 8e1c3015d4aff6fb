"""A part of a sequence's tokens that costs the same to make whatever its length."""

from collections.abc import Iterator, Sequence
from typing import overload


class TokenView(Sequence[int]):
    """Reads as `tokens[start:stop] + draft_tokens`, but copies only what is asked for.

    Tokens that are appended to `tokens` later do not show in it.
    """

    __slots__ = ("_draft_tokens", "_start", "_stop", "_tokens")

    def __init__(
        self, tokens: list[int], start: int, stop: int, draft_tokens: Sequence[int] = ()
    ) -> None:
        self._tokens = tokens
        self._start = start
        self._stop = stop
        self._draft_tokens = draft_tokens

    def __len__(self) -> int:
        return self._stop - self._start + len(self._draft_tokens)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        positions = range(self._start, self._stop + len(self._draft_tokens))
        if not isinstance(index, slice):
            return self._token_at(positions[index])
        wanted = positions[index]
        if wanted.step == 1 and wanted.stop <= self._stop:
            return self._tokens[wanted.start : wanted.stop]
        return [self._token_at(position) for position in wanted]

    def __iter__(self) -> Iterator[int]:
        tokens = self._tokens[self._start : self._stop]
        tokens += self._draft_tokens
        return iter(tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _token_at(self, position: int) -> int:
        if position < self._stop:
            return self._tokens[position]
        return self._draft_tokens[position - self._stop]
