"""Chooses a rank's device, and loads the kernel back end for it."""

import logging
from typing import NamedTuple

import torch

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.kernels.core_board import CoreBoard
from kvbaton.kernels.interface import Backend
from kvbaton.kernels.reference.backend import ReferenceBackend

log = logging.getLogger(__name__)

_OLDEST_DRIVERS = {"12": "525", "13": "580"}  # by CUDA's major version


class Gpu(NamedTuple):
    number: int  # as in cuda:0
    num_ranks: int  # how many of the host's ranks share it

    def memory_bytes(self, utilization: float) -> int:
        """Returns one rank's share, or what is free if that is less."""
        free, total = torch.cuda.mem_get_info(self.number)
        return min(free, int(total * utilization / self.num_ranks))


def choose_gpu(
    device: str,
    kernels: str,
    *,
    local_rank: int = 0,
    local_world_size: int = 1,
    num_gpus_needed: int = 1,
) -> Gpu | None:
    """Returns this rank's GPU, or None for the CPU. Raises SetupError if the flags cannot be met.

    The ranks of all workers on a host take its GPUs in turn. NCCL does not let the ranks of one
    worker share a GPU, so the host must have `num_gpus_needed`.
    """
    if device == "cuda" and kernels != "auto":
        raise SetupError(f"--kernels {kernels} is for CPUs, but --device is cuda")
    if device == "cpu" or kernels != "auto":
        return None
    if obstacle := _why_no_gpu(local_rank):
        if device == "cuda":
            raise SetupError(f"--device cuda cannot be used: {obstacle}")
        if host.has_gpu():
            log.warning("this host has a GPU, but the CPU will serve: %s", obstacle)
        return None
    num_gpus = torch.cuda.device_count()
    if num_gpus_needed > num_gpus:
        raise SetupError(
            f"a worker's {num_gpus_needed} ranks need a GPU each, and this host has {num_gpus}"
        )
    number = local_rank % num_gpus
    ranks_on_it = range(number, local_world_size, num_gpus)
    return Gpu(number, len(ranks_on_it))


def _why_no_gpu(local_rank: int) -> str | None:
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
    number = local_rank % torch.cuda.device_count()
    if torch.cuda.get_device_capability(number) < (8, 0):
        name = torch.cuda.get_device_name(number)
        return f"the {name} is older than Ampere (compute capability 8.0)"
    return None


def load_gpu_backend(gpu: Gpu, numerics: str, *, fp8_activations: bool = False) -> Backend:
    try:
        from kvbaton.kernels.cuda.backend import CudaBackend
        from kvbaton.kernels.cuda.device import Device
    except ImportError as error:
        raise SetupError(f"a GPU needs Triton 3.6 or newer: {error}") from error
    torch.set_num_threads(1)
    return CudaBackend(
        Device(gpu.number), exact=numerics == "exact", fp8_activations=fp8_activations
    )


def load_cpu_backend(
    name: str, threads: int, *, narrow: bool = False, board: CoreBoard | None = None
) -> Backend:
    """`name` is "auto", "reference" or an instruction set.

    With `narrow`, matrix multiplications round their inputs to 16 bits. The reference
    ignores that, and the board.
    """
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
    return CpuBackend(threads, None if name == "auto" else name, narrow=narrow, board=board)


def _reference(threads: int, reason: str) -> ReferenceBackend:
    log.warning(
        "SERVING ON THE PLAIN-TORCH BACK END, because %s. It is several times slower, needs "
        "float32 weights in memory, and its tokens can change with the batch or after a fault.",
        reason,
    )
    torch.set_num_threads(threads)
    return ReferenceBackend()
