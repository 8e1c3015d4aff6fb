"""Decides whether a worker holds the model that this router serves."""

from collections.abc import Iterable

from kvbaton.checkpoint.identity import is_same_model
from kvbaton.protocol.messages import Hello, ModelIdentity
from kvbaton_router.supervision.state import Worker


class WorkerCheck:
    """Refuses workers that would answer under this router's name with another model.

    A worker of the first release states no model, and passes if it has the tokenizer.
    """

    def __init__(self, tokenizer_digest: str, model: ModelIdentity) -> None:
        self._tokenizer_digest = tokenizer_digest
        self._model = model

    def why_refused(self, hello: Hello, peers: Iterable[Worker]) -> str | None:
        """Returns None if the worker may join `peers`, the workers that have joined already."""
        if hello.fingerprint.tokenizer != self._tokenizer_digest:
            return f"{hello.id} differs from this router in its tokenizer"
        if hello.model is None:
            return None
        is_ours = is_same_model(self._model, hello.model)
        if is_ours is None:  # then the workers that came first say what the model is
            stated = (peer.hello.model for peer in peers if peer.hello.model)
            is_ours = all(is_same_model(other, hello.model) for other in stated)
        if is_ours:
            return None
        return (
            f"{hello.id} holds the model {hello.model.names[0]!r}, and this router serves "
            f"{self._model.names[0]!r}; if they are one model, give both one --served-model-name"
        )

    def doubt_about(self, hello: Hello) -> str | None:
        """Returns a warning if an accepted worker's model could not be compared."""
        if hello.model is None or is_same_model(self._model, hello.model) is not None:
            return None
        return (
            f"{hello.id} holds {hello.model.names[0]!r}, which this router takes for "
            f"{self._model.names[0]!r}: it has no weights to compare"
        )
