"""Says which code and which processor a figure comes from."""

import platform
import subprocess
from pathlib import Path

from kvbaton import host

# The kernel's names for the vector extensions that matter to these benchmarks, and the usual ones.
_EXTENSIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX512-VNNI",
    "avx512_bf16": "AVX512-BF16",
    "amx_bf16": "AMX",
    "asimd": "NEON",
    "sve": "SVE",
    "bf16": "BF16",
}
_CPUINFO = Path("/proc/cpuinfo")


def describe_commit(root: Path, page: Path) -> str:
    """Changes to `page`, which is below `root`, do not count, since a run makes them itself."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        commit = git("rev-parse", "--short", "HEAD")
        others = f":(exclude){page.relative_to(root)}"
        changes = git("status", "--porcelain", "--untracked-files=no", "--", ".", others)
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"
    return f"commit {commit} with uncommitted changes" if changes else f"commit {commit}"


def describe_processor(cpuinfo: Path = _CPUINFO) -> str:
    """A virtual machine may give only a brand as the name. The family and model tell the rest."""
    fields = _first_processor(cpuinfo)
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    cores = "1 core" if host.cores() == 1 else f"{host.cores()} cores"
    extensions = ", ".join(vector_extensions(cpuinfo)) or "no known vector extension"
    return f"{cores} of {name} with {extensions}"


def vector_extensions(cpuinfo: Path = _CPUINFO) -> list[str]:
    fields = _first_processor(cpuinfo)
    flags = fields.get("flags", fields.get("Features", "")).split()
    return [name for flag, name in _EXTENSIONS.items() if flag in flags]


def _first_processor(cpuinfo: Path) -> dict[str, str]:
    first, _, _ = cpuinfo.read_text().partition("\n\n")
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
