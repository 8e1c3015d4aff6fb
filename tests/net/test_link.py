import asyncio
import socket

import msgspec
import pytest

from kvbaton.net import link as module
from kvbaton.net.link import Link, LinkError
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES


def run(scenario):
    async def main():
        ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        try:
            async with asyncio.timeout(20):
                return await scenario(*(Link(*end) for end in ends), ends[0][1])
        finally:
            for _, writer in ends:
                writer.close()

    return asyncio.run(main())


def greet(a, b, tokens=(["secret"], ["secret"])):
    sides = (a.authenticate(tokens[0], dialled=True), b.authenticate(tokens[1], dialled=False))
    return asyncio.gather(*sides, return_exceptions=True)


def test_messages_arrive_typed_and_in_order_however_large(monkeypatch):
    monkeypatch.setattr(module, "MAX_FRAME_BYTES", 2000)
    sent = [m.Lease(epoch, list(range(100)), 1600) for epoch in range(100)]

    async def scenario(a, b, _):
        assert await greet(a, b) == [None, None]
        a.send(sent)
        received = []
        async for frame in b.frames(m.ToWorker, m.Heartbeat, 5):
            if len(received := received + frame) == len(sent):
                return received
        return None

    assert run(scenario) == sent


def test_both_sides_refuse_a_wrong_token():
    errors = run(lambda a, b, _: greet(a, b, (["secret"], ["other", "third"])))
    assert ["KVBATON_CLUSTER_TOKEN differs" in str(error) for error in errors] == [True, True]


@pytest.mark.parametrize("tokens", [(["old", "new"], ["new"]), (["old"], ["new", "old"])])
def test_one_token_in_common_is_enough(tokens):
    assert run(lambda a, b, _: greet(a, b, tokens)) == [None, None]


def test_a_peer_cannot_pass_by_echoing_what_it_is_sent():
    async def scenario(a, b, _):
        async def echo():
            for _ in range(2):
                b.write(await b.read(dict))

        return await asyncio.gather(a.authenticate(["secret"], dialled=True), echo())

    with pytest.raises(LinkError, match="TOKEN differs"):
        run(scenario)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "too large; is the peer kvbaton"),
        (b"\0\0\0\1\xc1", "malformed"),
        (b"\0\0\0\x12\x82\xa7version\x63\xa5nonce\xc4\0", r"protocol version differs \(99 against"),
    ],
)
def test_a_strange_greeting_is_refused_with_its_cause(data, cause):
    async def scenario(_, b, raw):
        raw.write(data)
        await b.authenticate(["secret"], dialled=False)

    with pytest.raises(LinkError, match=cause):
        run(scenario)


def test_heartbeats_keep_an_idle_link_open_and_silence_ends_it(monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT_S", 0.01)

    async def scenario(a, b, _):
        async def listen(link):
            async for _ in link.frames(m.ToWorker, m.Heartbeat, 0.1):
                pass

        await greet(a, b)
        ours, theirs = asyncio.create_task(listen(a)), asyncio.create_task(listen(b))
        await asyncio.sleep(0.5)
        assert not ours.done()
        theirs.cancel()
        with pytest.raises(LinkError, match=r"silent for 0\.1 s"):
            await ours
        assert a.fell_silent

    run(scenario)


def test_a_peer_that_never_reads_is_cut_off(monkeypatch):
    monkeypatch.setattr(module, "_MAX_UNSENT_BYTES", 1 << 20)

    async def scenario(a, b, _):
        await greet(a, b)
        for _ in range(100):
            a.write(bytes(100_000))
        await a.read(bytes)

    with pytest.raises(LinkError, match="does not read"):
        run(scenario)


def test_features_cross_in_the_greeting_and_a_peer_may_state_none():
    async def scenario(a, b, _):
        dialling = a.authenticate(["secret"], dialled=True, features=("new", "newer"))
        await asyncio.gather(dialling, b.authenticate(["secret"], dialled=False))
        return a.peer_features, b.peer_features

    assert run(scenario) == (set(), {"new", "newer"})


def test_the_greeting_with_every_feature_fits_the_first_releases_limit():
    assert len(msgspec.msgpack.encode(module._Greeting(1, bytes(16), FEATURES))) <= 1024


def test_a_message_that_cannot_be_read_spares_the_rest_of_its_frame():
    async def scenario(a, b, _):
        await greet(a, b)
        a.write([m.Cut(1), {"type": "Novelty", "epoch": 2}, {"type": "Lease"}, m.Cut(3)])
        return await anext(b.frames(m.ToWorker, m.Heartbeat, 5, tolerant=True))

    first, unknown, incomplete, last = run(scenario)
    assert (first, unknown.epoch, incomplete.epoch, last) == (m.Cut(1), 2, None, m.Cut(3))
    assert "Novelty" in unknown.reason


def test_a_large_frame_that_comes_slowly_is_not_silence(monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT_S", 0.01)
    frame = msgspec.msgpack.encode([m.Forget("x" * (4 << 20))])

    async def scenario(a, b, raw):
        await greet(a, b)
        received = asyncio.ensure_future(anext(b.frames(m.ToWorker, m.Heartbeat, 0.2)))
        raw.write(len(frame).to_bytes(4))
        for start in range(0, len(frame), 1 << 16):
            raw.write(frame[start : start + (1 << 16)])
            await asyncio.sleep(0.01)
        return await received

    assert len(run(scenario)[0].peer) == 4 << 20
