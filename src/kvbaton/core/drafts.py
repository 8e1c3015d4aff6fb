"""Proposes draft tokens for speculative decoding by n-gram lookup, with no draft model."""

from array import array

# A step with no more rows than this is bound by reading the weights, so draft tokens cost little.
MEMORY_BOUND_ROWS = 16

_MAX_NGRAM = 4
_MIN_NGRAM = 2
_MIN_DRAFT_LIMIT = 2
_TOKEN_BYTES = 4
_SEARCHED_BYTES = _TOKEN_BYTES << 15  # only a sequence's latest tokens are searched


class Drafter:
    """Finds where one sequence's last few tokens occurred before, and proposes what followed."""

    def __init__(self) -> None:
        self._history = bytearray()  # the tokens as bytes, which `rfind` searches quickly
        self._draft_limit = _MIN_DRAFT_LIMIT  # a rejected draft token wastes a row of the step

    def propose(self, tokens: list[int], max_drafts: int) -> list[int]:
        """`tokens` is the whole sequence, and must only have grown since the last call."""
        num_known = len(self._history) // _TOKEN_BYTES
        self._history += array("i", tokens[num_known:]).tobytes()
        for ngram_len in range(min(_MAX_NGRAM, len(tokens) - 1), _MIN_NGRAM - 1, -1):
            match_end = self._find_earlier(ngram_len)
            if match_end is not None:
                following = tokens[match_end : match_end + max_drafts]
                # A match near the end is taken for a cycle, which would go on repeating itself.
                repeated = following * max_drafts
                return repeated[: min(max_drafts, self._draft_limit)]
        return []

    def observe(self, num_drafted: int, num_accepted: int) -> None:
        """Drafts more after a step that accepted all, and otherwise about as many as it did."""
        if num_accepted == num_drafted:
            self._draft_limit = 2 * num_drafted + 1
        else:
            self._draft_limit = max(_MIN_DRAFT_LIMIT, num_accepted + 1)

    def _find_earlier(self, ngram_len: int) -> int | None:
        """Returns the position that follows the latest earlier occurrence of the last n-gram."""
        history = self._history
        ngram = history[-_TOKEN_BYTES * ngram_len :]
        search_from = max(0, len(history) - _SEARCHED_BYTES)
        offset = history.rfind(ngram, search_from, len(history) - _TOKEN_BYTES)
        if offset < 0 or offset % _TOKEN_BYTES:
            return None
        return offset // _TOKEN_BYTES + ngram_len
