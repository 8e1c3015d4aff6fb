"""`kvbaton doctor`: whether this host can move KV, how fast, and how to fix what is wrong."""

import dataclasses
import importlib
import importlib.metadata
import itertools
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
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import Device, LogLevel

if TYPE_CHECKING:
    from kvbaton_cli.tools.doctor.peer import Measured

Verdict = Literal["ok", "warning", "FAULT"]

_START_ADVICE = (
    "UCX's own messages, if any, are above. Try without the UCX_ variables, check that "
    "`python -c 'import nixl'` works, and lift any limit on locked memory."
)
_SAME_HOST_ADVICE = (
    "Workers on one host could copy directly. They need one PID namespace, permission to "
    "ptrace each other (kernel.yama.ptrace_scope, seccomp), and cma in UCX_TLS if that is set."
)
_CUDA_IPC_ADVICE = (
    "Workers on one host could use CUDA IPC. They need one IPC and PID namespace, GPUs that "
    "see each other (`nvidia-smi topo -p2p r`), cuda_ipc in UCX_TLS if that is set, and no "
    "expandable_segments in PYTORCH_CUDA_ALLOC_CONF."
)


@dataclass(frozen=True)
class Finding:
    """One line of the report, and the advice that is printed under it."""

    verdict: Verdict
    subject: str
    fact: str
    advice: str = ""


def doctor(
    device: Device = "auto",
    require_rdma: Annotated[
        bool, flag("require-rdma", "Report a fault if KV would not travel by RDMA.", switch=True)
    ] = False,
    megabytes: Annotated[
        int, flag("megabytes", "The size of one transfer.", min=1, max=4096, metavar="MIB")
    ] = 64,
    timeout: Annotated[
        float,
        flag("timeout", "How long one transfer may take.", min=0.1, max=3600, metavar="SECONDS"),
    ] = 30,
    log_level: LogLevel = "warning",
) -> None:
    """Check that this host can move KV. The status is 1 if there is a fault."""
    findings = itertools.chain(  # each check runs only once those before it have been shown
        _check_packages(),
        check_ports(rdma_ports(), locked_memory_limit()),
        _check_transfers(device, megabytes, timeout, log_level, require_rdma=require_rdma),
    )
    verdicts = []
    for finding in findings:
        _show(finding)
        verdicts.append(finding.verdict)
    print(f"\nFaults: {verdicts.count('FAULT')}. Warnings: {verdicts.count('warning')}.")
    raise typer.Exit(1 if "FAULT" in verdicts else 0)


def _show(finding: Finding) -> None:
    print(f"{finding.verdict:<8}{finding.subject:<16}{finding.fact}", flush=True)
    if finding.advice:
        wrapped = textwrap.fill(finding.advice, 76, break_on_hyphens=False)
        print(textwrap.indent(wrapped, " " * 24), flush=True)


