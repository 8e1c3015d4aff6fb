"""Which model a process was started with, so that a router serves no other under its name."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.protocol.messages import ModelIdentity

# Routers and workers of different releases compare samples, so these never change.
_PIECES = 512
_PIECE_BYTES = 64 << 10


def identify(checkpoint: Checkpoint, served_names: Iterable[str]) -> ModelIdentity:
    """Reads about 32 MiB of the weights if they are at hand, and downloads nothing."""
    location = checkpoint.repository or str(checkpoint.folder.absolute())
    names = tuple(dict.fromkeys([location, *served_names]))
    try:
        sample = _sample(Checkpoint(checkpoint.folder).weight_files())
    except (SetupError, OSError):
        sample = None
    return ModelIdentity(names, checkpoint.repository is not None, sample)


def is_same_model(ours: ModelIdentity, theirs: ModelIdentity) -> bool | None:
    """Revisions of a model share a name, and copies of it share weights.

    Returns None if neither the names nor the weights can tell.
    """
    if not set(ours.names).isdisjoint(theirs.names):
        return True
    if ours.weights_sample and theirs.weights_sample:
        return ours.weights_sample == theirs.weights_sample
    if ours.from_hub and theirs.from_hub:
        return ours.names[0].lower() == theirs.names[0].lower()
    return None


def _sample(paths: list[Path]) -> str:
    """Returns a digest of pieces that are spread evenly over the files."""
    digest = hashlib.sha256()
    pieces_of_each = max(1, _PIECES // len(paths))
    for path in paths:
        size = path.stat().st_size
        stride = max(_PIECE_BYTES, size // pieces_of_each)
        with path.open("rb") as file:
            for end in range(size, 0, -stride):  # from the end, since a file begins with its index
                start = file.seek(max(0, end - _PIECE_BYTES))
                digest.update(file.read(end - start))
    return digest.hexdigest()[:32]
