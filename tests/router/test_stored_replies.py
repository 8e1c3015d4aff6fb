"""The routes of stored responses on a real SQLite store, with no server and no worker."""

import asyncio
import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest

from kvbaton.protocol.lifecycle import State
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.admission import Ticket
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.api.public import PublicApi
from kvbaton_router.api.stored import sending
from kvbaton_router.store import database
from kvbaton_router.store.errors import FullError, OverQuotaError
from kvbaton_router.store.settings import StoreSettings
from kvbaton_router.store.store import Store
from kvbaton_router.store.types import Batch, Item, NewResponse, Outcome
from kvbaton_router.store.url import parse_url
from kvbaton_router.supervision.state import Sequence
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.limits import Allowance
from tests.router.rig import Pinning, call, pool_of
from tests.support.templates import served

ID = "resp_" + "a" * 32
OTHER_ID = "resp_" + "b" * 32
EVENT = b"data: {}\n\n"


class Router:
    """Its tenants are "a" and "b". Its workers take any request, and give no token."""

    def __init__(self, model, folder):
        tenants = [{"name": name, "keys": [name]} for name in "ab"]
        (folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
        self.store = Store(StoreSettings(url=parse_url(f"sqlite:///{folder}/store.db")))
        self.admission = mock.Mock(open_requests=0, open_bytes=0, reply_bytes=0, state=State.READY)
        self.allowances = {}
        self.admission.enter = self._enter
        self.pool = pool = pool_of(model)
        pool.dispatcher.submit = lambda record, siblings, *_, **__: Sequence(record, siblings)
        self.api = PublicApi(
            Catalog([pool], AdapterLibrary([model], [], None)),
            Tenants([], folder / "tenants.yaml"),
            self.admission,
            mock.Mock(allowed_origins=[], root_path="", metrics_on_api_port=False),
            pool.observer,
            store=self.store,
        )

    def _enter(self, tenant, **options):
        allowance = self.allowances.setdefault(tenant.name, Allowance(tenant))
        return Ticket(self.admission, tenant, allowance, **options)

    async def ask(self, tenant, method, tail, body=None):
        return await call(self.api.app, scope_of(tenant, method, tail), json.dumps(body).encode())

    async def stall(self, tenant, tail):
        """Makes a GET whose client reads the first part and no more. Cancel `task` to leave."""
        sent = []

        async def send(message):
            sent.append(message)
            if "body" in message:
                await asyncio.Event().wait()

        scope = scope_of(tenant, "GET", tail)
        task = asyncio.create_task(self.api.app(scope, asyncio.Event().wait, send))
        await until(lambda: len(sent) == 2)
        return SimpleNamespace(task=task, part=sent[1]["body"])

    async def add_ended(self, tenant, response_id, body=b"{}", events=(EVENT,)):
        """Stores a background response that has completed, with one batch for each event."""
        new = NewResponse(id=response_id, tenant=tenant, input=[Item(b"{}")])
        lease = await self.store.create_job(new, "model", b"", b"{}")
        batches = [Batch(end, event, b"") for end, event in enumerate(events, 1)]
        await self.store.finish(lease, batches, Outcome(status="completed", body=body))


def scope_of(tenant, method, tail):
    path, _, query = f"/v1/responses{tail}".partition("?")
    headers = [(b"authorization", f"Bearer {tenant}".encode())]
    request = {"method": method, "path": path, "query_string": query.encode(), "headers": headers}
    return {"type": "http"} | request


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def run(tiny, tmp_path):
    async def with_router(test):
        router = Router(served(tiny), tmp_path)
        running = asyncio.create_task(router.api.response_state.run())
        try:
            await test(router)
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running

    return lambda test: asyncio.run(with_router(test))


@pytest.mark.parametrize("query", ["", "?stream=true&starting_after=0"])
def test_clients_that_do_not_read_hold_only_their_tenants_share_of_memory(run, monkeypatch, query):
    monkeypatch.setattr(sending, "_MAX_HELD_BYTES", 5 << 20, raising=False)
    body = b'"%b"' % (b"x" * (1 << 20))

    async def test(router):
        await router.add_ended("a", ID, body)
        await router.add_ended("b", OTHER_ID, body)
        stalled = [await router.stall("a", f"/{ID}{query}") for _ in range(2)]
        assert max(len(each.part) for each in stalled) <= 256 << 10
        _, refusal = await router.ask("a", "GET", f"/{ID}{query}")
        assert b'"code":"overloaded"' in refusal[:1000]
        assert body in (await router.ask("b", "GET", f"/{OTHER_ID}{query}"))[1]
        stalled[0].task.cancel()
        await asyncio.sleep(0.05)
        assert body in (await router.ask("a", "GET", f"/{ID}{query}"))[1]

    run(test)


def test_followers_that_catch_up_do_not_fill_the_stores_queue(run, monkeypatch):
    monkeypatch.setattr(database, "_MAX_PENDING", 16)

    async def test(router):
        await router.add_ended("a", ID, events=[EVENT] * 600)
        followers = router.api.response_state.followers
        replies = [call(followers.reply("a", ID, 0, {}), {}) for _ in range(40)]
        for _, events in await asyncio.gather(*replies):
            assert events.startswith(EVENT * 600 + b"event: response.completed")
        assert router.store.database.error_counts["unavailable"] == 0

    run(test)


def test_a_conversation_counts_as_open_while_its_references_are_looked_up(run):
    async def test(router):
        item = json.dumps({"role": "user", "content": "x" * 100_000}).encode()
        new = NewResponse(id=ID, tenant="a", input=[Item(item)])
        await router.store.save(new, Outcome(status="completed", body=b"{}"))
        open_bytes = []

        async def find_items(*_):
            open_bytes.append(router.admission.open_bytes)
            return {}

        router.store.find_items = find_items
        await router.ask("a", "POST", "", {"previous_response_id": ID, "input": [{"id": "i"}]})
        assert open_bytes[0] > 100_000
        assert router.admission.open_bytes == 0

    run(test)


def test_a_tenants_full_quota_counts_as_its_limit_and_not_as_an_overload(run):
    async def test(router):
        router.store.check_quota = mock.Mock(side_effect=OverQuotaError("it is full"))
        status, _ = await router.ask("a", "POST", "", {"input": "a"})
        _, ending = router.pool.observer.end.call_args.args
        assert (status, ending) == (429, "rate_limited")

    run(test)


def test_a_cancellation_reaches_the_owner_while_events_cannot_be_written(run):
    async def test(router):
        append = router.store.append

        async def append_if_empty(pending):
            if any(pending.values()):
                raise FullError("full")
            return await append(pending)

        router.store.append = append_if_empty
        request = {"input": "a", "background": True}
        ids = [json.loads((await router.ask("a", "POST", "", request))[1])["id"] for _ in range(2)]
        for owner in router.api.response_state.background.owners:
            owner.journal.add_events([EVENT])
        await router.store.cancel("a", ids[0])  # as another router does
        await until(lambda: router.admission.open_requests == 1)

    run(test)


@pytest.mark.parametrize(("method", "tail"), [("POST", "/cancel"), ("DELETE", "")])
def test_a_withdrawn_response_no_longer_counts_once_its_owner_has_replied(run, method, tail):
    async def test(router):
        request = {"input": "a", "background": True}
        ids = [json.loads((await router.ask("a", "POST", "", request))[1])["id"] for _ in range(2)]
        assert (await router.ask("b", method, f"/{ids[0]}{tail}"))[0] == 404
        assert router.allowances["a"].open_requests == 2
        assert (await router.ask("a", method, f"/{ids[0]}{tail}"))[0] == 200
        assert router.allowances["a"].open_requests == 1
        assert [each.args[1] for each in router.pool.observer.end.call_args_list] == ["cancelled"]

    run(test)


def test_a_background_response_no_longer_counts_for_its_tenant_once_its_end_can_be_read(run):
    async def test(router):
        router.pool.dispatcher.submit = Pinning(router.pool.model, "abc").submit
        router.pool.dispatcher.listen.return_value = None
        finish = router.store.finish
        seen = []

        async def finish_and_count(lease, last, outcome):
            lease_end = await finish(lease, last, outcome)
            seen.append((outcome.status, router.allowances["a"].open_requests))
            return lease_end

        router.store.finish = finish_and_count
        request = {"input": "a", "background": True, "max_output_tokens": 2}
        await router.ask("a", "POST", "", request)
        await until(lambda: router.admission.open_requests == 0)
        assert seen == [("incomplete", 0)]
        assert router.allowances["a"].open_requests == 0

    run(test)
