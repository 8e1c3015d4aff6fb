"""Checks a change of phase against a table of the changes that are allowed."""

from collections.abc import Mapping, Set
from enum import Enum
from typing import TypeVar

PhaseT = TypeVar("PhaseT", bound=Enum)


class IllegalTransition(Exception):
    """The code tried a change of phase that its table does not list.

    This is always a programming error, and never a peer's fault. Code that handles a message looks
    at the phase first, so a message that is late, repeated or out of order changes no phase.
    """


def transition(table: Mapping[PhaseT, Set[PhaseT]], old: PhaseT, new: PhaseT) -> PhaseT:
    """Returns `new` if the table lets it follow `old`, and otherwise raises IllegalTransition."""
    if new not in table[old]:
        raise IllegalTransition(f"{old} cannot be followed by {new}")
    return new
