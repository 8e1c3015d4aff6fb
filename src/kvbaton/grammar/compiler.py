"""Compiles a grammar with llguidance, for one checkpoint's tokenizer."""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint

# The limits hold one mask to some tens of ms. Verbose errors would quote the output.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
STACK_BYTES = 16 << 20  # the compiler recurses along a schema's references and properties
_HTML_TAG = re.compile(r"</?([a-z]+|h[1-6])>")


def _without_metaspace_decoder(tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    """llguidance learns what stands for a space only from a Replace beside a ByteFallback."""
    decoder = tokenizer_json.get("decoder") or {}
    parts = {part.get("type"): part for part in decoder.get("decoders", [decoder])}
    if "Metaspace" not in parts:
        return tokenizer_json
    if "ByteFallback" not in parts and "<0x00>" in tokenizer_json["model"]["vocab"]:
        return tokenizer_json  # its decoder spells byte tokens out, which llguidance cannot follow
    pattern = {"String": parts["Metaspace"]["replacement"]}
    rewritten = [{"type": "Replace", "pattern": pattern, "content": " "}, {"type": "ByteFallback"}]
    return tokenizer_json | {"decoder": {"type": "Sequence", "decoders": rewritten}}


def _with_html_tags_as_text(tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    """llguidance lets no text hold an added token in angle brackets, such as Gemma's `<table>`."""
    vocab = tokenizer_json["model"]["vocab"]

    def is_tag(token: dict[str, Any]) -> bool:
        name = token["content"]
        return not token.get("special") and name in vocab and bool(_HTML_TAG.fullmatch(name))

    others = [token for token in tokenizer_json["added_tokens"] if not is_tag(token)]
    return tokenizer_json | {"added_tokens": others}


def needs_whole_tokenizer(description: TokenizerDescription) -> bool:
    """Whether masks differ on a worker of the first release, which reads only tokenizer.json."""

    def what_masks_see(tokenizer_json: dict[str, Any]) -> tuple[object, object]:
        added = tokenizer_json.get("added_tokens", [])
        return {(t["id"], bool(t.get("special"))) for t in added}, tokenizer_json.get("decoder")

    as_used = _without_metaspace_decoder(description.complete)
    return what_masks_see(description.stored) != what_masks_see(as_used)


class Compiler:
    """Turns grammars into llguidance's matchers. Any thread with a stack of STACK_BYTES may use it.

    Making one holds the GIL for up to seconds, so do that before serving. A tokenizer that
    llguidance cannot use fails each grammar, and not the start-up.
    """

    def __init__(
        self, checkpoint: Checkpoint, description: TokenizerDescription | None = None
    ) -> None:
        """A caller that has read the checkpoint's `description` already saves time by giving it."""
        self._why_unusable = ""
        description = description or TokenizerDescription.read(checkpoint)
        tokenizer_json = _without_metaspace_decoder(description.complete)
        if checkpoint.text_setting("model_type") in ("gemma3", "gemma3_text"):
            tokenizer_json = _with_html_tags_as_text(tokenizer_json)
        # llguidance wants one EOS token, and if given none, it may take a letter. Any special one
        # will do, since each mask gets the record's own in its place.
        special = [each["id"] for each in tokenizer_json["added_tokens"] if each.get("special")]
        try:
            self.tokenizer = LLTokenizer(
                json.dumps(tokenizer_json), eos_token=min(special, default=None)
            )
        except ValueError as error:
            self._why_unusable = f"llguidance cannot use this model's tokenizer: {error}"
        self._compiled = functools.lru_cache(32)(self.compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """Like `compile`, but it copies the matcher of a grammar that it has seen lately."""
        return self._compiled(grammar).deep_copy()

    def compile(self, grammar: str) -> LLMatcher:
        """Returns a matcher at the start of the grammar. Raises ValueError."""
        if self._why_unusable:
            raise ValueError(self._why_unusable)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher
