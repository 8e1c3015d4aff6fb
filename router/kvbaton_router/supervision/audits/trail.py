"""What a router notes of a sequence that it will audit: its logprobs, and where its KV has been."""

from collections import Counter
from dataclasses import dataclass, field

from kvbaton.protocol.messages import Hello, Started, Token
from kvbaton.protocol.origins import Origins
from kvbaton.protocol.prefix_query import Tier

_TIER_NAMES: dict[str, str] = {Tier.PEER: "a peer", Tier.HOST: "host memory", Tier.DISK: "the disk"}
_MAX_DESCRIBED_LEGS = 8

# The logprob of the token at each position.
Scores = dict[int, float]


@dataclass(slots=True)
class Leg:
    """The time in which a sequence had one set of blocks on one worker."""

    worker: Hello
    own_origin: str  # the worker's at that time
    first_position: int  # of the tokens that it may have sampled
    origins: Origins  # of the KV in those blocks
    started: Started | None  # None if a handoff brought the KV

    @property
    def num_cached_tokens(self) -> int:
        return self.started.cached_tokens if self.started else self.first_position

    @property
    def has_used_disk(self) -> bool:
        return self.started is not None and Tier.DISK in dict(self.started.fetched)

    def describe(self, *, is_first: bool) -> str:
        if self.started is None:
            return f"handoff to {self.worker.id}"
        parts = [f"{self.started.cached_tokens} tokens cached"]
        for tier, num_tokens in self.started.fetched:
            parts.append(f"{num_tokens} from {_TIER_NAMES.get(tier, 'a tier')}")
        beginning = "" if is_first else "recompute on "
        return f"{beginning}{self.worker.id} ({', '.join(parts)})"


@dataclass(slots=True)
class Trail:
    legs: list[Leg] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)

    def add_token(self, token: Token) -> None:
        if token.logprob is not None:
            self.scores[token.position] = token.logprob

    def legs_up_to(self, position: int) -> list[Leg]:
        """The last of them has sampled the token at that position."""
        return [leg for leg in self.legs if leg.first_position <= position]

    def num_tokens_by_worker(self) -> Counter[str]:
        ends = [leg.first_position for leg in self.legs[1:]] + [max(self.scores) + 1]
        counts: Counter[str] = Counter()
        for leg, end in zip(self.legs, ends, strict=True):
            counts[leg.worker.id] += end - leg.first_position
        return counts


def describe_path(legs: list[Leg]) -> str:
    steps = [leg.describe(is_first=leg is legs[0]) for leg in legs]
    if len(steps) > _MAX_DESCRIBED_LEGS:
        steps[1 : 2 - _MAX_DESCRIBED_LEGS] = ["..."]
    return ", ".join(steps)
