"""Whether the router takes a request. A refusal comes before streaming, so clients can retry it."""

import asyncio
import math
from collections.abc import Sequence

from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.messages import with_overflow
from kvbaton.protocol.record import Record
from kvbaton_router.api.catalog import Target
from kvbaton_router.api.errors import ApiError, bad_request, overloaded, unavailable
from kvbaton_router.api.reply_memory import USUAL_OUTPUT_TOKENS, ReplyMemory
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.pool import ModelPool
from kvbaton_router.settings import RouterSettings
from kvbaton_router.tenants.file import Tenant
from kvbaton_router.tenants.limits import Allowance

_MAX_OPEN_BYTES = 256 << 20  # of the bodies of all open requests
_SMALL_BODY_BYTES = 16 << 10
# What the router keeps for replies until they end.
_MAX_REPLY_BYTES = 512 << 20  # for one request's generated tokens
_ADMITTED_REPLY_BYTES = 1 << 30  # for all requests; past this, only small ones are admitted
_MAX_ALL_REPLY_BYTES = 2 << 30  # past this, a reply that outgrows its reservation ends
_SMALL_REPLY_BYTES = 128 << 10


class Ticket:
    """Counts a request, its body, its reply's memory and its tokens against the limits.

    Whoever gets one from `Admission` must call `leave` exactly once.

    A *takeover* continues a background response that another router has accepted. It counts against
    its tenant's limits but is never refused for them, or the tenant's new requests could starve it.
    """

    def __init__(
        self,
        admission: "Admission",
        tenant: Tenant,
        allowance: Allowance,
        *,
        is_takeover: bool = False,
    ) -> None:
        self.tenant = tenant
        self.target: Target | None = None  # once it is admitted; this keeps its adapter
        self.prepaid_tokens = 0  # that a resumed stream's earlier requests were charged for
        self._admission = admission
        self._allowance = allowance
        self._is_takeover = is_takeover
        self._body_bytes = 0
        self._reply_bytes = 0
        self._bytes_per_token = 0
        self._num_tokens = 0  # generated, over all choices
        self._reserved_tokens = 0
        self._is_open_for_tenant = True
        admission.open_requests += 1
        allowance.open_requests += 1

    def headers(self) -> dict[str, str]:
        """Returns what is left of the tenant's limits."""
        return self._allowance.headers()

    def check_tokens(self, num_prompt_tokens: int) -> None:
        """Raises ApiError if the tenant has too few tokens left for the prompt."""
        if self._is_takeover:
            return
        num_tokens = max(0, num_prompt_tokens - self.prepaid_tokens)
        if wait_s := self._allowance.wait_for_tokens_s(num_tokens):
            limit = f"{self.tenant.tokens_per_minute} tokens a minute"
            error = _rate_limited(self._allowance, limit)
            error.headers["Retry-After"] = str(math.ceil(wait_s))
            raise error

    def accept(self, target: Target, num_prompt_tokens: int) -> None:
        self.target = target
        self._charge(num_prompt_tokens)

    def _charge(self, num_tokens: int) -> None:
        num_prepaid = min(num_tokens, self.prepaid_tokens)
        self.prepaid_tokens -= num_prepaid
        self._allowance.charge(num_tokens - num_prepaid)

    def count_body_bytes(self, size: int) -> None:
        """Counts more bytes of the body. Raises ApiError if the open bodies take too much."""
        # A small request always gets in, so that large ones cannot shut the others out.
        is_small = self._body_bytes + size <= _SMALL_BODY_BYTES
        limit = _limit_for(self._allowance.body_bytes + size, _MAX_OPEN_BYTES)
        if not is_small and self._admission.open_bytes + size > limit:
            raise overloaded(f"the open requests hold {_MAX_OPEN_BYTES >> 20} MiB")
        self._body_bytes += size
        self._admission.open_bytes += size
        self._allowance.body_bytes += size

    def reserve_reply(self, memory: ReplyMemory) -> None:
        """Counts the reply's expected memory. Raises ApiError if there is not that much."""
        self._bytes_per_token = memory.bytes_per_token
        self._check_own_size(memory.expected_tokens)
        size = memory.prompt_bytes + memory.expected_tokens * memory.bytes_per_token
        other_bytes = self._admission.reply_bytes
        # A small reply always gets in, and so does the only one.
        is_exempt = size <= _SMALL_REPLY_BYTES or other_bytes == 0
        limit = _limit_for(self._allowance.reply_bytes + size, _ADMITTED_REPLY_BYTES)
        if not is_exempt and other_bytes + size > limit:
            raise overloaded(f"the open replies need {other_bytes >> 20} MiB")
        self._reserved_tokens = memory.expected_tokens
        self._add_reply_bytes(size)

    def count_tokens(self, generated: int) -> None:
        """Counts more generated tokens, and extends the reservation once they exceed it.

        Raises ApiError if the reply, or all replies together, have reached their limit.
        """
        self._charge(generated)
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
        self._allowance.reply_bytes += size

    def close_for_tenant(self) -> None:
        """Stops counting against the tenant's open requests, ahead of `leave`."""
        if self._is_open_for_tenant:
            self._is_open_for_tenant = False
            self._allowance.open_requests -= 1

    def leave(self) -> None:
        """Gives back all that the request was counted for."""
        self._add_reply_bytes(-self._reply_bytes)
        self._admission.open_requests -= 1
        self.close_for_tenant()
        self._admission.open_bytes -= self._body_bytes
        self._allowance.body_bytes -= self._body_bytes
        self.target = None


