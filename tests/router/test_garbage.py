"""A full collection pauses every stream, so a busy router must put it off, but not for ever."""

import subprocess
import sys

import pytest

# In a process of its own, since the collector's settings and the heap's size are the process's.
SCRIPT = """
import asyncio, gc, sys
from kvbaton_router import garbage

async def main(num_requests, leaks):
    garbage._CHECK_PERIOD_S = 0.001
    task = asyncio.create_task(garbage.collect_when_cheap(lambda: num_requests))
    await asyncio.sleep(0)
    before = gc.get_stats()[2]["collections"]
    for _ in range(12):
        long_lived = [[] for _ in range(sys.getallocatedblocks() // 4)]
        if leaks:
            long_lived.append(long_lived)
        del long_lived
        await asyncio.sleep(0.005)
    print(gc.get_stats()[2]["collections"] - before)
    task.cancel()

asyncio.run(main(int(sys.argv[1]), sys.argv[2] == "True"))
"""


@pytest.mark.parametrize(
    ("num_requests", "leaks", "collects"),
    [(200, False, False), (200, True, True), (10, False, True)],
)
def test_a_full_collection_waits_for_few_requests_or_much_garbage(num_requests, leaks, collects):
    command = [sys.executable, "-c", SCRIPT, str(num_requests), str(leaks)]
    assert (int(subprocess.check_output(command)) > 0) == collects
