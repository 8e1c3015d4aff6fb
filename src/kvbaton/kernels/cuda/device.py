"""All that the back end asks of CUDA. Nothing here makes the host wait, but `download`'s result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Opens every kernel. With programmatic dependent launch, it waits here for the one before."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Device:
    """One GPU. Tests replace it, to run the kernels in Triton's interpreter."""

    def __init__(self, number: int) -> None:
        properties: Any = torch.cuda.get_device_properties(number)
        self.place = torch.device("cuda", number)
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor
        self.processors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(number)

    @property
    def has_pdl(self) -> bool:
        """From Hopper on, a kernel's launch can overlap the end of the one before it."""
        return self.architecture >= 90

    @property
    def has_tma(self) -> bool:
        """From Hopper on, the tensor memory accelerator fetches a tile while threads multiply."""
        return self.architecture >= 90

    @property
    def has_wgmma(self) -> bool:
        """From Hopper on, Triton multiplies a tile of 64 rows or more by another instruction."""
        return self.architecture >= 90

    @property
    def has_fp8(self) -> bool:
        """From Ada on, a card converts and multiplies E4M3 numbers."""
        return self.architecture >= 89

    def activate(self) -> None:
        """Each thread has a current device. Left at the first, it would take memory there."""
        torch.cuda.set_device(self.place)

    def launch(self, kernel: Any, grid: Sequence[int], **arguments: Any) -> None:
        """Queues a Triton kernel, which must take `PDL` last and open with `pdl_wait`."""
        pdl = self.has_pdl
        # Left to itself, the compiler fuses a product and a sum in one kernel and not in another.
        kernel[grid](**arguments, PDL=pdl, launch_pdl=pdl, enable_fp_fusion=False)

    def upload(self, values: NDArray[Any], out: Tensor) -> None:
        # torch reuses a pinned buffer only after the copy from it has ended.
        staged = torch.empty(len(values), dtype=out.dtype, pin_memory=True)
        staged.numpy()[:] = values
        out[: len(values)].copy_(staged, non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """The function returned sleeps until all work queued so far has ended."""
        staged = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        staged.copy_(values, non_blocking=True)
        event = torch.cuda.Event(blocking=True)
        event.record()

        def wait() -> NDArray[Any]:
            self.activate()
            event.synchronize()
            return np.asarray(staged)

        return wait

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that queues the same launches again, as one graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            work()  # compiling, and cuBLAS's set-up for a stream, cannot be captured
            self._capture_stream.synchronize()
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        return graph.replay

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)
