"""Makes a process's large imports quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keeps the garbage collector away from what the block imports, for good.

    Importing torch makes hundreds of thousands of objects and next to no garbage. Collections
    would visit them again and again, and in a forked worker would copy their pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
