"""What a worker derives from the tokenizer's files. It takes a large part of a restart."""

from typing import NamedTuple

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint, stamp_of
from kvbaton.checkpoint.tiktoken_file import TIKTOKEN_FILE
from kvbaton.grammar.compiler import Compiler


class Vocabulary(NamedTuple):
    digest: str  # the fingerprint's `tokenizer`
    compiler: Compiler


_preloaded: dict[str, Vocabulary] = {}  # by the stamp of the files that it was read from


def load_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    """Reads the files, unless they are as `preload_vocabulary` found them. Raises SetupError."""
    preloaded = _preloaded.get(_stamp(checkpoint))
    if preloaded:
        return preloaded
    description = TokenizerDescription.read(checkpoint)
    return Vocabulary(description.digest(), Compiler(checkpoint, description))


def preload_vocabulary(checkpoint: Checkpoint) -> None:
    """Does the work once for all workers that are forked from this process. It starts no thread."""
    stamp = _stamp(checkpoint)
    _preloaded[stamp] = load_vocabulary(checkpoint)


def _stamp(checkpoint: Checkpoint) -> str:
    return stamp_of([*sorted(checkpoint.folder.glob("*.json")), checkpoint.folder / TIKTOKEN_FILE])
