"""A request's tools as one flat list of functions, which is all that chat templates know."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kvbaton_router.api.dialects.responses import built_ins, custom
from kvbaton_router.api.dialects.responses.tools import (
    HOSTED_TYPES,
    BuiltInTool,
    ClientTool,
    CustomTool,
    FlatChoice,
    FlatTool,
    Namespace,
    OfferedTool,
    ToolReference,
    split_hosted,
)
from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api_types.conversation import MAX_TOOLS
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text import grammars

_DEFAULT_NAMESPACE = "functions"  # where OpenAI's models have the tools that are in no other
_MAX_NAME_LENGTH = 64  # OpenAI's limit, and so the longest that models have been trained on
_DIGEST_LENGTH = 8
_UNUSUAL_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")

_Callable = FlatTool | CustomTool | BuiltInTool


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str  # "function", "custom" or that of a built-in tool
    name: str  # a built-in tool's is its type
    namespace: str = ""

    @property
    def is_built_in(self) -> bool:
        return self.type in built_ins.BUILT_INS


class _Key(NamedTuple):
    """What tells tools apart. A function and a custom tool cannot share a name."""

    namespace: str
    name: str
    is_built_in: bool

    @classmethod
    def of(cls, callee: Callee) -> "_Key":
        return cls(callee.namespace, callee.name, callee.is_built_in)


class _Entry(NamedTuple):
    callee: Callee
    tool: _Callable
    namespace_description: str = ""


class Toolbox:
    """Gives each tool that the client runs a function with a name of its own, and finds it again.

    A tool outside a namespace keeps its name. A member of one becomes `NAMESPACE__NAME`. If that is
    taken, too long or has unusual characters, it is cut and ends with a digest of both names. The
    names follow from the request alone. The constructor and the `chat_` methods raise ApiError.
    """

    def __init__(self, offered: list[OfferedTool], loaded: list[OfferedTool]) -> None:
        """`loaded` are the tools that input items add. Each replaces an earlier one of its name."""
        self.offered, hosted = split_hosted(offered)
        own_loaded, hosted_loaded = split_hosted(loaded)
        self.left_out = list(dict.fromkeys(hosted + hosted_loaded))  # the types of hosted tools

        entries = list(_flatten(self.offered))
        self._entries = {_Key.of(entry.callee): entry for entry in entries}
        if len(self._entries) < len(entries):
            raise bad_request("tools", "two tools have the same name")
        self._entries |= {_Key.of(entry.callee): entry for entry in _flatten(own_loaded)}
        _check_size([entry.tool for entry in self._entries.values()])

        self._names = {
            key: key.name for key in self._entries if not (key.namespace or key.is_built_in)
        }
        self._taken = set(self._names.values())
        self._members: dict[str, list[_Key]] = defaultdict(list)  # of namespaces, by their own name
        for key in self._entries:
            self._name(key)
            if key.namespace:
                self._members[key.name].append(key)

    def chat_tools(self) -> list[Json]:
        tools = []
        described: set[str] = set()
        for key, entry in self._entries.items():
            function = {"name": self._names[key]} | _as_function(entry.tool)
            if entry.namespace_description and key.namespace not in described:
                described.add(key.namespace)
                about = f"About the {key.namespace} tools: {entry.namespace_description}"
                function["description"] = f"{about}\n\n{function['description'] or ''}".rstrip()
            tools.append({"type": "function", "function": function})
        return tools

    def callees(self) -> dict[str, Callee]:
        """The tools by the names that the model may call them. Plain functions are not listed.

        An agent's instructions name a member without its namespace, so that name counts too if it
        is no other tool's.
        """
        found = {self._names[key]: entry.callee for key, entry in self._entries.items()}
        for name, keys in self._members.items():
            if len(keys) == 1:
                found.setdefault(name, self._entries[keys[0]].callee)
        return {name: each for name, each in found.items() if each != Callee("function", name)}

    def name_in_history(self, callee: Callee) -> str:
        """The function's name for an earlier call, whose tool may no longer be offered."""
        keys = self._matches(callee)
        if len(keys) == 1:
            return self._names[keys[0]]
        if callee.namespace or callee.is_built_in:
            return self._name(_Key.of(callee))
        return callee.name

    def names_of(self, tools: list[OfferedTool]) -> list[str]:
        """The functions' names for some of the tools that this was made with."""
        own, _ = split_hosted(tools)
        return [self._names[_Key.of(entry.callee)] for entry in _flatten(own)]

    def chat_choice(self, choice: FlatChoice) -> Json:
        if choice.type == "required" and self.left_out and not self._entries:
            raise _needs_hosted(self.left_out[0])
        if choice.is_mode:
            return {"type": choice.type}
        is_list = choice.type == "allowed_tools"
        references = choice.tools if is_list else [choice]
        hosted = [each.type for each in references if self._is_hosted(each)]
        own = [each for each in references if not self._is_hosted(each)]
        mode = choice.mode if is_list else "required"
        if mode == "required" and hosted and not own:
            raise _needs_hosted(hosted[0])
        names = list(dict.fromkeys(name for each in own for name in self._chosen(each)))
        if not is_list and choice.type != "namespace":
            return {"type": "function", "function": {"name": names[0]}}
        tools = [{"function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    def _is_hosted(self, reference: ToolReference) -> bool:
        return reference.type in HOSTED_TYPES or reference.type in self.left_out

    def _chosen(self, reference: ToolReference) -> list[str]:
        name = reference.type if reference.type in built_ins.BUILT_INS else reference.name or ""
        if reference.type == "namespace":
            keys = [key for key in self._entries if key.namespace == name]
        else:
            keys = self._matches(Callee(reference.type, name, reference.namespace or ""))
            if len(keys) > 1:
                cause = "which is in several namespaces; add the field namespace"
                raise bad_request("tool_choice", f"tool_choice names {name!r}, {cause}")
        if not keys:
            raise bad_request("tool_choice", f"tool_choice names {name!r}, which is not in tools")
        return [self._names[key] for key in keys]

    def _matches(self, callee: Callee) -> list[_Key]:
        """A client may leave out a tool's namespace, or give a plain tool the default one."""
        key = _Key.of(callee)
        if key in self._entries:
            return [key]
        plain = key._replace(namespace="")
        if key.namespace == _DEFAULT_NAMESPACE and plain in self._entries:
            return [plain]
        return [] if key.namespace or key.is_built_in else self._members.get(key.name, [])

    def _name(self, key: _Key) -> str:
        """Returns the function's name, which it chooses the first time."""
        if key not in self._names:
            self._names[key] = next(each for each in _candidates(key) if each not in self._taken)
            self._taken.add(self._names[key])
        return self._names[key]


def _flatten(tools: list[ClientTool]) -> Iterator[_Entry]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for member in tool.tools:
                yield _Entry(Callee(member.type, member.name, tool.name), member, tool.description)
        elif isinstance(tool, BuiltInTool):
            yield _Entry(Callee(tool.type, tool.type), tool)
        else:
            yield _Entry(Callee(tool.type, tool.name), tool)


def _check_size(tools: list[_Callable]) -> None:
    if len(tools) > MAX_TOOLS:
        counted = "counting those in namespaces and in input items"
        raise bad_request("tools", f"there are more than {MAX_TOOLS} tools, {counted}")
    regex_lengths = (custom.regex_length(tool) for tool in tools if isinstance(tool, CustomTool))
    if sum(regex_lengths) > grammars.MAX_BYTES:
        limit = f"{grammars.MAX_BYTES >> 10} KiB"
        raise bad_request("tools", f"the regexes of the custom tools are larger than {limit}")


def _as_function(tool: _Callable) -> Json:
    if isinstance(tool, CustomTool):
        return custom.as_function(tool)
    if isinstance(tool, BuiltInTool):
        return built_ins.as_function(tool)
    return tool.model_dump(exclude={"type", "name"})


def _candidates(key: _Key) -> Iterator[str]:
    """Yields names without end, the most readable first."""
    has_prefix = key.namespace not in ("", _DEFAULT_NAMESPACE)
    joined = f"{key.namespace.rstrip('_')}__{key.name}" if has_prefix else key.name
    if len(joined) <= _MAX_NAME_LENGTH and not _UNUSUAL_CHARACTER.search(joined):
        yield joined
    # The end says more than the start, which all members share.
    stem = _UNUSUAL_CHARACTER.sub("_", joined[-(_MAX_NAME_LENGTH - _DIGEST_LENGTH - 1) :])
    digest = ascii(tuple(key))
    while True:
        digest = hashlib.sha256(digest.encode()).hexdigest()
        yield f"{stem}_{digest[:_DIGEST_LENGTH]}"


def _needs_hosted(tool_type: str) -> ApiError:
    message = f"tool_choice requires the hosted tool {tool_type}, which this server does not have"
    return bad_request("tool_choice", message, "unsupported_parameter")
