"""The ids of tool calls, in replies and in the history that a template gets."""

import hashlib
from collections.abc import Iterable
from typing import Any

Turn = dict[str, Any]

_SHORT_LENGTH = 9


class CallIds:
    """Ids like OpenAI's, for templates that take any."""

    def new(self, digest: str, name: str, number: int) -> str:
        """`digest` is in hex and unique to the call, and `number` counts up from `next_number`."""
        return f"call_{digest[:24]}"

    def next_number(self, earlier_ids: Iterable[str]) -> int:
        return 0

    def for_template(self, turns: list[Turn]) -> list[Turn]:
        """Replaces the ids that the template would refuse, or that the model would not know."""
        return turns


class ShortIds(CallIds):
    """Mistral's templates take only ids of nine letters or digits."""

    def new(self, digest: str, name: str, number: int) -> str:
        return digest[:_SHORT_LENGTH]

    def for_template(self, turns: list[Turn]) -> list[Turn]:
        return list(map(_with_short_ids, turns))


def _with_short_ids(turn: Turn) -> Turn:
    turn = dict(turn)
    if "tool_calls" in turn:
        turn["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
    if "tool_call_id" in turn:
        turn["tool_call_id"] = _short_id(turn["tool_call_id"])
    return turn


def _short_id(call_id: str) -> str:
    if len(call_id) == _SHORT_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_LENGTH]
