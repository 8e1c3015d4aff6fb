import asyncio
from types import SimpleNamespace

from kvbaton.protocol.messages import Token
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.routes import reply
from kvbaton_router.supervision.state import Sequence
from tests.router.rig import CHAT, spec_of
from tests.support.templates import HELLO, served


def test_a_client_that_never_reads_is_dropped_and_a_quiet_stream_is_not(monkeypatch):
    monkeypatch.setattr(reply, "SEND_TIMEOUT_S", 0.2)

    async def outcome(reads):
        async def pieces():
            for _ in range(50):
                yield await asyncio.sleep(0.01, [])

        async def send(message):
            await asyncio.sleep(0 if reads or "status" in message else 60)

        formatter, ended = SimpleNamespace(opening=bytes, add=bytes, closing=bytes), []
        generation = SimpleNamespace(pieces=pieces, close=int)
        response = reply.Reply(
            generation, formatter, stream=True, error_body=str, on_status=int, on_end=ended.append
        )
        await response({}, asyncio.Event().wait, send)
        return ended

    assert [asyncio.run(outcome(reads)) for reads in (True, False)] == [["ok"], ["cancelled"]]


def test_choices_first_appear_in_order_whichever_is_the_fastest(tiny):
    model, events = served(tiny), []

    def submit(record, siblings, updated, deferred):
        events.append(updated)
        return Sequence(record, siblings)

    async def run():
        spec = spec_of(CHAT, model, messages=HELLO, n=3)
        dispatcher = SimpleNamespace(submit=submit, num_slots=lambda: 256)
        generation = Generation(spec, model.tokenizer, dispatcher, int)
        pieces, seen = generation.pieces(), []
        for index in (2, 0, 1, 2):
            generation.sequences[index].output.append(Token(0, 0, 66))
            events[index].set()
            seen.append([index for index, _ in await anext(pieces)])
        return seen

    assert asyncio.run(run()) == [[], [0], [1, 2], [2]]
