"""Counters for logic that does no I/O: plain numbers, exported as `kvbaton_<field>_total`."""

from collections.abc import Iterator
from dataclasses import field, fields
from typing import Any


def counter(description: str) -> Any:
    """Declares a field of a dataclass as a counter. The field's name is part of the metric's."""
    return field(default=0, metadata={"description": description})


def read_counters(counters: Any) -> Iterator[tuple[str, str, float]]:
    """Yields the name, the description and the value of each counter of such a dataclass."""
    for each in fields(counters):
        yield each.name, each.metadata["description"], getattr(counters, each.name)
