"""The files in recorded/ are what UCX 1.23 printed while an agent connected to one peer.

To record another, run `kvbaton doctor --log-level debug`.
"""

import re
from pathlib import Path

import pytest

from kvbaton.transport.routes import Route, RouteBook, Transport, parse_lanes, parse_routes

BLOCK = 1 << 16


def recorded(name):
    return (Path(__file__).parent / "recorded" / f"{name}.txt").read_text().splitlines()


def table(*rows, into="host memory", source="host", verb="read by ucp_get*(multi) into"):
    """Not recorded: put together from the format strings in UCX's source."""
    title = ["| a inter-node cfg#1 |", f"| remote memory {verb} {into} from {source} |"]
    return [*title, "| Range | Description | Config |", *(f"| {row} |" for row in rows)]


@pytest.mark.parametrize(
    ("name", "transport", "detail"),
    [
        ("cma", "same_host", "zero-copy over cma/memory"),  # though its lanes name RDMA too
        ("cuda_ipc", "cuda_ipc", "zero-copy over cuda_ipc/cuda"),
        ("cuda_tcp", "staged_tcp", "software emulation over tcp/lo"),
        ("tcp", "tcp", "software emulation over tcp/lo"),
        ("verbs", "rdma", "zero-copy over rc_verbs/rxe0:1"),
        ("verbs_copy_out", "staged_rdma", "copy-out over rc_verbs/rxe0:1"),
        ("verbs_datagrams", "staged_rdma", "software emulation over ud_verbs/rxe0:1"),
    ],
)
def test_recorded_output(name, transport, detail):
    assert parse_routes(recorded(name), BLOCK) == [Route(Transport(transport), detail)]


@pytest.mark.parametrize(
    ("row", "transport"),
    [
        ("zero-copy | rc_mlx5/mlx5_0:1", "rdma"),
        ("zero-copy | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on dc_mlx5/mlx5_1:1/path0", "rdma"),
        ("zero-copy | rc_mlx5/mlx5_0:1 50% on path0 and 50% on path1", "rdma"),
        ("software emulation | rc_mlx5/mlx5_0:1", "staged_rdma"),
        ("software emulation | tcp/eth0", "staged_tcp"),
        ("software emulation | sysv/memory", "staged_same_host"),
        ("(?) rndv using zero-copy write to remote, cuda_copy, frag host | srd/a:1", "staged_rdma"),
        ("zero-copy | 90% on rc_mlx5/mlx5_0:1 and 10% on tcp/eth0", "unknown"),
        ("zero-copy | warp/drive0", "unknown"),
        ("telepathy | rc_mlx5/mlx5_0:1", "unknown"),
        ("stub protocol | ", "unknown"),
    ],
)
def test_reads_between_gpus(row, transport):
    lines = table(f"0..inf | {row}", into="cuda/GPU0", source="cuda/dev[0]")
    assert [route.transport for route in parse_routes(lines, BLOCK)] == [transport]


def test_the_row_for_a_blocks_size_counts():
    rows = ("0 | short | tcp/lo", "1..64K | copy-out | srd/a:1", "65537..1M | zero-copy | srd/a:1")
    found = [parse_routes(table(*rows), size) for size in (BLOCK, BLOCK + 1, 2**20, 2**20 + 1)]
    assert [[r.transport for r in each] for each in found] == [
        ["staged_rdma"],
        ["rdma"],
        ["rdma"],
        [],
    ]


def test_tables_about_other_operations_do_not_count():
    write = table("0..inf | zero-copy | rc_mlx5/mlx5_0:1", verb="write by ucp_put* from")
    assert [r.transport for r in parse_routes(write + recorded("tcp") + write, BLOCK)] == ["tcp"]


def identify(book, lines, from_gpu=False):
    return book.identify(lines, BLOCK, from_gpu=from_gpu).transport


def test_a_peer_without_a_table_is_known_by_its_lanes():
    book, names = RouteBook(), ("cma", "verbs_copy_out", "cma_again", "verbs_again")
    assert not parse_routes(recorded("cma_again") + recorded("verbs_again"), BLOCK)
    assert [identify(book, recorded(name)) for name in names] == ["same_host", "staged_rdma"] * 2


def test_the_order_of_a_peers_addresses_does_not_change_its_lanes():
    lines = recorded("verbs_again")
    moved = [line.replace("addr[1]", "addr[7]") for line in lines]
    assert moved != lines
    assert parse_lanes(moved) == parse_lanes(lines) != parse_lanes(recorded("cma_again"))


def test_a_connection_that_another_opens_meanwhile_is_passed_over():
    def opened(name, endpoint, cause):
        lines = [re.sub(r"ep 0x\w+", f"ep {endpoint}", line) for line in recorded(name)]
        return [f"UCX  DEBUG created ep {endpoint} to <no debug data> {cause}", *lines]

    book = RouteBook()
    identify(book, recorded("cma"))
    identify(book, recorded("verbs_copy_out"))
    own = opened("cma_again", "0xa", "from api call")
    other = opened("verbs_again", "0xb", "remote-request")
    assert identify(book, own + other) == identify(book, other[1:] + own) == "same_host"
    assert identify(book, other) == "unknown"


def test_what_cannot_be_told_is_unknown():
    book = RouteBook()
    assert identify(book, []) == "unknown"
    identify(book, recorded("cma"))
    assert identify(book, recorded("verbs_again")) == "unknown"
    assert identify(book, recorded("cma_again"), from_gpu=True) == "unknown"
    assert identify(book, []) == "same_host", "UCX has printed no other choice"
    identify(book, recorded("tcp"))
    assert identify(book, []) == "unknown"


def test_peers_with_the_same_lanes_may_differ():
    """As when only some of them have memory that the fast lane can reach."""
    book, lanes = RouteBook(), recorded("cma_again")
    identify(book, recorded("cma"))
    assert identify(book, lanes + table("0..inf | software emulation | tcp/lo")) == "tcp"
    assert identify(book, lanes) == "unknown"
