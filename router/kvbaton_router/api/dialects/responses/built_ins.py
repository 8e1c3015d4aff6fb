"""The tools that OpenAI defines and the client runs, as the functions that a model sees."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from kvbaton_router.api.dialects.responses.tools import BuiltInTool, ShellEnvironment
from kvbaton_router.api_types.fields import Json, without_nulls

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_COUNT = {"type": "integer", "minimum": 1, "maximum": 10**9}


class _Shell(msgspec.Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShell(msgspec.Struct):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None


class _Patch(msgspec.Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


def _shell_fields(arguments: str) -> Json:
    action = msgspec.structs.asdict(msgspec.json.decode(arguments, type=_Shell))
    return {"action": action, "environment": None}


def _local_shell_fields(arguments: str) -> Json:
    action = msgspec.structs.asdict(msgspec.json.decode(arguments, type=_LocalShell))
    return {"action": {"type": "exec", **without_nulls(action), "env": {}}}


def _patch_fields(arguments: str) -> Json:
    operation = msgspec.structs.asdict(msgspec.json.decode(arguments, type=_Patch))
    if operation["type"] == "delete_file":
        del operation["diff"]
    return {"operation": operation}


def _search_fields(arguments: str) -> Json:
    return {"execution": "client", "arguments": msgspec.json.decode(arguments, type=dict)}


class BuiltIn(NamedTuple):
    id_prefix: str  # of its calls' items
    description: str
    properties: Json
    required: list[str]
    # From a call's arguments to the fields of its item. It raises ValueError if they do not fit.
    item_fields: Callable[[str], Json]


BUILT_INS = {
    "shell": BuiltIn(
        "sh",
        "Runs shell commands in order, and returns the output and the exit code of each.",
        {"commands": _TEXTS, "timeout_ms": _COUNT, "max_output_length": _COUNT},
        ["commands"],
        _shell_fields,
    ),
    "local_shell": BuiltIn(
        "lsh",
        'Runs a program and returns its output. A command is a list, as in ["bash", "-c", "ls"].',
        {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _COUNT},
        ["command"],
        _local_shell_fields,
    ),
    "apply_patch": BuiltIn(
        "apc",
        "Creates, updates or deletes one file. To create it, give a diff in which each line of the "
        'file follows a "+". To update it, give hunks that each begin with the line "@@", and then '
        'have unchanged lines after a space, removed lines after a "-" and new lines after a "+".',
        {
            "type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
        ["type", "path"],
        _patch_fields,
    ),
    "tool_search": BuiltIn(
        "tsc", "Searches for further tools.", {"query": _TEXT}, ["query"], _search_fields
    ),
}


def as_function(tool: BuiltInTool) -> Json:
    """Returns the function without its name.

    Our own schemas are strict, since an item has no place for other arguments.
    """
    built_in = BUILT_INS[tool.type]
    description = tool.description or built_in.description
    if isinstance(tool.environment, ShellEnvironment):
        for skill in tool.environment.skills:
            description += f"\nThe skill {skill.name} is in {skill.path}: {skill.description}"
    if tool.type == "tool_search" and tool.parameters:
        return {"description": description, "parameters": tool.parameters}
    parameters = {
        "type": "object",
        "properties": built_in.properties,
        "required": built_in.required,
    }
    return {"description": description, "parameters": parameters, "strict": True}


def as_arguments(tool_type: str, action: Json) -> Json:
    """From the action in a call's item back to the arguments that the model wrote."""
    if tool_type == "tool_search":
        return action
    names = BUILT_INS[tool_type].properties
    return {name: action[name] for name in names if action.get(name) is not None}