class Admission:
    """Checks a request twice: `enter` before its body is read, and `admit` once it is parsed.

    A request is refused for its tenant's limits, and for its own expected wait and memory, but
    never for another request's wait. Only the event loop may use this class and its tickets.
    """

    def __init__(self, pools: Sequence[ModelPool], settings: RouterSettings) -> None:
        self.open_requests = 0
        self.open_bytes = 0  # of their bodies
        self.reply_bytes = 0  # reserved for their replies
        self._state = State.STARTING
        self._pools = pools
        self._settings = settings
        self._allowances: dict[str, Allowance] = {}  # by the tenant's name

    @property
    def state(self) -> State:
        """The router is starting until its initial workers have joined."""
        if self._state is State.STARTING:
            num_workers = sum(len(pool.supervisor.fleet.workers) for pool in self._pools)
            if num_workers >= self._settings.initial_workers:
                self._state = State.READY
        return self._state

    def drain(self) -> None:
        """From now on, `enter` refuses with 503. Open requests go on."""
        self._state = self._state.toward(State.DRAINING)

    def why_unready(self) -> str | None:
        """One model with a ready worker is enough, so that another's trouble does not stop it."""
        if self.state is not State.READY:
            return f"the router is {self.state}"
        has_worker = any(pool.worker_max_lens() for pool in self._pools)
        return None if has_worker else "no worker is ready"

    def enter(self, tenant: Tenant, *, is_takeover: bool = False) -> Ticket:
        """Raises ApiError if the router cannot generate, or too many requests are open."""
        if reason := self.why_unready():
            raise unavailable(reason)
        return self._new_ticket(tenant, is_takeover=is_takeover)

    def enter_without_workers(self, tenant: Tenant) -> Ticket:
        """Like `enter`, for a request that the router answers by itself."""
        return self._new_ticket(tenant, is_takeover=False)

    def _new_ticket(self, tenant: Tenant, *, is_takeover: bool) -> Ticket:
        allowance = self._allowances.setdefault(tenant.name, Allowance(tenant))
        allowance.tenant = tenant
        if not (is_takeover or allowance.has_room_for_request()):
            raise _rate_limited(allowance, f"{tenant.max_open_requests} open requests")
        limit = len(self._pools) * with_overflow(self._settings.max_sequences)
        if self.open_requests >= _limit_for(allowance.open_requests, limit):
            raise overloaded(f"{self.open_requests} requests are open")
        return Ticket(self, tenant, allowance, is_takeover=is_takeover)

    def admit(self, ticket: Ticket, spec: GenerationSpec, target: Target) -> None:
        """Reserves the reply's memory. Raises ApiError if there is no room or time for it."""
        pool = target.pool
        limit = self._settings.max_sequences
        if spec.num_choices > limit:
            message = f"{spec.num_choices} choices exceed the limit of {limit}"
            raise bad_request(spec.names.num_choices, message)
        num_prompt_tokens = sum(len(prompt.token_ids) for prompt in spec.prompts)
        ticket.check_tokens(num_prompt_tokens)
        ticket.reserve_reply(ReplyMemory.of(spec))
        record = _longest_record(spec)
        if not self._has_room(pool, record, spec.num_choices):
            raise overloaded(f"the limit of {limit} sequences is reached")
        pool.clock.correct_age(record)
        wait_s = pool.supervisor.expected_wait_s(record, asyncio.get_running_loop().time())
        if wait_s is None:
            raise self._why_no_worker(pool, spec)
        if wait_s > self._settings.max_queue_wait_s:
            raise overloaded(f"this request would wait about {wait_s:.0f} s for its turn")
        ticket.accept(target, num_prompt_tokens)

    def _has_room(self, pool: ModelPool, record: Record, num_sequences: int) -> bool:
        """The lowest priority and the heaviest tenant stop at the limit, and others a bit later."""
        limit = self._settings.max_sequences
        total = len(pool.supervisor.sequences) + num_sequences
        if total <= limit:
            return True
        has_precedence = pool.supervisor.accounts.has_precedence(record, num_sequences)
        return has_precedence and total <= with_overflow(limit)

    def _why_no_worker(self, pool: ModelPool, spec: GenerationSpec) -> ApiError:
        fleet = pool.supervisor.fleet
        if reason := self.why_unready():
            return unavailable(reason)
        if not pool.worker_max_lens():
            return no_worker_for(spec.model_name)
        if spec.needs and not fleet.has_features(spec.needs):
            return unavailable(f"this request needs upgraded workers, with {', '.join(spec.needs)}")
        if spec.adapter and not fleet.adapter_values():
            return unavailable("this adapter needs workers that were started with --enable-lora")
        if spec.adapter and spec.adapter.num_values > fleet.adapter_values():
            factor = spec.adapter.num_values / fleet.adapter_values()
            return unavailable(
                f"this adapter needs {factor:.2f} times the workers' memory for adapters; "
                "raise --lora-cache-mib"
            )
        return overloaded("no worker has room for this request")


def _limit_for(held_by_tenant: int, limit: int) -> int:
    """A limit of the whole router is a little higher for a tenant that did not use it up."""
    return with_overflow(limit) if held_by_tenant < limit // 4 else limit


def no_worker_for(model_name: str) -> ApiError:
    return unavailable(f"no worker is ready for {model_name!r}")


def _longest_record(spec: GenerationSpec) -> Record:
    """A worker that is large enough for this record can take any of the spec's."""
    max_lens = [len(prompt.token_ids) + prompt.max_tokens for prompt in spec.prompts]
    prompt_index = max_lens.index(max(max_lens))
    return spec.record(prompt_index * spec.choices_per_prompt)


def _rate_limited(allowance: Allowance, limit: str) -> ApiError:
    message = f"the tenant {allowance.tenant.name!r} has reached its limit of {limit}"
    error = ApiError(429, message, code="rate_limit_exceeded")
    error.headers = allowance.headers()
    return error
