"""The tiles of the quantised matrix multiplication. None of them changes a bit."""

from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.packing import Packing
from kvbaton.kernels.cuda.tiles import Tile, largest_busy_tile

_WGMMA_HEIGHT = 64
_MAX_UNROLL = 4  # steps in one turn of the loop
_RESERVED_BYTES = 2048  # of shared memory, for barriers

# Rows are tokens and columns are outputs. For each height, the widest comes first. With few rows,
# reading the weights needs many bytes in flight. Below 16 rows, Hopper would not use wgmma.
QUANTIZED_TILES = [
    Tile(128, 128, 128, 8, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(64, 128, 128, 8, 5),
    Tile(64, 64, 256, 4, 4),
    Tile(64, 32, 256, 4, 4),
    Tile(32, 128, 256, 8, 4),
    Tile(32, 64, 256, 4, 5),
    Tile(32, 32, 256, 2, 5),
    Tile(16, 128, 256, 8, 4),
    Tile(16, 64, 512, 4, 4),
    Tile(16, 32, 512, 2, 4),
]


def min_columns(device: Device) -> int:
    """Returns the least width at which a tile gets the tensor core instruction of all others."""
    return _WGMMA_HEIGHT if device.has_wgmma else 0


def usable_tiles(device: Device, packing: Packing) -> list[Tile]:
    wide_enough = [tile for tile in QUANTIZED_TILES if tile.columns >= min_columns(device)]
    return [fit(tile, device, packing) for tile in wide_enough]


def choose_quantized_tile(device: Device, packing: Packing, rows: int, columns: int) -> Tile:
    return largest_busy_tile(usable_tiles(device, packing), device, rows, columns)


def fit(tile: Tile, device: Device, packing: Packing) -> Tile:
    """Returns the tile with a depth of whole steps, and no more stages than shared memory holds."""
    num_steps = min(max(tile.depth // packing.step, 1), _MAX_UNROLL, packing.num_steps)
    input_bytes = packing.step if packing.fp8_activations else 2 * packing.step
    weight_bytes = packing.step_bytes + 8  # with up to two words for the group
    stage_bytes = num_steps * (tile.rows * input_bytes + tile.columns * weight_bytes)
    max_stages = (device.shared_bytes - _RESERVED_BYTES) // stage_bytes
    if not device.has_wgmma:
        max_stages += 1  # mma's operands are in registers, and those count as a stage
    return tile._replace(depth=num_steps * packing.step, stages=min(tile.stages, max_stages))
