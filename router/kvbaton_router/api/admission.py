"""Whether the router takes a request. A refusal comes before streaming, so clients can retry it."""

import asyncio

from kvbaton.protocol.lifecycle import State
from kvbaton_router.api.errors import ApiError, overloaded
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.api.reply_memory import USUAL_OUTPUT_TOKENS, ReplyMemory
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.supervisor import Supervisor

_MAX_OPEN_BYTES = 256 << 20  # of the bodies of all open requests
# What the router keeps for replies until they end.
_MAX_REPLY_BYTES = 512 << 20  # for one request's generated tokens
_ADMITTED_REPLY_BYTES = 1 << 30  # for all requests; past this, only small ones are admitted
_MAX_ALL_REPLY_BYTES = 2 << 30  # past this, a reply that outgrows its reservation ends
_SMALL_REPLY_BYTES = 128 << 10


class Ticket:
    """Counts a request, its body and its reply's memory against the limits until it leaves."""

    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self._bytes = 0
        self._reply_bytes = 0
        self._token_bytes = 0
        self._tokens = self._reserved_tokens = 0
        admission.open_requests += 1

    def hold(self, size: int) -> None:
        # A small request always gets in, so that large ones cannot shut the others out.
        if self._bytes + size > 16 << 10 and self._admission.open_bytes + size > _MAX_OPEN_BYTES:
            raise overloaded(f"the open requests hold {_MAX_OPEN_BYTES >> 20} MiB")
        self._bytes += size
        self._admission.open_bytes += size

    def reserve(self, memory: ReplyMemory) -> None:
        """Raises ApiError if the reply is expected to need more than there is."""
        self._token_bytes = memory.token_bytes
        self._check_own_size(memory.expected_tokens)
        size = memory.prompt_bytes + memory.expected_tokens * memory.token_bytes
        others = self._admission.reply_bytes
        if size > _SMALL_REPLY_BYTES and others and others + size > _ADMITTED_REPLY_BYTES:
            raise overloaded(f"the open replies need {others >> 20} MiB")
        self._reserved_tokens = memory.expected_tokens
        self._add_reply_bytes(size)

    def count_tokens(self, generated: int) -> None:
        """Raises ApiError for a reply that has outgrown its reservation and cannot have more."""
        self._tokens += generated
        if self._tokens <= self._reserved_tokens:
            return
        self._check_own_size(self._tokens)
        if self._admission.reply_bytes > _MAX_ALL_REPLY_BYTES:
            raise overloaded(f"the open replies hold {_MAX_ALL_REPLY_BYTES >> 20} MiB")
        more = self._tokens - self._reserved_tokens + USUAL_OUTPUT_TOKENS
        self._reserved_tokens += more
        self._add_reply_bytes(more * self._token_bytes)

    def _check_own_size(self, tokens: int) -> None:
        if tokens * self._token_bytes > _MAX_REPLY_BYTES:
            message = (
                f"the reply needs over {_MAX_REPLY_BYTES >> 20} MiB of the router's memory; "
                "ask for fewer choices, tokens or logprobs, or stream its logprobs"
            )
            raise ApiError(400, message, code="reply_too_large")

    def _add_reply_bytes(self, size: int) -> None:
        self._reply_bytes += size
        self._admission.reply_bytes += size

    def leave(self) -> None:
        self._admission.reply_bytes -= self._reply_bytes
        self._admission.open_requests -= 1
        self._admission.open_bytes -= self._bytes


class Admission:
    """Admits a request in two steps: `enter` before its body is read, `admit` once it is parsed.

    A request is refused for its own expected wait and memory, never for another request's wait.
    """

    def __init__(self, supervisor: Supervisor, settings: RouterSettings) -> None:
        self.open_requests = self.open_bytes = self.reply_bytes = 0
        self._state = State.STARTING
        self._supervisor = supervisor
        self._settings = settings

    @property
    def state(self) -> State:
        if self._state is State.STARTING and (
            len(self._supervisor.fleet.workers) >= self._settings.initial_workers
        ):
            self._state = State.READY
        return self._state

    def drain(self) -> None:
        self._state = self._state.toward(State.DRAINING)

    def worker_limits(self) -> list[int]:
        """The lengths up to which ready workers take sequences."""
        return list(self._supervisor.fleet.limits)

    def why_unready(self) -> str | None:
        if self.state is not State.READY:
            return f"the router is {self.state}"
        return None if self.worker_limits() else "no worker is ready"

    def enter(self) -> Ticket:
        """Raises ApiError for a request that must not come in."""
        if reason := self.why_unready():
            raise ApiError(503, reason, code="unavailable")
        return self.enter_without_workers()

    def enter_without_workers(self) -> Ticket:
        if self.open_requests >= self._settings.max_sequences:
            raise overloaded(f"{self.open_requests} requests are open")
        return Ticket(self)

    def admit(self, ticket: Ticket, prepared: Prepared) -> None:
        """Raises ApiError for a request that there is no room or time for."""
        sequences, limit = len(prepared.records), self._settings.max_sequences
        if sequences > limit:
            raise ApiError(400, f"{sequences} choices exceed the limit of {limit}", param="n")
        ticket.reserve(ReplyMemory.of(prepared))
        if len(self._supervisor.sequences) + sequences > limit:
            raise overloaded(f"the limit of {limit} sequences is reached")
        longest = max(prepared.records, key=lambda record: record.max_len)
        wait_s = self._supervisor.expected_wait_s(longest, asyncio.get_running_loop().time())
        if wait_s is None:
            if reason := self.why_unready():
                raise ApiError(503, reason, code="unavailable")
            if longest.needs and not self._supervisor.fleet.has_features(longest.needs):
                reason = f"this request needs upgraded workers, with {', '.join(longest.needs)}"
                raise ApiError(503, reason, code="unavailable")
            raise overloaded("no worker has room for this request")
        if wait_s > self._settings.max_queue_wait_s:
            raise overloaded(f"this request would wait about {wait_s:.0f} s for its turn")
