"""A router's own copy of each adapter that the library or a request still holds."""

import os
import tempfile
import time
import weakref

from kvbaton.checkpoint.files import stamp_of
from kvbaton.errors import SetupError
from kvbaton.models.adapters.content import write_content
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton.models.adapters.targets import Targets
from kvbaton.protocol.messages import AdapterPiece, FetchAdapter
from kvbaton_router.served import ServedModel

_PIECE_BYTES = 1 << 20


class AdapterCopy:
    """An adapter's content, in a temporary file that has no name and never changes.

    So a stream can fail over with its own adapter after the operator has replaced or deleted the
    original. The file goes with the last reference to this object.
    """

    def __init__(self, files: PeftAdapter, model: ServedModel) -> None:
        """Raises a SetupError if the adapter is unsupported, or does not suit the model."""
        self.model = model
        self.created = int(time.time())
        stamp = stamp_of(files.files())
        targets = Targets(model.config.graph)
        updates = files.updates(
            targets, interleaves_experts=model.config.family.interleaves_experts
        )
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self.adapter = write_content(updates, targets, self._file)
        except OSError as error:
            raise SetupError(f"cannot copy it to {tempfile.gettempdir()}: {error}") from error
        if stamp_of(files.files()) != stamp:
            raise SetupError("its files changed while they were read")
        self._size = self._file.tell()

    def piece(self, offset: int) -> AdapterPiece:
        data = os.pread(self._file.fileno(), _PIECE_BYTES, min(offset, self._size))
        return AdapterPiece(self.adapter.digest, offset, data, offset + len(data) == self._size)


class AdapterCopies:
    """Finds a copy by its digest for as long as anything else holds it. It is for one model."""

    def __init__(self) -> None:
        self._by_digest: weakref.WeakValueDictionary[str, AdapterCopy] = (
            weakref.WeakValueDictionary()
        )

    def add(self, copy: AdapterCopy) -> AdapterCopy:
        """Returns the copy to keep, which is an earlier one if that has the same content."""
        return self._by_digest.setdefault(copy.adapter.digest, copy)

    def find(self, digest: str) -> AdapterCopy | None:
        return self._by_digest.get(digest)

    def answer(self, fetch: FetchAdapter) -> AdapterPiece:
        copy = self.find(fetch.digest)
        return copy.piece(fetch.offset) if copy else AdapterPiece(fetch.digest, fetch.offset, b"")
