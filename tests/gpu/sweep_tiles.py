"""Times candidate tiles of the quantised matrix multiplication, at Llama-8B's four shapes.

It prints the fastest ones beside the tile that the back end chooses, and fails if a tile changes a
bit. The back end's list is QUANTIZED_TILES, in kernels/cuda/quantized_tiles.py.
"""

import argparse
import dataclasses
import itertools
import math
import sys
import time
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from kvbaton.kernels.cuda import quantized_matmul
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.matmul import Epilogue
from kvbaton.kernels.cuda.quantized_tiles import choose_quantized_tile, fit, min_columns
from kvbaton.kernels.cuda.tiles import Tile
from kvbaton.kernels.ops import SWIGLU
from tests.kernels.cuda.devices import new_device
from tests.kernels.cuda.quantized import SCHEMES, filled, random_rows

MATRICES = {  # rows and inputs
    "qkv": (6144, 4096),
    "o": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}
COLD_BYTES = 256 << 20  # of copies of a matrix, so that none is still in the L2 cache at its turn
REPLAYS = 5
_GRAPHS = []  # torch cannot record into a memory pool whose last graph has been freed


def candidates(device, packing, num_rows):
    if num_rows <= 64:
        shapes = itertools.product([max(num_rows, 16)], [32, 64, 128], [128, 256, 512], [3, 6])
    else:
        shapes = itertools.product([64, 128, 256], [64, 128], [128], [3, 5])
    tiles = [
        fit(Tile(rows, columns, depth, columns // 16, stages), device, packing)
        for rows, columns, depth, stages in shapes
        if columns >= min_columns(device)
    ]
    return list(dict.fromkeys(tiles))


def seconds_of(device, work):
    replay, times = device.record(work), []
    _GRAPHS.append(replay)
    for _ in range(REPLAYS):
        device.synchronize()
        started = time.perf_counter()
        replay()
        device.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def sweep(device, scheme, name, row_counts):
    """Returns the tiles that changed a bit."""
    backend = CudaBackend(device, fp8_activations=scheme.fp8_activations)
    workspace = backend._workspace
    height, width = MATRICES[name]
    matrix = filled(backend, scheme, [random_rows(scheme.format, height, width)], name == "gate_up")
    copies = [
        workspace.packed(dataclasses.replace(matrix, storage=matrix.storage.clone()))
        for _ in range(math.ceil(COLD_BYTES / matrix.storage.nbytes))
    ]
    packing, most = copies[0].packing, max(row_counts)
    x = workspace.operand_for(matrix, most)
    x.values.copy_(torch.randn(most, width))
    if x.scales is not None:
        x.scales.fill_(1)
    out = backend.zeros([most, matrix.num_outputs], scheme.dtype if matrix.gated else torch.float32)
    epilogue = Epilogue(glu=SWIGLU if matrix.gated else None)

    def measure(tile, num_rows):
        def work():
            for packed in copies:
                quantized_matmul.multiply(device, x, matrix, packed, out, num_rows, epilogue)

        out.zero_()
        device.synchronize()
        with patch.object(quantized_matmul, "choose_quantized_tile", return_value=tile):
            return seconds_of(device, work) / len(copies), out[:num_rows].clone()

    faulty = []
    for num_rows in row_counts:
        chosen = choose_quantized_tile(device, packing, num_rows, height)
        seconds = {}
        seconds[chosen], expected = measure(chosen, num_rows)
        for tile in candidates(device, packing, num_rows):
            try:
                seconds[tile], got = measure(tile, num_rows)
            except OutOfResources:
                continue
            if not torch.equal(got, expected):
                faulty.append(tile)
        print(f"{name}, {num_rows} rows")
        for tile in dict.fromkeys([*sorted(seconds, key=seconds.get)[:3], chosen]):
            print(
                f"  {tile}  {1e6 * seconds[tile]:8.1f} us"
                f"{matrix.storage.nbytes / seconds[tile] / 1e12:6.2f} TB/s"
                f"{2 * num_rows * height * width / seconds[tile] / 1e12:6.0f} TFLOP/s"
                f"{'  (chosen)' if tile == chosen else ''}",
                flush=True,
            )
    return faulty


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64, 4096], help="powers of 2")
    arguments = parser.parse_args()
    device, scheme = new_device(), SCHEMES[arguments.scheme]
    faulty = {tile for name in MATRICES for tile in sweep(device, scheme, name, arguments.rows)}
    if faulty:
        sys.exit(f"these tiles change the result: {faulty}")


if __name__ == "__main__":
    main()
