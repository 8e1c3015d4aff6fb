"""`kvbaton serve` as a process: its errors, its children and its end."""

import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.server import KVBATON, ON_GPU, Process, Server, has_ended, wait_for
from kvbaton import __version__
from tests.support.live import Growth, Stream, request
from tests.support.tiny_model import edit_json


def fails(*arguments, **environment):
    """The one line that explains it."""
    process = Process([*KVBATON, *arguments], environment)
    try:
        assert process.popen.wait(60) == 1
        log = process.log()
    finally:
        process.close()
    assert "Traceback" not in log
    (line,) = [line for line in log.splitlines() if line.startswith("error: ")]
    return line


ANY_PORTS = ("--port=0", "--admin-port=0")
NUM_CHILDREN = 3 if ON_GPU else 4  # the router, two workers and, on a CPU, the fork server


def test_it_tells_its_release():
    assert subprocess.check_output([*KVBATON, "--version"], text=True) == f"{__version__}\n"


def test_a_router_is_not_held_to_the_shells_limit_on_files(tiny):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    command = ["prlimit", "--nofile=256:", *KVBATON, "router", tiny, "--workers=127.0.0.1:1"]
    router = Process([*command, *ANY_PORTS], {"KVBATON_CLUSTER_TOKEN": "a" * 32})
    try:
        router.expect("waiting for")
        assert resource.prlimit(router.popen.pid, resource.RLIMIT_NOFILE) == (hard, hard)
    finally:
        router.close()


def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command in ("serve", "decode"):
            line = fails(command, tiny, "--port=0", f"--admin-port={port}")
            assert f"port {port} on 127.0.0.1 is in use; choose another with --admin-port" in line


def test_what_stops_start_up_is_said_once(tiny_copy):
    def serve(*flags, **environment):
        return fails("serve", tiny_copy, *ANY_PORTS, *flags, **environment)

    assert "no/such-model" in fails("serve", "no/such-model", *ANY_PORTS, HF_HUB_OFFLINE="1")
    assert "not enough memory" in serve(KVBATON_KV_CACHE_TOKENS=str(10**12))
    assert "no workers" in serve("--decode=0")
    assert "cannot read /no/template" in serve("--chat-template=/no/template")
    assert "KVBATON_CLUSTER_TOKEN" in fails("prefill", tiny_copy, *ANY_PORTS)
    assert "is not HOST:PORT" in fails("router", tiny_copy, *ANY_PORTS, "--workers=nowhere")
    (tiny_copy / "model.safetensors").write_bytes(b"cut short")
    assert "cannot read the weights" in serve()  # both workers find this
    edit_json(tiny_copy / "config.json", architectures=["GPT2LMHeadModel"])
    assert "architecture GPT2LMHeadModel is not supported" in serve()


def family(server):
    root = psutil.Process(server.process.popen.pid)
    return [root, *root.children(recursive=True)]


def all_ended(processes):
    return all(map(has_ended, processes))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_the_streams_and_leaves_no_process(tiny, assert_exact, signum):
    with Server(tiny) as server:
        processes = family(server)
        streams = [Stream(server, request(20, 3000, seed)) for seed in range(3)]
        for stream in streams:
            stream.reach(2)
        assert server.total("kv_transfer_bytes_total") > 0
        server.process.send(signum)
        server.process.expect("draining 3 requests")
        server.process.send(signum)
        assert_exact(*streams)
        assert server.process.popen.wait(30) == 0
        assert all_ended(processes)


@pytest.mark.parametrize("when", ["loading", "busy"])
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGQUIT])
def test_no_process_outlives_serve_and_its_ports_are_free_at_once(tiny, when, signum):
    ports = ("--port=20990", "--admin-port=20991")
    if when == "busy":
        server = Server(tiny, *ports)
        Stream(server, request(20, 8000)).reach(2)
        process = server.process
    else:
        process = Process([*KVBATON, "serve", tiny, *ports], {})
    root = psutil.Process(process.popen.pid)
    try:
        wait_for(lambda: len(root.children()) == NUM_CHILDREN)
        processes = [root, *root.children()]
        process.send(signum)
        wait_for(lambda: all_ended(processes), 20)
    finally:
        process.close()
    for port in (20990, 20991):
        socket.create_server(("127.0.0.1", port)).close()


def is_decode_worker(process):
    return process.name() == "decode 1" or "decode" in process.cmdline()


