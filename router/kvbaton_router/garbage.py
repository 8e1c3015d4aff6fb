"""When the router runs Python's full garbage collections, each of which pauses every stream."""

import asyncio
import gc
import sys
from collections.abc import Callable

# A collection visits about 200 objects for each open request, and takes 0.15 s for a thousand.
_FEW_REQUESTS = 128
_BLOCKS_PER_REQUEST = 500  # roughly what an open one holds of the heap
_CHECK_PERIOD_S = 1.0
_NEVER = 2**31 - 1


async def collect_when_cheap(num_open_requests: Callable[[], int]) -> None:
    """Puts full collections off while many requests are open, unless garbage fills half the heap.

    Python would start them by how many objects have lived long, even if all of those were freed.
    """
    young, middle, old = gc.get_threshold()
    gc.freeze()  # no collection visits what start-up made
    gc.set_threshold(young, middle, _NEVER)
    num_blocks = sys.getallocatedblocks()  # after the last collection
    try:
        while True:
            await asyncio.sleep(_CHECK_PERIOD_S)
            _, _, num_middle_collections = gc.get_count()
            if num_middle_collections <= old:
                continue
            num_requests = num_open_requests()
            num_live_blocks = num_blocks + num_requests * _BLOCKS_PER_REQUEST
            if num_requests <= _FEW_REQUESTS or sys.getallocatedblocks() > 2 * num_live_blocks:
                gc.collect()
                num_blocks = sys.getallocatedblocks()
    finally:
        gc.set_threshold(young, middle, old)
