"""Fits a request's reasoning effort to a template that knows only some of the efforts."""

import re
from typing import Any

from kvbaton_router.text.template import ChatTemplate

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_QUOTED_EFFORT = re.compile(rf"""['"]({"|".join(_EFFORTS)})['"]""")


def with_known_effort(variables: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """Gives the nearest effort that the template names, and of two such the higher.

    Qwen3.8's template refuses any other effort, and GLM-5.2's takes any other for its highest.
    """
    asked = variables.get("reasoning_effort")
    if asked not in _EFFORTS or "reasoning_effort" not in template.variables:
        return variables
    known = {_EFFORTS.index(each) for each in _QUOTED_EFFORT.findall(template.text)}
    if len(known) < 2:  # it names at most a default, and so has no list
        return variables
    nearest = min(known, key=lambda level: (abs(level - _EFFORTS.index(asked)), -level))
    return variables | {"reasoning_effort": _EFFORTS[nearest]}