def test_a_child_killed_while_loading_ends_serve_with_the_cause(tiny):
    process = Process([*KVBATON, "serve", tiny, *ANY_PORTS], {})
    try:
        root = psutil.Process(process.popen.pid)
        (router,) = wait_for(lambda: [p for p in root.children() if "router" in p.cmdline()])
        router.suspend()  # so that serve is never ready, however quickly the workers load
        (decode,) = wait_for(lambda: [p for p in root.children() if is_decode_worker(p)])
        children = root.children()
        decode.kill()
        assert process.popen.wait(20) == 1
        assert "decode 1 was ended by signal 9" in process.log()
        assert all_ended(children)
    finally:
        process.close()


def test_a_stop_while_loading_exits_0(tiny):
    process = Process([*KVBATON, "serve", tiny, *ANY_PORTS], {})
    try:
        children = wait_for(psutil.Process(process.popen.pid).children)
        process.send(signal.SIGTERM)
        assert process.popen.wait(20) == 0
        assert all_ended(children)
    finally:
        process.close()


# The command, which signals itself at the first audit event that has the given name and text.
SIGNALLED_AT = """
import signal, sys
from kvbaton_cli.main import main

signum, event, text = (sys.argv.pop(1) for _ in range(3))
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

def hook(name, arguments):
    if name == event and text in str(arguments[0]):
        signal.raise_signal(int(signum))

sys.addaudithook(hook)
main()
"""


@pytest.mark.parametrize(
    ("signum", "event", "text"),
    [
        (signal.SIGTERM, "open", "config.json"),
        (signal.SIGINT, "open", "config.json"),
        (signal.SIGTERM, "subprocess.Popen", "/bin/sh"),  # the private store's janitor
        (signal.SIGHUP, "subprocess.Popen", "/bin/sh"),
    ],
)
def test_a_stop_before_any_worker_starts_exits_0_and_leaves_no_token(
    tiny, tmp_path, signum, event, text
):
    command = [sys.executable, "-c", SIGNALLED_AT, int(signum), event, text]
    process = Process([*command, "serve", tiny, *ANY_PORTS], {"XDG_STATE_HOME": str(tmp_path)})
    try:
        assert process.popen.wait(60) == 0
        assert "Traceback" not in process.log()
    finally:
        process.close()
    assert not list(tmp_path.glob("kvbaton/*"))


def test_each_child_is_restarted_and_the_tools_find_the_token(tiny, tmp_path, assert_exact):
    with Server(tiny, "--prefill=1", "--decode=2", XDG_STATE_HOME=str(tmp_path)) as server:

        def tool(*arguments):
            command = [*KVBATON, *arguments, f"--admin-port={server.admin_port}"]
            environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        (token_file,) = (tmp_path / "kvbaton").iterdir()
        assert token_file.stat().st_mode & 0o777 == 0o600
        (prefill,), (decode, _) = server.workers("prefill"), server.workers("decode")
        assert decode["id"] in tool("status").stdout
        assert "there is no worker 'nobody'" in tool("drain", "nobody").stderr
        assert tool("drain", decode["id"]).stdout == f"{decode['id']} has stopped\n"
        os.kill(prefill["pid"], signal.SIGKILL)
        server.wait_for_workers(3, gone=prefill["id"])
        assert "exited with status 0; restarting" in server.process.log()

        (router,) = [p for p in family(server) if "router" in p.cmdline()]
        assert "libtorch" not in Path(f"/proc/{router.pid}/maps").read_text()
        frozen = server.workers("decode")[0]["pid"]  # a new router must not wait for this one
        os.kill(frozen, signal.SIGSTOP)
        router.kill()
        wait_for(lambda: all_ended([router]))
        wait_for(lambda: httpx.get(f"{server.url}/ready", timeout=30).status_code == 200, 20)
        server.wait_for_workers(2)
        growth = Growth(server)
        assert_exact(Stream(server, request(40, 9)))
        growth.assert_moved(1)


def test_nothing_listens_beyond_loopback_and_no_idle_thread_spins(split):
    split.client.complete(request(40, 9))
    for process in family(split):
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::1"}
        tasks = Path(f"/proc/{process.pid}/task")

        def asleep(tasks=tasks):
            return all("S (sleeping)" in (t / "status").read_text() for t in tasks.iterdir())

        wait_for(asleep, 10)
