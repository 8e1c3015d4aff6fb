"""The prompt tokens that a router has queued on one worker, in the order of their computation."""

from bisect import bisect_left

from kvbaton.protocol.record import Age


class PrefillQueue:
    """Has each sequence's uncached tokens, from its placement until its first token."""

    def __init__(self) -> None:
        self.num_tokens = 0  # of all of them
        # These two lists are parallel, and sorted oldest first.
        self._keys: list[tuple[Age, int]] = []  # with the epoch
        self._lengths: list[int] = []

    def add(self, age: Age, epoch: int, num_tokens: int) -> None:
        index = bisect_left(self._keys, (age, epoch))
        self._keys.insert(index, (age, epoch))
        self._lengths.insert(index, num_tokens)
        self.num_tokens += num_tokens

    def remove(self, age: Age, epoch: int) -> None:
        """It must have been added with this age."""
        index = bisect_left(self._keys, (age, epoch))
        del self._keys[index]
        self.num_tokens -= self._lengths.pop(index)

    def delay_tokens(self, age: Age, num_tokens: int) -> int:
        """Counts the waiting that one more prompt would bring, in tokens.

        It would wait for the older prompts. Each younger one would wait for it, which counts up to
        the length of those, so that prompts of about equal length still spread over the workers.
        """
        index = bisect_left(self._keys, (age, 0))
        num_tokens_ahead = sum(self._lengths[:index])
        num_passed = len(self._keys) - index
        return min(self.num_tokens, num_tokens_ahead + num_passed * num_tokens)
