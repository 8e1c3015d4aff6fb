"""Asks llguidance about small schemas, so that regexes and numbers mean here what they do there."""

import functools
import json
from typing import Any, Literal

from llguidance import LLMatcher

Finding = Literal["satisfiable", "empty", "unsupported"]


def probe(schema: dict[str, Any]) -> Finding:
    """Tells whether some value fits the schema, or none, or llguidance cannot compile it."""
    return _probe(json.dumps(schema))


@functools.lru_cache(4096)
def matches(pattern: str, text: str) -> bool:
    """Whether the pattern, which llguidance must support, matches the text."""
    # No object can both have a property of this name, and none whose name matches.
    schema = {"type": "object", "patternProperties": {pattern: False}, "required": [text]}
    return probe(schema) == "empty"


@functools.lru_cache(1024)
def _probe(schema: str) -> Finding:
    fault = LLMatcher.validate_grammar(f"start: %json {schema}")
    if not fault:
        return "satisfiable"
    return "empty" if "JSON schema: Unsatisfiable schema" in fault[:80] else "unsupported"
