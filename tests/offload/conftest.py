import asyncio
import inspect

import pytest

from tests.support.disks import small_disk  # noqa: F401

pytest.register_assert_rewrite("tests.offload.rig")


def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test on an event loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    names = inspect.signature(test).parameters
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True
