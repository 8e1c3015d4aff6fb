import itertools
import queue
import threading
import time
from types import SimpleNamespace

from kvbaton.core.actions import Read
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport import reader
from kvbaton.transport.agent import Outcome


def test_an_idle_peer_is_dropped_only_after_its_slow_read_has_ended(monkeypatch):
    monkeypatch.setattr(reader, "_IDLE_PEER_S", 0.05)
    landed, dropped = threading.Event(), {"slow": threading.Event(), "quick": threading.Event()}
    agent = SimpleNamespace(
        heads=range(1),
        start_read=lambda source, *_: source.name,
        poll=lambda name: Outcome.DONE if name == "quick" or landed.is_set() else Outcome.PENDING,
        forget=lambda name: dropped[name].set(),
    )
    reads = reader.Reader(agent, lambda *_: None, print)
    for number, name in enumerate(dropped):
        reads.read(Read(number, Endpoint(name, b"", 0, 1), [0], [0]))
    assert dropped["quick"].wait(10)
    time.sleep(0.2)
    assert not dropped["slow"].is_set()
    landed.set()
    assert dropped["slow"].wait(10)


def test_an_unreachable_peer_is_tried_ever_more_seldom_and_used_once_it_is_back(monkeypatch):
    clock, ended, tries = SimpleNamespace(now=0.0), queue.Queue(), []
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def start_read(*_):
        tries.append(clock.now)
        return 1 if clock.now >= 3600 else None

    agent = SimpleNamespace(
        heads=range(1), start_read=start_read, poll=lambda _: Outcome.DONE, forget=lambda _: None
    )
    reads, results = reader.Reader(agent, lambda _, ok: ended.put(ok), print), []
    for clock.now in range(4000):
        reads.read(Read(0, Endpoint("peer", b"", 0, 1), [0], [0]))
        results.append(ended.get(timeout=10))
    assert sum(at < 3600 for at in tries) < 120
    assert not any(results[:3600])
    assert all(results[3660:])


def test_a_read_is_polled_even_if_its_pause_is_over_before_it_begins(monkeypatch):
    """As when the thread loses its core just then."""
    monkeypatch.setattr(reader, "_POLL_MAX_S", 1e-9)
    ended, polls = queue.Queue(), itertools.cycle([Outcome.PENDING, Outcome.DONE])
    agent = SimpleNamespace(heads=range(1), start_read=lambda *_: 1, poll=lambda _: next(polls))
    reads = reader.Reader(agent, lambda number, _: ended.put(number), print)
    for number in range(20_000):
        reads.read(Read(number, Endpoint("peer", b"", 0, 1), [0], [0]))
        assert ended.get(timeout=10) == number


def test_ranks_spread_their_reads_over_the_sources_copies_of_a_latent_cache():
    followers = tuple(Endpoint(f"peer.{rank}", b"", 0, 1) for rank in (1, 2))
    source, asked = Endpoint("peer", b"", 0, 1, followers=followers), queue.Queue()
    agent = SimpleNamespace(
        heads=range(1), start_read=lambda pool, *_: asked.put(pool.name), forget=lambda _: None
    )
    for rank, expected in enumerate(["peer", "peer.1", "peer.2", "peer"]):
        reader.Reader(agent, lambda *_: None, print, rank=rank).read(Read(0, source, [0], [0]))
        assert asked.get(timeout=10) == expected
