"""Chooses how a kernel's work is cut up. A matrix multiplication's tile never changes a bit."""

from collections.abc import Sequence
from typing import NamedTuple

import triton

from kvbaton.kernels.cuda.device import Device


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def within(self, device: Device) -> "Tile":
        """Returns this tile with no more stages than fit, beside some memory for barriers."""
        stage_bytes = 2 * self.depth * (self.rows + self.columns)
        return self._replace(stages=min(self.stages, (device.shared_bytes - 1024) // stage_bytes))

    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


# For each height, the widest first. With few rows, reading the weights needs many bytes in flight.
TILES = [
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 64, 128, 4, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(16, 64, 256, 4, 3),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 6),
]


def choose_tile(device: Device, rows: int, columns: int) -> Tile:
    return largest_busy_tile(TILES, device, rows, columns).within(device)


def largest_busy_tile(tiles: Sequence[Tile], device: Device, rows: int, columns: int) -> Tile:
    """Returns the largest tile that still gives most multiprocessors something to do."""
    tallest = min((tile.rows for tile in tiles if tile.rows >= rows), default=rows)
    fitting = [tile for tile in tiles if tile.rows <= tallest]

    for tile in fitting:
        num_tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
        if num_tiles >= 0.7 * device.processors:
            return tile
    return fitting[-1]


def padded_for_dot(size: int) -> int:
    """Returns the least side of a tile that holds that many values, and that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))


def row_options(width: int) -> dict[str, int]:
    """Returns the launch options of a kernel in which each program has one row of that width.

    They depend on the width alone, since the number of warps sets the order of a sum.
    """
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