def _check_packages() -> Iterator[Finding]:
    """A package that pip does not know is only a warning: NIXL need not come from a wheel."""
    packages = ["nixl", "torch"]
    if host.has_gpu():
        packages.append("triton")
    for name in packages:
        try:
            yield Finding("ok", name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield Finding("warning", name, "pip does not know it", f"Run `pip install {name}`.")
    try:
        importlib.import_module("kvbaton.kernels.cpu._native")
        yield Finding("ok", "CPU kernels", "the C++ extension loads")
    except ImportError as error:
        advice = "Serving on a CPU is slow without it; a GPU does not need it. Reinstall kvbaton."
        yield Finding("warning", "CPU kernels", f"the C++ extension does not load: {error}", advice)
    if settings := [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("UCX_")]:
        yield Finding("ok", "settings", " ".join(settings))


def check_ports(ports: list[Port], memlock_bytes: int | None) -> Iterator[Finding]:
    for port in ports:
        fact = f"{port.name} is {port.state} ({port.description})"
        if port.usable:
            yield Finding("ok", "RDMA port", fact)
        else:
            advice = advise(Transport.UNKNOWN, [port], memlock_bytes, gpu=False)
            yield Finding("warning", "RDMA port", fact, advice)
    if not ports:
        yield Finding("ok", "RDMA ports", "none")
    if memlock_bytes is None:
        yield Finding("ok", "locked memory", "unlimited")
    elif any(port.usable for port in ports):
        advice = f"RDMA locks its queues, and a pool in host memory. {RAISE_LOCKED_MEMORY}"
        yield Finding("warning", "locked memory", f"{memlock_bytes >> 10:,} KiB", advice)
    else:
        fact = f"{memlock_bytes >> 10:,} KiB, which only RDMA would need"
        yield Finding("ok", "locked memory", fact)


def _check_transfers(
    device: str, megabytes: int, timeout_s: float, log_level: str, *, require_rdma: bool
) -> Iterator[Finding]:
    """Moves a pool between two processes: as on one host, and then as between hosts."""
    # These load numpy, which a router does without.
    from kvbaton_cli.tools.doctor.peer import Measured, Setup, Started
    from kvbaton_cli.tools.doctor.transfer import running_peer

    def setup(*, is_source: bool) -> Setup:
        return Setup(is_source, num_blocks=megabytes, device=device, timeout_s=timeout_s)

    subject = "start"  # of the finding, if an error comes now
    try:
        with (
            running_peer(setup(is_source=True), log_level) as source,
            running_peer(setup(is_source=False), log_level) as destination,
        ):
            sender = source.expect(Started)
            receiver = destination.expect(Started)
            yield Finding("ok", "libraries", receiver.libraries)
            if receiver.why_no_gpu:
                yield Finding("warning", "GPU", receiver.why_no_gpu, "Workers will use the CPU.")
            yield Finding("ok", "memory", f"{megabytes} MiB, {sender.memory} to {receiver.memory}")
            same_host, remote = sender.endpoints

            subject = "on this host"
            destination.send(same_host)
            yield judge_same_host(destination.expect(Measured), gpu=same_host.gpu is not None)

            subject = "between hosts"
            destination.send(remote)
            measured = destination.expect(Measured)
            yield judge_between_hosts(
                measured, gpu=remote.gpu is not None, require_rdma=require_rdma
            )
    except SetupError as error:
        # UCX_TLS may rightly allow only what works within one host.
        harmless = subject == "between hosts" and "UCX_TLS" in os.environ and not require_rdma
        yield Finding("warning" if harmless else "FAULT", subject, str(error), _START_ADVICE)


def judge_same_host(measured: "Measured", *, gpu: bool) -> Finding:
    finding = _judge_bytes("on this host", measured)
    if finding.verdict != "ok" or measured.route.transport.as_good_as_rdma:
        return finding
    advice = _CUDA_IPC_ADVICE if gpu else _SAME_HOST_ADVICE
    return dataclasses.replace(finding, verdict="warning", advice=advice)


def judge_between_hosts(measured: "Measured", *, gpu: bool, require_rdma: bool) -> Finding:
    finding = _judge_bytes("between hosts", measured)
    transport = measured.route.transport
    if finding.verdict != "ok" or transport is Transport.RDMA:
        return finding
    advice = advise(transport, rdma_ports(), locked_memory_limit(), gpu=gpu)
    verdict: Verdict = "FAULT" if require_rdma else "warning"
    return dataclasses.replace(finding, verdict=verdict, advice=advice)


def _judge_bytes(subject: str, measured: "Measured") -> Finding:
    if not measured.intact:
        advice = "Do not serve from this host. Rule the transport out with UCX_TLS, and try again."
        return Finding("FAULT", subject, f"wrong bytes arrived by {measured.route}", advice)
    return Finding("ok", subject, f"{measured.bytes_per_s / 1e6:,.1f} MB/s by {measured.route}")
