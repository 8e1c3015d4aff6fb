import pytest

from kvbaton import host
from kvbaton.errors import SetupError


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": "1000"}, 2, 1000),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1, None),
        ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": "2000"}, 8, 2000),
        (
            "4:cpu,cpuacct:/pod\n3:memory:/pod\n",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "3000",
            },
            3,
            3000,
        ),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None),
    ],
)
def test_a_containers_limits_count(monkeypatch, tmp_path, membership, files, cores, memory):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert host.cores() == cores
    assert host.memory_bytes() == memory if memory else host.memory_bytes() > 1 << 20


def test_a_pods_request_is_a_number_of_bytes(monkeypatch):
    for value, expected in (("1610612736", 1536 << 20), ("0", None), ("", None)):
        monkeypatch.setenv("KVBATON_MEMORY_REQUEST", value)
        assert host.requested_memory_bytes() == expected
    monkeypatch.setenv("KVBATON_MEMORY_REQUEST", "2Gi")
    with pytest.raises(SetupError, match="must be a number of bytes, not '2Gi'"):
        host.requested_memory_bytes()
