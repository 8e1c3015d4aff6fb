"""What the router asks of an API dialect."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from pydantic import BaseModel

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.counting import TokenCounter
from kvbaton_router.api.spec.routing import Routing
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Fields, Json
from kvbaton_router.served import ServedModel
from kvbaton_router.telemetry.timeline import Usage
from kvbaton_router.text.output import Piece

RequestT = TypeVar("RequestT", bound=Fields)


class Progress(Protocol):
    """What a formatter may ask of the generation that it formats."""

    def usage(self) -> Usage: ...

    def system_fingerprint(self) -> str: ...


class Formatter(ABC):
    """Writes the reply to one request. It runs on the event loop, and `add` runs for every token.

    A stream calls `opening`, then `add` for each piece, and then `closing` or `failure`. Each
    returns whole server-sent events, or no bytes. A reply that is not streamed calls `add` for each
    piece, ignores what that returns, and ends with `whole`.

    A formatter reads no clock and draws no random number. Every id and time comes from the spec.
    A resumed stream relies on that, and counts events. So the number of events for a piece must
    follow from the spec and the pieces, and be at most one if there are several choices. An event
    ends with a blank line, and has no other.
    """

    reply_id = ""  # the one that the client sees, by which the log finds the request

    def opening(self) -> bytes:
        """Returns the events that go out before the first token has arrived."""
        return b""

    @abstractmethod
    def add(self, index: int, piece: Piece) -> bytes:
        """Takes the next piece of the choice with this index. Its last has a finish reason."""

    @abstractmethod
    def closing(self) -> bytes:
        """Ends a stream whose choices have all finished."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Must report the error, since a client takes a stream that just ends for a success."""

    @abstractmethod
    def whole(self) -> Json:
        """Returns the body of a reply that is not streamed."""


class Dialect(ABC, Generic[RequestT]):
    """One API for generation: the shape of its requests, of its replies and of its errors.

    The router serves each dialect of `registry.DIALECTS` at its path, and describes it in
    /openapi.json. Authentication, limits, admission, generation and telemetry are not the dialect's
    concern. It keeps no state, since one instance serves all requests.
    """

    path: ClassVar[str]
    request_type: type[RequestT]  # a body is validated as this before `to_spec` sees it
    token_counter: ClassVar[TokenCounter[Any] | None] = None  # if the API has a route for that

    # Only /openapi.json reads these.
    summary: ClassVar[str]
    reply_type: ClassVar[type[BaseModel]]
    error_type: ClassVar[type[BaseModel]]
    events_summary: ClassVar[str]  # completes "The reply, or ..."

    def routing(self, request: RequestT) -> Routing:
        """Says which model and priority a request asks for. It may run on any thread."""
        return Routing()

    @abstractmethod
    def to_spec(self, request: RequestT, context: RequestContext) -> GenerationSpec:
        """Resolves a request with the functions in `api/spec/`, and last of all `build_spec`.

        It raises ApiError for a bad request. It may run on any thread, and takes the time, chance
        and all that it knows of the fleet from `context`.
        """

    @abstractmethod
    def formatter(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> Formatter:
        """`spec` came from this dialect's `to_spec`. The request itself is no longer at hand."""

    @abstractmethod
    def error_body(self, error: ApiError) -> Json:
        """Returns the body of an error response. Its status and headers are not the dialect's."""

    def reword_refusal(self, error: ApiError) -> ApiError:
        """Sees each error that comes before generation starts.

        A dialect that is parsed by way of another one renames that one's fields here.
        """
        return error
