"""The calls about pages of memory that Python's `mmap` lacks."""

import ctypes
import mmap
import os

from kvbaton.kernels.padding import round_up

HUGE_PAGE_BYTES = 2 << 20

_PUNCH_HOLE_AND_KEEP_SIZE = 0x03
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23  # since Linux 5.14
_MADV_COLLAPSE = 25  # since Linux 6.1

_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_libc.munmap.argtypes = _RANGE
_libc.madvise.argtypes = [*_RANGE, ctypes.c_int]
_libc.mprotect.argtypes = [*_RANGE, ctypes.c_int]


def populate(address: int, size: int) -> None:
    """Gives memory its pages now, if the kernel can. Other threads may write to it meanwhile."""
    # A page at a time, since each call keeps the other threads from mapping memory.
    for start in range(0, size, HUGE_PAGE_BYTES):
        _libc.madvise(address + start, min(HUGE_PAGE_BYTES, size - start), _MADV_POPULATE_WRITE)


def trim_heap() -> None:
    """Gives back the freed memory that malloc has kept, as it does after converting weights."""
    _libc.malloc_trim(0)


def free_pages(descriptor: int, offset: int, size: int) -> None:
    """Gives back the memory of a part of a memfd, which then reads as zeros. Raises OSError."""
    if _libc.fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, offset, size):
        raise _last_error()


class SharedMapping:
    """A part of a memfd, mapped at an address that allows huge pages.

    The offset and the size must be multiples of HUGE_PAGE_BYTES. It stays mapped until `unmap`,
    after which nothing may use `data`. A call that fails raises OSError.
    """

    def __init__(self, descriptor: int, offset: int, size: int, *, writable: bool) -> None:
        self._reserved_bytes = size + HUGE_PAGE_BYTES
        anonymous = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._reserved = _map(None, self._reserved_bytes, _PROT_NONE, anonymous, -1, 0)
        self._address = round_up(self._reserved, HUGE_PAGE_BYTES)
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        _map(self._address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
        self.data = memoryview((ctypes.c_uint8 * size).from_address(self._address)).cast("B")
        self._num_huge_bytes = 0

    def use_huge_pages(self, num_bytes: int) -> None:
        """Asks for huge pages under the first `num_bytes`. Small ones serve if the kernel refuses.

        MADV_COLLAPSE works even where `shmem_enabled` is `never`, as it usually is.
        """
        while self._num_huge_bytes < num_bytes:
            page = self._address + self._num_huge_bytes
            ctypes.string_at(page, 1)  # the kernel does not collapse a range that has no page yet
            _libc.madvise(page, HUGE_PAGE_BYTES, _MADV_COLLAPSE)
            self._num_huge_bytes += HUGE_PAGE_BYTES

    def make_read_only(self) -> None:
        if _libc.mprotect(self._address, len(self.data), mmap.PROT_READ):
            raise _last_error()

    def unmap(self) -> None:
        _libc.munmap(self._reserved, self._reserved_bytes)


def _map(
    address: int | None, size: int, protection: int, flags: int, descriptor: int, offset: int
) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, offset)
    if mapped == _MAP_FAILED:
        raise _last_error()
    return mapped


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
