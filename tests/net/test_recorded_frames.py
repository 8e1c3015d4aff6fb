"""This release against the bytes of earlier ones. Each line is a name and a frame, in hex."""

import asyncio
import socket
import typing
from pathlib import Path

import msgspec
import pytest

from kvbaton.net.link import Link
from kvbaton.protocol import messages as m
from kvbaton.protocol.lifecycle import Report

RECORDED = Path(__file__).with_name("recorded")
KINDS = {"Hello": m.Hello, "ToWorker": list[m.ToWorker], "ToRouter": list[m.ToRouter]}


def lines(name):
    pairs = (line.split() for line in (RECORDED / name).read_text().splitlines())
    return [(label, bytes.fromhex(frame)) for label, frame in pairs]


FRAMES = lines("frames.txt")


async def exchange(received, act):
    """What `act(link)` returns and sends, when the peer has sent `received`."""
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(received)
        reader, writer = await asyncio.open_connection(sock=ours)
        result = await asyncio.wait_for(act(Link(reader, writer)), 10)
        writer.close()
        await writer.wait_closed()
        return result, theirs.recv(1 << 16)


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(("label", "frame"), FRAMES, ids=[label for label, _ in FRAMES])
def test_an_old_frame_is_read_and_would_be_sent_with_all_its_fields(label, frame):
    async def echo(link):
        link.write(await link.read(KINDS[label.partition(".")[0]]))

    _, sent = asyncio.run(exchange(frame, echo))
    assert int.from_bytes(sent[:4], "big") == len(sent) - 4
    assert holds(*(msgspec.msgpack.decode(each[4:]) for each in (sent, frame)))


def test_the_fields_of_a_later_release_are_ignored():
    def widen(value):
        if isinstance(value, list):
            return [widen(each) for each in value]
        if isinstance(value, dict):
            mappings = ("transports", "outputs")  # their keys are data, not fields
            return {k: v if k in mappings else widen(v) for k, v in value.items()} | {"new": 1}
        return value

    for label, frame in FRAMES:
        decode = msgspec.msgpack.Decoder(KINDS[label.partition(".")[0]]).decode
        wider = msgspec.msgpack.encode(widen(msgspec.msgpack.decode(frame[4:])))
        assert decode(wider) == decode(frame[4:])


def test_every_message_and_field_is_in_a_recorded_frame():
    def fields(kind, seen=()):
        if kind in seen or not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
            return {name for inner in typing.get_args(kind) for name in fields(inner, seen)}
        own = msgspec.structs.fields(kind)
        return {
            name for each in own for name in (each.encode_name, *fields(each.type, (*seen, kind)))
        }

    kinds = {"Hello": m.Hello}
    for way in ("ToWorker", "ToRouter"):
        kinds |= {f"{way}.{each.__name__}": each for each in typing.get_args(getattr(m, way))}
    for name, kind in kinds.items():
        frames = b"".join(frame for label, frame in FRAMES if label == name)
        assert frames, name
        assert [each for each in fields(kind) if msgspec.msgpack.encode(each) not in frames] == []


@pytest.mark.parametrize("dialled", [True, False])
def test_the_handshake_is_the_same(monkeypatch, dialled):
    recorded = dict(lines("handshake.txt"))
    ours, theirs = (recorded[side] for side in ("router", "worker")[:: 1 if dialled else -1])
    monkeypatch.setattr("secrets.token_bytes", lambda size: bytes([dialled]) * size)
    _, sent = asyncio.run(exchange(theirs, lambda s: s.authenticate(["secret"], dialled=dialled)))
    assert sent == ours


def test_an_old_report_is_read_and_would_be_sent_with_all_its_fields():
    for line in (RECORDED / "reports.jsonl").read_text().splitlines():
        sent = msgspec.json.encode(msgspec.json.decode(line, type=Report))
        assert holds(msgspec.json.decode(sent), msgspec.json.decode(line))


def test_cache_groups_add_no_byte_for_a_model_with_one_full_group():
    for label, frame in FRAMES:
        old = msgspec.msgpack.decode(frame[4:], type=KINDS[label.partition(".")[0]])
        for name in (b"cache_groups", b"frees_blocks"):
            assert (name in msgspec.msgpack.encode(old)) == (name in frame)
