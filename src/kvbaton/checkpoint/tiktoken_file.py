"""Turns Kimi's tiktoken.model into the content of a tokenizer.json that gives the same token ids.

The file holds only the ordinary tokens. The pattern that splits a text into words, and the names of
the reserved tokens, are in the model's Python code, which kvbaton never runs. So they are stated
here, and the file of any other model is refused. The result is hashed into the fingerprint.
"""

import base64
from pathlib import Path
from typing import Any

import msgspec

from kvbaton.checkpoint.byte_level import CHARACTER_OF_BYTE
from kvbaton.errors import SetupError
from kvbaton.text_files import open_text

TIKTOKEN_FILE = "tiktoken.model"

_KIMI_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_KIMI_MODEL_TYPES = ("kimi_k2", "kimi_k25")
_NUM_RESERVED = 256  # ids after the ordinary tokens, of which tokenizer_config.json names a few
_MAX_RESERVED = 1 << 16  # a fine-tuned model may have more
_MAX_TOKEN_BYTES = 4096  # finding a token's merges takes quadratic time

_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _ListedToken(msgspec.Struct):
    content: str
    special: bool = False


def is_kimi(tokenizer_config: dict[str, Any], model_type: object) -> bool:
    """The tokenizer's class decides. The model's type counts only if no class has its own code."""
    remote_class = _remote_class(tokenizer_config)
    if remote_class is None:
        return model_type in _KIMI_MODEL_TYPES
    return remote_class in _KIMI_CLASSES


def convert_tiktoken(
    path: Path, tokenizer_config: dict[str, Any], model_type: object, vocab_size: int | None
) -> dict[str, Any]:
    """Returns what a tokenizer.json would hold. Raises SetupError."""
    if not is_kimi(tokenizer_config, model_type):
        name = _remote_class(tokenizer_config) or tokenizer_config.get("tokenizer_class")
        raise SetupError(
            f"{path} does not say how to split a text, and kvbaton knows that only for "
            f"{' and '.join(_KIMI_CLASSES)}. This model's tokenizer class is "
            f"{name or 'not named'}, and its model_type is {model_type}. kvbaton runs none of a "
            "model's code, so it needs a tokenizer.json"
        )
    vocab = _read_vocab(path)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": _KIMI_PATTERN},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "added_tokens": _reserved_tokens(path, vocab, tokenizer_config, vocab_size),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        # Like tiktoken, `ignore_merges` takes a word that is in the vocabulary whole.
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(vocab), "ignore_merges": True},
    }


def _remote_class(tokenizer_config: dict[str, Any]) -> str | None:
    """Returns the class in `auto_map`, without the repository that may stand before it."""
    entry = tokenizer_config.get("auto_map")
    if isinstance(entry, dict):
        entry = entry.get("AutoTokenizer")
    if isinstance(entry, list):  # a slow class and a fast one, either of which may be null
        entry = next(filter(None, entry), None)
    return None if entry is None else str(entry).rpartition("--")[2]


def _read_vocab(path: Path) -> dict[str, int]:
    """Returns each token in byte-level spelling with its id, in the order of the ids."""
    vocab: dict[str, int] = {}
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                token, token_id = _parse_line(line)
            except ValueError as error:
                is_pointer = line.startswith("version https://git-lfs")
                hint = "; this is a Git LFS pointer, so run `git lfs pull`" if is_pointer else ""
                raise SetupError(
                    f"line {number} of {path} must hold a token of 1 to {_MAX_TOKEN_BYTES} bytes "
                    f"in base64 and its rank, but it is {line.strip()[:60]!r}{hint}"
                ) from error
            if vocab.setdefault(token, token_id) != token_id:
                raise SetupError(f"line {number} of {path} gives a token a second rank")
    unused_ids = set(range(len(vocab))).difference(vocab.values())
    if unused_ids:
        raise SetupError(f"{path} is damaged: no token has the rank {min(unused_ids)}")
    for byte, character in CHARACTER_OF_BYTE.items():
        if character not in vocab:
            raise SetupError(f"{path} is damaged: it has no token for the byte {byte:#04x}")
    return dict(sorted(vocab.items(), key=lambda entry: entry[1]))


def _parse_line(line: str) -> tuple[str, int]:
    encoded, rank = line.split()
    data = base64.b64decode(encoded, validate=True)
    if not 0 < len(data) <= _MAX_TOKEN_BYTES:
        raise ValueError(f"a token of {len(data)} bytes")
    return data.decode("latin-1").translate(CHARACTER_OF_BYTE), int(rank)


def _merges(vocab: dict[str, int]) -> list[str]:
    """tiktoken joins any two neighbours that make a token, and the token of lowest rank first.

    The order among one token's merges does not matter, because only one of them can ever apply:
    the one that joining the token's own bytes ends with.
    """
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _reserved_tokens(
    path: Path, vocab: dict[str, int], tokenizer_config: dict[str, Any], vocab_size: int | None
) -> list[dict[str, Any]]:
    """Returns a token for every reserved id, so that those after a gap keep their listed ids."""
    listed = _listed_tokens(path, len(vocab), tokenizer_config)
    end = max(len(vocab) + _NUM_RESERVED, max(listed) + 1)
    if vocab_size is not None:
        end = min(end, vocab_size)  # the model has no embedding beyond, so those stay text
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokens: dict[str, dict[str, Any]] = {}
    for token_id in range(len(vocab), end):
        token = listed.get(token_id) or _ListedToken(f"<|reserved_token_{token_id}|>", special=True)
        if not token.content or token.content in tokens or token.content in vocab:
            raise SetupError(
                f"added_tokens_decoder in tokenizer_config.json gives the id {token_id} the name "
                f"{token.content!r}, which is empty or is that of another token"
            )
        tokens[token.content] = {"id": token_id} | msgspec.structs.asdict(token) | plain
    return list(tokens.values())


def _listed_tokens(
    path: Path, num_ordinary: int, tokenizer_config: dict[str, Any]
) -> dict[int, _ListedToken]:
    name = "added_tokens_decoder in tokenizer_config.json"
    given = tokenizer_config.get("added_tokens_decoder")
    if not given:
        raise SetupError(f"{path} needs {name}, which gives the special tokens their ids")
    try:
        listed = msgspec.convert(given, dict[int, _ListedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"in the tokenizer's files, {name} is malformed: {error}") from error
    if min(listed) != num_ordinary:
        raise SetupError(
            f"{path} has {num_ordinary} tokens, but {name} begins at the id {min(listed)}. "
            "The file is cut short, or belongs to another model"
        )
    if max(listed) >= num_ordinary + _MAX_RESERVED:
        raise SetupError(f"{name} has the id {max(listed)}, which is far beyond the vocabulary")
    return listed
