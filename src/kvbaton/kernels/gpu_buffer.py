"""Bytes on a GPU, for trying a transfer without a model."""

import numpy as np
import torch
from numpy.typing import NDArray


class GpuBuffer:
    """A copy of `contents` on that GPU. Each method returns only once its work has ended."""

    def __init__(self, contents: NDArray[np.uint8], gpu: int) -> None:
        torch.cuda.set_device(gpu)
        self._tensor = torch.from_numpy(contents).to(torch.device("cuda", gpu))
        torch.cuda.synchronize()  # a peer's read is not ordered after this process's streams
        self.address: int = self._tensor.data_ptr()
        self.place = f"GPU {gpu} ({torch.cuda.get_device_name(gpu)})"

    def read(self) -> NDArray[np.uint8]:
        return self._tensor.cpu().numpy()

    def clear(self) -> None:
        self._tensor.zero_()
        torch.cuda.synchronize()
