"""A message, and the events of its stream."""

import hashlib

import msgspec

from kvbaton_router.api.dialects.interface import Formatter, Progress
from kvbaton_router.api.dialects.messages.content import ReplyBlock, Text, Thinking, ToolCall
from kvbaton_router.api.dialects.messages.errors import error_body
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Json
from kvbaton_router.text.output import Piece
from kvbaton_router.text.reader import Delta

_encode = msgspec.json.Encoder().encode


class MessageOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What the formatter needs to know of the request. A spec holds it in `repeated_fields`."""

    max_tokens: int  # that the reply could have if the context were large enough
    omits_thinking: bool
    eager_tools: list[str]  # those whose input is streamed unchecked


class MessagesFormatter(Formatter):
    """Turns the sections of the one choice into content blocks, in the order of their writing.

    The stream starts with the first token and not before it. Only then is it known how much of the
    prompt was cached, and some clients read the input's usage from `message_start` alone.
    """

    def __init__(self, spec: GenerationSpec, progress: Progress) -> None:
        self.reply_id = f"msg_{spec.id}"
        self._spec = spec
        self._options = msgspec.json.decode(spec.repeated_fields, type=MessageOptions)
        self._progress = progress
        self._has_started = False
        self._blocks: list[ReplyBlock] = []  # the last one is open until the choice finishes
        self._open_kind = ""  # of the deltas that the last block takes
        self._has_calls = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def add(self, index: int, piece: Piece) -> bytes:
        events = b""
        if not self._has_started:
            self._has_started = True
            usage = self._input_usage() | {"output_tokens": 0}
            events += _event("message_start", message=self._message([], usage))
        if not self._spec.echo_only:
            for delta in piece.deltas:
                events += self._add_delta(delta)
        if piece.finish_reason:
            self._stop = self._why_stopped(piece)
            events += self._end_block(is_cut_off=piece.finish_reason == "length")
        return events

    def _add_delta(self, delta: Delta) -> bytes:
        if delta.kind == "call":
            return self._start_block(self._new_call(name=delta.text), "arguments")
        if delta.kind == "reasoning" and not self._spec.reply.include_reasoning:
            return b""
        events = b""
        if delta.kind != self._open_kind:
            is_omitted = self._options.omits_thinking
            block = Thinking(is_omitted=is_omitted) if delta.kind == "reasoning" else Text()
            events = self._start_block(block, delta.kind)
        return events + self._block_event("delta", delta=self._blocks[-1].add(delta.text))

    def _new_call(self, name: str) -> ToolCall:
        """The id follows from the seed and the prompt, so that a seeded request repeats in full.

        A template that needs ids of its own form gets them when the call comes back as history.
        """
        self._has_calls = True
        key = b"%d " % len(self._blocks) + self._spec.prompts[0].digest_with_seed
        call_id = f"toolu_{hashlib.sha256(key).hexdigest()[:24]}"
        is_sure_to_be_json = bool(self._spec.sampling.grammar)
        is_eager = is_sure_to_be_json or name in self._options.eager_tools
        return ToolCall(call_id, name, is_eager=is_eager)

    def _start_block(self, block: ReplyBlock, kind: str) -> bytes:
        events = self._end_block(is_cut_off=False)
        self._blocks.append(block)
        self._open_kind = kind
        return events + self._block_event("start", content_block=block.start())

    def _end_block(self, *, is_cut_off: bool) -> bytes:
        if not self._blocks:
            return b""
        delta = self._blocks[-1].end(is_cut_off=is_cut_off)
        events = self._block_event("delta", delta=delta) if delta else b""
        return events + self._block_event("stop")

    def _block_event(self, what: str, **fields: Json) -> bytes:
        if not self._spec.reply.stream:
            return b""
        return _event(f"content_block_{what}", index=len(self._blocks) - 1, **fields)

    def _why_stopped(self, last: Piece) -> Json:
        if self._spec.echo_only:
            reason = "max_tokens"
        elif last.finish_reason == "length":
            filled_context = self._spec.prompts[0].max_tokens < self._options.max_tokens
            reason = "model_context_window_exceeded" if filled_context else "max_tokens"
        elif self._has_calls:
            reason = "tool_use"
        elif last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def closing(self) -> bytes:
        delta = _event("message_delta", delta=self._stop, usage=self._usage())
        return delta + _event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return _event("error", **error_body(error))

    def whole(self) -> Json:
        return self._message([block.whole() for block in self._blocks], self._usage())

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self._spec.model_name,
            "content": content,
            **self._stop,
            "usage": usage,
        }

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt's length."""
        usage = self._progress.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
        }

    def _usage(self) -> Json:
        if self._spec.echo_only:
            return self._input_usage() | {"output_tokens": 0}
        usage = self._progress.usage()
        return self._input_usage() | {
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _event(name: str, /, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), _encode({"type": name} | fields))
