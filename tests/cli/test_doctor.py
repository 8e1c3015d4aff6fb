import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import psutil
import pytest

from benchmarks.server import KVBATON, Process, wait_for
from kvbaton.host import has_gpu
from kvbaton.transport.devices import Port, rdma_ports
from kvbaton.transport.routes import Route, Transport
from kvbaton_cli.tools.doctor.command import check_ports, judge_between_hosts, judge_same_host
from kvbaton_cli.tools.doctor.peer import Measured

ROOT = Path(__file__).parents[2]
without_rdma = pytest.mark.skipif(bool(rdma_ports()), reason="this host has an RDMA device")


def doctor(*flags, command=KVBATON, **environment):
    command = [*command, "doctor", "--device=cpu", "--megabytes=4", *flags]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


@without_rdma
def test_a_lack_of_rdma_is_a_fault_only_where_it_is_required():
    result = doctor()
    assert result.returncode == 0
    assert re.search(r"ok +on this host +[\d,.]+ MB/s by same_host", result.stdout)
    assert re.search(r"warning +between hosts .* by tcp .*\n +This host has no RDMA", result.stdout)
    result = doctor("--require-rdma")
    assert result.returncode == 1
    assert re.search(r"FAULT +between hosts", result.stdout)


def test_tcp_within_a_host_is_a_warning():
    result = doctor(UCX_TLS="tcp")
    assert result.returncode == 0
    assert re.search(r"warning +on this host .* by tcp", result.stdout)


def test_a_setting_that_stops_ucx_is_a_fault_with_ucxs_own_reason():
    result = doctor(UCX_TLS="pigeon")
    assert result.returncode == 1
    assert re.search(r"FAULT +start +NIXL cannot start", result.stdout)
    assert "UCX_TLS=pigeon" in result.stdout
    assert re.search(r"UCX: .*pigeon", result.stderr)
    assert "Traceback" not in result.stderr


def test_an_end_that_dies_is_a_fault_and_no_process_is_left():
    process = Process([*KVBATON, "doctor"], {})
    try:
        parent = psutil.Process(process.popen.pid)
        ends = wait_for(lambda: len(found := parent.children()) == 2 and found)
        ends[0].kill()
        assert process.popen.wait(120) == 1
        assert re.search(r"FAULT +start +the \w+ process ended: Killed", process.log())
        assert not any(end.is_running() for end in ends)
    finally:
        process.close()


@pytest.mark.skipif(has_gpu(), reason="torch is rightly imported where there is a GPU")
def test_it_needs_neither_an_install_nor_the_extension_nor_torch(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in project["tool"]["scikit-build"]["wheel"]["packages"]:
        ignore = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / package, tmp_path / Path(package).name, ignore=ignore)
    (tmp_path / "torch.py").write_text("import os; os._exit(99)")
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("platlib")])
    command = [sys.executable, "-S", "-m", "kvbaton_cli"]  # -S: no editable install
    result = doctor("--device=auto", command=command, PYTHONPATH=path)
    assert result.returncode == 0
    assert re.search(r"warning +CPU kernels", result.stdout)
    assert "MB/s" in result.stdout


@pytest.mark.gpu
def test_gpu_memory_moves_by_cuda_ipc():
    result = doctor("--device=cuda")
    assert result.returncode == 0
    assert re.search(r"ok +on this host .* by cuda_ipc", result.stdout)


def measured(transport, intact=True):
    return Measured(Route(Transport(transport), ""), 1e9, intact)


def test_wrong_bytes_are_a_fault_on_any_transport():
    assert judge_same_host(measured("cuda_ipc", intact=False), gpu=True).verdict == "FAULT"
    assert (
        judge_between_hosts(measured("rdma", intact=False), gpu=True, require_rdma=False).verdict
        == "FAULT"
    )


def test_a_copy_through_the_host_is_told_from_the_direct_ways():
    assert judge_same_host(measured("cuda_ipc"), gpu=True).verdict == "ok"
    assert "CUDA IPC" in judge_same_host(measured("staged_tcp"), gpu=True).advice
    for transport, verdict in [("rdma", "ok"), ("staged_rdma", "FAULT"), ("unknown", "FAULT")]:
        assert (
            judge_between_hosts(measured(transport), gpu=True, require_rdma=True).verdict == verdict
        )


def test_little_locked_memory_matters_only_beside_a_usable_port():
    port = Port("mlx5_0:1", "ACTIVE", "InfiniBand", accessible=True)
    assert [each.verdict for each in check_ports([], 65536)] == ["ok", "ok"]
    assert [each.verdict for each in check_ports([port], None)] == ["ok", "ok"]
    assert "ulimit -l" in list(check_ports([port], 65536))[-1].advice
    down, locked = check_ports([port._replace(state="DOWN")], 65536)
    assert (down.verdict, locked.verdict) == ("warning", "ok")
