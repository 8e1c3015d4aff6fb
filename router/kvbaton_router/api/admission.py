"""Whether the router takes a request. A refusal comes before streaming, so clients can retry it."""

import asyncio

from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.record import Record
from kvbaton_router.api.errors import ApiError, bad_request, overloaded
from kvbaton_router.api.reply_memory import USUAL_OUTPUT_TOKENS, ReplyMemory
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.supervisor import Supervisor

_MAX_OPEN_BYTES = 256 << 20  # of the bodies of all open requests
_SMALL_BODY_BYTES = 16 << 10
# What the router keeps for replies until they end.
_MAX_REPLY_BYTES = 512 << 20  # for one request's generated tokens
_ADMITTED_REPLY_BYTES = 1 << 30  # for all requests; past this, only small ones are admitted
_MAX_ALL_REPLY_BYTES = 2 << 30  # past this, a reply that outgrows its reservation ends
_SMALL_REPLY_BYTES = 128 << 10


class Ticket:
    """Counts a request, its body and its reply's memory against the limits.

    Whoever gets one from `Admission` must call `leave` exactly once.
    """

    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self._body_bytes = 0
        self._reply_bytes = 0
        self._bytes_per_token = 0
        self._num_tokens = 0  # generated, over all choices
        self._reserved_tokens = 0
        admission.open_requests += 1

    def count_body_bytes(self, size: int) -> None:
        """Counts more bytes of the body. Raises ApiError if the open bodies take too much."""
        # A small request always gets in, so that large ones cannot shut the others out.
        is_small = self._body_bytes + size <= _SMALL_BODY_BYTES
        if not is_small and self._admission.open_bytes + size > _MAX_OPEN_BYTES:
            raise overloaded(f"the open requests hold {_MAX_OPEN_BYTES >> 20} MiB")
        self._body_bytes += size
        self._admission.open_bytes += size

    def reserve_reply(self, memory: ReplyMemory) -> None:
        """Counts the reply's expected memory. Raises ApiError if there is not that much."""
        self._bytes_per_token = memory.bytes_per_token
        self._check_own_size(memory.expected_tokens)
        size = memory.prompt_bytes + memory.expected_tokens * memory.bytes_per_token
        other_bytes = self._admission.reply_bytes
        # A small reply always gets in, and so does the only one.
        is_exempt = size <= _SMALL_REPLY_BYTES or other_bytes == 0
        if not is_exempt and other_bytes + size > _ADMITTED_REPLY_BYTES:
            raise overloaded(f"the open replies need {other_bytes >> 20} MiB")
        self._reserved_tokens = memory.expected_tokens
        self._add_reply_bytes(size)

    def count_tokens(self, generated: int) -> None:
        """Counts more generated tokens, and extends the reservation once they exceed it.

        Raises ApiError if the reply, or all replies together, have reached their limit.
        """
        self._num_tokens += generated
        if self._num_tokens <= self._reserved_tokens:
            return
        self._check_own_size(self._num_tokens)
        if self._admission.reply_bytes > _MAX_ALL_REPLY_BYTES:
            raise overloaded(f"the open replies hold {_MAX_ALL_REPLY_BYTES >> 20} MiB")
        more = self._num_tokens - self._reserved_tokens + USUAL_OUTPUT_TOKENS
        self._reserved_tokens += more
        self._add_reply_bytes(more * self._bytes_per_token)

    def _check_own_size(self, num_tokens: int) -> None:
        if num_tokens * self._bytes_per_token > _MAX_REPLY_BYTES:
            message = (
                f"the reply needs over {_MAX_REPLY_BYTES >> 20} MiB of the router's memory; "
                "ask for fewer choices, tokens or logprobs, or stream its logprobs"
            )
            raise ApiError(400, message, code="reply_too_large")

    def _add_reply_bytes(self, size: int) -> None:
        self._reply_bytes += size
        self._admission.reply_bytes += size

    def leave(self) -> None:
        """Gives back all that the request was counted for."""
        self._admission.reply_bytes -= self._reply_bytes
        self._admission.open_requests -= 1
        self._admission.open_bytes -= self._body_bytes


class Admission:
    """Checks a request twice: `enter` before its body is read, and `admit` once it is parsed.

    A request is refused for its own expected wait and memory, never for another request's wait.
    Only the event loop may use this class and its tickets.
    """

    def __init__(self, supervisor: Supervisor, clock: FleetClock, settings: RouterSettings) -> None:
        self.open_requests = 0
        self.open_bytes = 0  # of their bodies
        self.reply_bytes = 0  # reserved for their replies
        self._state = State.STARTING
        self._supervisor = supervisor
        self._clock = clock
        self._settings = settings

    @property
    def state(self) -> State:
        """The router is starting until its initial workers have joined."""
        has_workers = len(self._supervisor.fleet.workers) >= self._settings.initial_workers
        if self._state is State.STARTING and has_workers:
            self._state = State.READY
        return self._state

    def drain(self) -> None:
        """From now on, `enter` refuses with 503. Open requests go on."""
        self._state = self._state.toward(State.DRAINING)

    def worker_max_lens(self) -> tuple[int, ...]:
        """The lengths up to which ready workers take sequences."""
        return tuple(self._supervisor.fleet.limits)

    def why_unready(self) -> str | None:
        if self.state is not State.READY:
            return f"the router is {self.state}"
        return None if self.worker_max_lens() else "no worker is ready"

    def enter(self) -> Ticket:
        """Raises ApiError if the router cannot generate, or has too many open requests."""
        if reason := self.why_unready():
            raise _unavailable(reason)
        return self.enter_without_workers()

    def enter_without_workers(self) -> Ticket:
        """Like `enter`, for a request that the router answers by itself."""
        if self.open_requests >= self._settings.max_sequences:
            raise overloaded(f"{self.open_requests} requests are open")
        return Ticket(self)

    def admit(self, ticket: Ticket, spec: GenerationSpec) -> None:
        """Reserves the reply's memory. Raises ApiError if there is no room or time for it."""
        limit = self._settings.max_sequences
        if spec.num_choices > limit:
            message = f"{spec.num_choices} choices exceed the limit of {limit}"
            raise bad_request(spec.names.num_choices, message)
        ticket.reserve_reply(ReplyMemory.of(spec))
        if len(self._supervisor.sequences) + spec.num_choices > limit:
            raise overloaded(f"the limit of {limit} sequences is reached")
        now = asyncio.get_running_loop().time()
        record = _longest_record(spec)
        self._clock.correct_age(record)
        wait_s = self._supervisor.expected_wait_s(record, now)
        if wait_s is None:
            raise self._why_no_worker(spec)
        if wait_s > self._settings.max_queue_wait_s:
            raise overloaded(f"this request would wait about {wait_s:.0f} s for its turn")

    def _why_no_worker(self, spec: GenerationSpec) -> ApiError:
        if reason := self.why_unready():
            return _unavailable(reason)
        if spec.needs and not self._supervisor.fleet.has_features(spec.needs):
            return _unavailable(
                f"this request needs upgraded workers, with {', '.join(spec.needs)}"
            )
        return overloaded("no worker has room for this request")


def _longest_record(spec: GenerationSpec) -> Record:
    """A worker that is large enough for this record can take any of the spec's."""
    max_lens = [len(prompt.token_ids) + prompt.max_tokens for prompt in spec.prompts]
    prompt_index = max_lens.index(max(max_lens))
    return spec.record(prompt_index * spec.choices_per_prompt)


def _unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")
