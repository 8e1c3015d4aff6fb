"""One tool of each kind that /v1/responses takes, with a call to it and that call's result."""

from typing import NamedTuple

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "description": "Reads a file.", "parameters": PATH}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /(.|\\n)*/'}
TEXT = 'BEGIN\n\t"Grüße" \\ 🙂'
HOSTED = [
    {"type": "web_search", "external_web_access": False},
    {"type": "file_search", "vector_store_ids": ["a"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation"},
    {"type": "mcp", "server_label": "a", "authorization": "a secret"},
    {"type": "computer"},
    {"type": "tool_search"},
    {"type": "shell", "environment": {"type": "container_auto"}},
]


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


def custom(name, **fields):
    return {"type": "custom", "name": name, **fields}


def with_regex(definition):
    return custom("write", format={"type": "grammar", "syntax": "regex", "definition": definition})


class Kind(NamedTuple):
    tool: dict
    function: str  # by the name that the model sees
    arguments: dict  # as the model writes them
    call: dict  # the item, without its ids and status
    output: dict  # the item, without call_id
    shown: str  # what the model reads of the output


def _output(item_type):
    return {"type": item_type, "output": [{"type": "input_text", "text": "dry"}]}


_PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b"}
_COMMANDS = [
    {"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}},
    {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
]
KINDS = {
    "namespace": Kind(
        namespace("files", READ),
        "files__read",
        {"path": "a"},
        {
            "type": "function_call",
            "namespace": "files",
            "name": "read",
            "arguments": '{"path": "a"}',
        },
        _output("function_call_output"),
        "dry",
    ),
    "custom": Kind(
        custom("edit", format=LARK),
        "edit",
        {"input": TEXT},
        {"type": "custom_tool_call", "name": "edit", "input": TEXT},
        _output("custom_tool_call_output"),
        "dry",
    ),
    "custom in a namespace": Kind(
        namespace("notes", with_regex("[a-z]{3,5}")),
        "notes__write",
        {"input": "hello"},
        {"type": "custom_tool_call", "namespace": "notes", "name": "write", "input": "hello"},
        _output("custom_tool_call_output"),
        "dry",
    ),
    "shell": Kind(
        {"type": "shell", "environment": {"type": "local"}},
        "shell",
        {"commands": ["ls", "pwd"], "timeout_ms": 5},
        {
            "type": "shell_call",
            "action": {"commands": ["ls", "pwd"], "timeout_ms": 5, "max_output_length": None},
            "environment": None,
        },
        {"type": "shell_call_output", "output": _COMMANDS},
        "Exit code: 2\nstdout:\na\nstderr:\nb\n\nTimed out.",
    ),
    "local_shell": Kind(
        {"type": "local_shell"},
        "local_shell",
        {"command": ["ls", "-l"]},
        {
            "type": "local_shell_call",
            "action": {"type": "exec", "command": ["ls", "-l"], "env": {}},
        },
        {"type": "local_shell_call_output", "output": "dry"},
        "dry",
    ),
    "apply_patch": Kind(
        {"type": "apply_patch"},
        "apply_patch",
        _PATCH,
        {"type": "apply_patch_call", "operation": _PATCH},
        {"type": "apply_patch_call_output", "status": "failed", "output": "No a.py"},
        "The patch failed.\nNo a.py",
    ),
    "tool_search": Kind(
        {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": PATH},
        "tool_search",
        {"path": "web"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"path": "web"}},
        {"type": "tool_search_output", "execution": "client", "tools": [namespace("web", READ)]},
        "You can now call: web__read",
    ),
}
ALL_TOOLS = [kind.tool for kind in KINDS.values()]


def without_ids(item):
    return {name: value for name, value in item.items() if name not in ("id", "call_id", "status")}
