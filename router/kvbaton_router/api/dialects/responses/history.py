"""From a request's input items to the messages of a chat request."""

from kvbaton_router.api.dialects.responses import built_ins, custom
from kvbaton_router.api.dialects.responses.items import (
    AgentMessage,
    CallItem,
    CallOutput,
    CustomCallItem,
    FunctionCallItem,
    Item,
    LoadedTools,
    MessageItem,
    PatchCallItem,
    PatchOutput,
    ReasoningItem,
    ShellCallItem,
    ShellOutput,
)
from kvbaton_router.api.dialects.responses.toolbox import Callee, Toolbox
from kvbaton_router.api_types.conversation import text_of
from kvbaton_router.api_types.fields import Json


def as_messages(items: list[Item], toolbox: Toolbox) -> list[Json]:
    """The assistant's items in a row become one message. Some kinds of item add nothing."""
    turns: list[Json] = []
    for item in items:
        if isinstance(item, MessageItem):
            _add_message(turns, item)
        elif isinstance(item, AgentMessage):
            turns.append({"role": "user", "content": item.text()})
        elif isinstance(item, ReasoningItem) and (thought := item.text()):
            _assistant_turn(turns).setdefault("reasoning_content", []).append(thought)
        elif isinstance(item, CallItem) and item.call_id is not None:
            callee, arguments = _callee_and_arguments(item)
            function = {"name": toolbox.name_in_history(callee), "arguments": arguments}
            call = {"id": item.call_id, "function": function}
            _assistant_turn(turns).setdefault("tool_calls", []).append(call)
        elif isinstance(item, CallOutput) and item.call_id is None:
            # Templates refuse a result that follows no call.
            turns.append({"role": "user", "content": f"Output of {item.name}:\n{item.text()}"})
        elif isinstance(item, CallOutput | ShellOutput | PatchOutput):
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": item.text()})
        elif isinstance(item, LoadedTools) and item.call_id is not None:
            names = ", ".join(toolbox.names_of(item.tools))
            found = f"You can now call: {names}" if names else "No tool was found."
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": found})
    for turn in turns:
        if "reasoning_content" in turn:  # joined only now, since a turn may have thousands
            turn["reasoning_content"] = "\n".join(turn["reasoning_content"])
    return turns


def _add_message(turns: list[Json], item: MessageItem) -> None:
    text = text_of(item.content)
    if item.role == "assistant" and turns and "content" not in turns[-1]:
        turns[-1]["content"] = text  # the reasoning or the calls of this turn came first
    else:
        turns.append({"role": item.role, "content": text})


def _assistant_turn(turns: list[Json]) -> Json:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant"})
    return turns[-1]


def _callee_and_arguments(item: CallItem) -> tuple[Callee, Json | str]:
    if isinstance(item, FunctionCallItem):
        return Callee("function", item.name, item.namespace), item.arguments
    if isinstance(item, CustomCallItem):
        return Callee("custom", item.name, item.namespace), custom.as_arguments(item.input)
    if isinstance(item, ShellCallItem):
        action = item.action
    elif isinstance(item, PatchCallItem):
        action = item.operation
    else:
        action = item.arguments
    tool_type = item.type.removesuffix("_call")
    return Callee(tool_type, tool_type), built_ins.as_arguments(tool_type, action)
