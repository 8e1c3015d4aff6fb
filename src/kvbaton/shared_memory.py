"""Memory that processes on one host share. It has no file, so a crash leaves nothing behind."""

import mmap
import os
import secrets
from pathlib import Path

from msgspec import Struct


class SharedMemory(Struct, frozen=True):
    """Names a file in memory, in a form that can be sent to another process.

    It can be opened for as long as its creator lives, by processes of the same user that see the
    creator's process id. The memory is freed once no process has it open or mapped.
    """

    pid: int
    descriptor: int
    name: str  # ends in random letters, since another host may have the same two numbers

    @classmethod
    def create(cls, purpose: str, size: int = 0) -> "SharedMemory":
        """The memory begins as zeros. A page costs nothing until it is touched."""
        name = f"kvbaton-{purpose}-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, size)
        return cls(os.getpid(), descriptor, name)

    def open(self) -> int:
        """Returns a new descriptor, with locks of its own. Raises OSError if it is out of reach."""
        path = Path(f"/proc/{self.pid}/fd/{self.descriptor}")
        if self.name not in str(path.readlink()):
            raise FileNotFoundError(f"{path} is not {self.name}")
        return os.open(path, os.O_RDWR)

    def map(self) -> mmap.mmap:
        """Maps all of it, to read and to write. Raises OSError if it is out of reach."""
        with os.fdopen(self.open(), "r+b") as file:
            return mmap.mmap(file.fileno(), 0)
