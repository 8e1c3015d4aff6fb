"""A prompt as the start of its own reply."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from kvbaton.protocol.messages import Token
from kvbaton_router.text.output import Piece
from kvbaton_router.text.tokenizer import Tokenizer


class Echo:
    def __init__(
        self, tokenizer: Tokenizer, ids: list[int], text: str | None, *, by_token: bool
    ) -> None:
        """`text` is the prompt if it was given as one."""
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        spelled = [utf8.decode(tokenizer.first_bytes_of(ids[0]))]
        spelled += [utf8.decode(tokenizer.bytes_of(token)) for token in ids[1:]]
        spelled[-1] += utf8.decode(b"", final=True)
        self.text = "".join(spelled) if text is None else text
        # What encoding adds, a BOS or a space, is at the start.
        added = sum(map(len, spelled)) - len(self.text)
        ends = accumulate(map(len, spelled)) if by_token else ()
        self._edges = [0, *(max(0, end - added) for end in ends)]
        self._ids = ids

    def pieces(self, scores: Sequence[Token]) -> Iterator[Piece]:
        """`scores` has every token but the first, or none. The last piece has the last token."""
        if len(self._edges) == 1:
            yield Piece(
                Token(0, len(self._ids) - 1, self._ids[-1]), self.text, 0, None, echoed=True
            )
        for position, (start, end) in enumerate(pairwise(self._edges)):
            token = scores[position - 1] if position else Token(0, 0, self._ids[0])
            yield Piece(token, self.text[start:end], start, None, echoed=True)
