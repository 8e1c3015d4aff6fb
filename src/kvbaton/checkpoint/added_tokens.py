"""The tokens that a checkpoint's other files add to its tokenizer.json, as transformers reads them.

The router's tokenizer and the grammars' are both built from the result, so that they agree.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kvbaton.checkpoint.files import Checkpoint, json_digest
from kvbaton.errors import SetupError

# In the order in which transformers adds them.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # by default, unless it is special
    special: bool = False


@dataclass(frozen=True)
class TokenizerDescription:
    """A tokenizer, as in tokenizer.json. It is large, so read it once and do not keep it."""

    path: Path
    stored: dict[str, Any]  # as the file has it, or as converted from tiktoken.model
    complete: dict[str, Any]  # with the other files' tokens in `added_tokens` too

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TokenizerDescription":
        """Raises SetupError."""
        stored = checkpoint.tokenizer_json()
        added_tokens = _all_added_tokens(checkpoint, stored)
        return cls(checkpoint.tokenizer_path(), stored, stored | {"added_tokens": added_tokens})

    def digest(self) -> str:
        """Returns the fingerprint's `tokenizer`."""
        return json_digest(self.stored)


def _all_added_tokens(checkpoint: Checkpoint, stored: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        added = {entry["content"]: entry for entry in stored.get("added_tokens", [])}
        vocab = stored["model"]["vocab"]
        if isinstance(vocab, list):  # a unigram model's, which pairs each token with its logprob
            vocab = {entry[0]: index for index, entry in enumerate(vocab)}
        next_id = max([len(vocab), *(entry["id"] + 1 for entry in added.values())])
    except (LookupError, TypeError) as error:
        raise SetupError(f"{checkpoint.tokenizer_path()} is not a tokenizer: {error!r}") from error
    vocab_size = checkpoint.vocab_size()
    for token in _other_tokens(checkpoint, set(added)):
        earlier = added.get(token.content, {})
        token_id = earlier.get("id", vocab.get(token.content))
        if token_id is None:
            if vocab_size is not None and next_id >= vocab_size:
                continue  # the model has no embedding for it, so it stays ordinary text
            token_id = next_id  # whichever id its file states
            next_id += 1
        if token.normalized is None:
            token.normalized = not token.special
        token.special |= earlier.get("special", False)
        added[token.content] = {"id": token_id} | msgspec.structs.asdict(token)
    return list(added.values())


def _other_tokens(checkpoint: Checkpoint, known: set[str]) -> list[_Token]:
    """Returns the tokens that a file lists with ids, then the special ones that are only named."""
    config = checkpoint.json("tokenizer_config.json")
    listed = config.get("added_tokens_decoder")
    if listed is not None:
        by_id = _convert(listed, dict[int, _Token], "added_tokens_decoder in tokenizer_config.json")
    else:
        config |= checkpoint.json("special_tokens_map.json")
        ids = _convert(checkpoint.json("added_tokens.json"), dict[str, int], "added_tokens.json")
        by_id = {i: _Token(content) for content, i in ids.items() if content not in known}
    tokens = {by_id[i].content: by_id[i] for i in sorted(by_id)}
    for named in _named_tokens(config):
        if named.content in tokens or named.content not in known:
            token = tokens.setdefault(named.content, named)
            token.special = True
    return [token for token in tokens.values() if token.content]


def _named_tokens(config: dict[str, Any]) -> list[_Token]:
    """Returns `bos_token` and the like, and then the further special tokens."""
    values = [config.get(f"{role}_token") for role in _ROLES]
    values += [
        value for key, value in config.items() if key.endswith("_token") and _is_token(value)
    ]
    extra = _token_group(config, "extra_special_tokens")
    additional = _token_group(config, "additional_special_tokens")
    # A list under the newer name replaces the older one, whereas an object adds to it.
    groups = [extra] if extra and isinstance(extra, list) else [extra, additional]
    for group in groups:
        values += group.values() if isinstance(group, dict) else group
    return [
        _Token(value) if isinstance(value, str) else _convert(value, _Token, "a special token")
        for value in values
        if value
    ]


def _token_group(config: dict[str, Any], key: str) -> Any:
    return _convert(config.get(key) or [], list[Any] | dict[str, Any], key)


def _is_token(value: Any) -> bool:
    """Tells a token from a switch, such as `add_bos_token`."""
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _convert(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"in the tokenizer's files, {name} is malformed: {error}") from error
