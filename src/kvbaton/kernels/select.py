"""Chooses the kernel back end for a worker."""

import logging
from typing import NamedTuple

import torch

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.reference.backend import ReferenceBackend

log = logging.getLogger(__name__)

_OLDEST_DRIVERS = {"12": "525", "13": "580"}  # by CUDA's major version


class Gpu(NamedTuple):
    number: int
    workers: int  # that share it

    def memory_bytes(self, utilization: float) -> int:
        """One worker's share, or what is free if that is less."""
        free, total = torch.cuda.mem_get_info(self.number)
        return min(free, int(total * utilization / self.workers))


def choose_gpu(device: str, kernels: str, seat: tuple[int, int], ranks: int = 1) -> Gpu | None:
    """`seat` is (i, n) for the i-th of a host's n ranks. They take the GPUs in turn.

    `ranks` of them belong to this worker, and NCCL does not let those share a GPU.
    """
    if device == "cuda" and kernels != "auto":
        raise SetupError(f"--kernels {kernels} is for CPUs, but --device is cuda")
    if device == "cpu" or kernels != "auto":
        return None
    if obstacle := _find_obstacle(seat[0]):
        if device == "cuda":
            raise SetupError(f"--device cuda cannot be used: {obstacle}")
        if host.has_gpu():
            log.warning("this host has a GPU, but the CPU will serve: %s", obstacle)
        return None
    count = torch.cuda.device_count()
    if ranks > count:
        raise SetupError(f"a worker's {ranks} ranks need a GPU each, and this host has {count}")
    number = seat[0] % count
    return Gpu(number, len(range(number, seat[1], count)))


def _find_obstacle(seat: int) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        major = torch.version.cuda.partition(".")[0]
        driver = _OLDEST_DRIVERS.get(major, f"for CUDA {major}")
        return (
            f"torch finds no GPU. It was built for CUDA {torch.version.cuda}, which needs NVIDIA's "
            f"driver {driver} or newer. Check that with nvidia-smi, that the loader finds "
            "libcuda.so.1 (LD_LIBRARY_PATH), and CUDA_VISIBLE_DEVICES"
        )
    number = seat % torch.cuda.device_count()
    if torch.cuda.get_device_capability(number) < (8, 0):
        name = torch.cuda.get_device_name(number)
        return f"the {name} is older than Ampere (compute capability 8.0)"
    return None


def load_gpu_backend(gpu: Gpu, numerics: str) -> Backend:
    try:
        from kvbaton.kernels.cuda.backend import CudaBackend
        from kvbaton.kernels.cuda.device import Device
    except ImportError as error:
        raise SetupError(f"a GPU needs Triton 3.6 or newer: {error}") from error
    torch.set_num_threads(1)
    return CudaBackend(Device(gpu.number), exact=numerics == "exact")


def load_cpu_backend(name: str, threads: int, *, narrow: bool = False) -> Backend:
    """For the CPU. `name` is "auto", "reference" or an instruction set."""
    if name == "reference":
        return _reference(threads, "--kernels asks for it")
    try:
        from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
    except ImportError as error:
        if name != "auto":
            raise SetupError(f"--kernels {name} needs the C++ extension: {error}") from error
        return _reference(threads, f"the C++ extension did not load ({error}); reinstall kvbaton")
    if name != "auto" and name not in instruction_sets():
        usable = ", ".join(instruction_sets())
        raise SetupError(f"this processor cannot run --kernels {name}; it can run {usable}")
    torch.set_num_threads(1)  # torch only loads the weights; its threads would compete with ours
    kernels = CpuBackend(threads, None if name == "auto" else name, narrow=narrow)
    if narrow and not kernels.can_narrow:
        raise SetupError("--activation-dtype bfloat16 needs a processor with AVX512-BF16")
    return kernels


def _reference(threads: int, reason: str) -> ReferenceBackend:
    log.warning(
        "SERVING ON THE PLAIN-TORCH BACK END, because %s. It is several times slower, needs "
        "float32 weights in memory, and its tokens can change with the batch or after a fault.",
        reason,
    )
    torch.set_num_threads(threads)
    return ReferenceBackend()
