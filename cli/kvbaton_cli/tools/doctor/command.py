"""`kvbaton doctor`: whether this host can move KV, how fast, and how to mend what is wrong."""

import dataclasses
import importlib
import importlib.metadata
import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.transport.advice import RAISE_LOCKED_MEMORY, advise
from kvbaton.transport.devices import Port, locked_memory_limit, rdma_ports
from kvbaton.transport.routes import Transport
from kvbaton_cli.commands.flags import Device, LogLevel, flag

if TYPE_CHECKING:
    from kvbaton_cli.tools.doctor.peer import Measured

Verdict = Literal["ok", "warning", "FAULT"]

_MEND_START = (
    "UCX's own messages, if any, are above. Try without the UCX_ variables, check that "
    "`python -c 'import nixl'` works, and lift any limit on locked memory."
)
_MEND_HOST = (
    "Workers on one host could copy directly. They need one PID namespace, permission to "
    "ptrace each other (kernel.yama.ptrace_scope, seccomp), and cma in UCX_TLS if that is set."
)
_MEND_GPU = (
    "Workers on one host could use CUDA IPC. They need one IPC and PID namespace, GPUs that "
    "see each other (`nvidia-smi topo -p2p r`), cuda_ipc in UCX_TLS if that is set, and no "
    "expandable_segments in PYTORCH_CUDA_ALLOC_CONF."
)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    subject: str
    fact: str
    mend: str = ""


def doctor(
    device: Device = "auto",
    require_rdma: Annotated[
        bool, flag("require-rdma", "Count it a fault if KV would not go by RDMA.", switch=True)
    ] = False,
    megabytes: Annotated[int, flag("megabytes", "MiB in one transfer.", min=1, max=4096)] = 64,
    timeout: Annotated[float, flag("timeout", "Seconds for one transfer.", min=0.1, max=3600)] = 30,
    log_level: LogLevel = "warning",
) -> None:
    """Check that this host can move KV. The status is 1 if there is a fault."""
    ports, locked = rdma_ports(), locked_memory_limit()
    checks = (
        _check_packages(),
        check_ports(ports, locked),
        _check_transfers(device, megabytes, timeout, log_level, require_rdma=require_rdma),
    )
    verdicts = [_show(finding) for check in checks for finding in check]
    print(f"\nFaults: {verdicts.count('FAULT')}. Warnings: {verdicts.count('warning')}.")
    raise typer.Exit(int("FAULT" in verdicts))


def _show(finding: Finding) -> Verdict:
    print(f"{finding.verdict:<8}{finding.subject:<16}{finding.fact}", flush=True)
    if finding.mend:
        advice = textwrap.fill(finding.mend, 76, break_on_hyphens=False)
        print(textwrap.indent(advice, " " * 24), flush=True)
    return finding.verdict


def _check_packages() -> Iterator[Finding]:
    """NIXL is proved by the transfer, and need not come from a wheel."""
    for name in ("nixl", "torch", *(["triton"] if host.has_gpu() else [])):
        try:
            yield Finding("ok", name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield Finding("warning", name, "pip does not know it", f"Run `pip install {name}`.")
    try:
        importlib.import_module("kvbaton.kernels.cpu._native")
        yield Finding("ok", "CPU kernels", "the C++ extension loads")
    except ImportError as error:
        mend = "Serving on a CPU is slow without it; a GPU does not need it. Reinstall kvbaton."
        yield Finding("warning", "CPU kernels", f"the C++ extension does not load: {error}", mend)
    if settings := [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("UCX_")]:
        yield Finding("ok", "settings", " ".join(settings))


def check_ports(ports: list[Port], locked: int | None) -> Iterator[Finding]:
    for port in ports:
        fact = f"{port.name} is {port.state} ({port.description})"
        if port.usable:
            yield Finding("ok", "RDMA port", fact)
        else:
            mend = advise(Transport.UNKNOWN, [port], locked, gpu=False)
            yield Finding("warning", "RDMA port", fact, mend)
    if not ports:
        yield Finding("ok", "RDMA ports", "none")
    if locked is None:
        yield Finding("ok", "locked memory", "unlimited")
    elif any(port.usable for port in ports):
        mend = f"RDMA locks its queues, and a pool in host memory. {RAISE_LOCKED_MEMORY}"
        yield Finding("warning", "locked memory", f"{locked >> 10:,} KiB", mend)
    else:
        yield Finding("ok", "locked memory", f"{locked >> 10:,} KiB, which only RDMA would need")


def _check_transfers(
    device: str, blocks: int, timeout_s: float, log_level: str, *, require_rdma: bool
) -> Iterator[Finding]:
    # These load numpy, which a router does without.
    from kvbaton_cli.tools.doctor.peer import Measured, Setup, Started
    from kvbaton_cli.tools.doctor.transfer import running_peer

    subject = "start"
    try:
        with (
            running_peer(Setup(True, blocks, device, timeout_s), log_level) as source,
            running_peer(Setup(False, blocks, device, timeout_s), log_level) as destination,
        ):
            sending, receiving = source.expect(Started), destination.expect(Started)
            yield Finding("ok", "libraries", receiving.libraries)
            if receiving.no_gpu:
                yield Finding("warning", "GPU", receiving.no_gpu, "Workers will use the CPU.")
            yield Finding("ok", "memory", f"{blocks} MiB, {sending.memory} to {receiving.memory}")
            near, far = sending.endpoints
            subject = "on this host"
            destination.send(near)
            yield judge_near(destination.expect(Measured), gpu=near.gpu is not None)
            subject = "between hosts"
            destination.send(far)
            measured = destination.expect(Measured)
            yield judge_far(measured, gpu=far.gpu is not None, require_rdma=require_rdma)
    except SetupError as error:
        # UCX_TLS may rightly allow only what works within one host.
        harmless = subject == "between hosts" and "UCX_TLS" in os.environ and not require_rdma
        yield Finding("warning" if harmless else "FAULT", subject, str(error), _MEND_START)


def judge_near(measured: "Measured", *, gpu: bool) -> Finding:
    finding = _judge_bytes("on this host", measured)
    if finding.verdict != "ok" or measured.route.transport.as_good_as_rdma:
        return finding
    return dataclasses.replace(finding, verdict="warning", mend=_MEND_GPU if gpu else _MEND_HOST)


def judge_far(measured: "Measured", *, gpu: bool, require_rdma: bool) -> Finding:
    finding, transport = _judge_bytes("between hosts", measured), measured.route.transport
    if finding.verdict != "ok" or transport is Transport.RDMA:
        return finding
    mend = advise(transport, rdma_ports(), locked_memory_limit(), gpu=gpu)
    return dataclasses.replace(finding, verdict="FAULT" if require_rdma else "warning", mend=mend)


def _judge_bytes(subject: str, measured: "Measured") -> Finding:
    if not measured.intact:
        mend = "Do not serve from this host. Rule the transport out with UCX_TLS, and try again."
        return Finding("FAULT", subject, f"wrong bytes arrived by {measured.route}", mend)
    return Finding("ok", subject, f"{measured.bytes_per_s / 1e6:,.1f} MB/s by {measured.route}")
