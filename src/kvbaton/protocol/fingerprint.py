"""Workers with one fingerprint give the same tokens, and may exchange KV."""

import hashlib

import msgspec
from msgspec import Struct


class Fingerprint(Struct, frozen=True, cache_hash=True):
    """What must be equal for two workers to continue one another's sequences.

    Never add a field: a router of an earlier release drops it when it passes a fingerprint on.
    Fold new identity into one of these strings, as `kvbaton.executor.fingerprint` does.
    """

    weights: str
    config: str
    tokenizer: str
    rope: str
    dtype: str
    kv_dtype: str
    block_layout: str
    kernels: str
    probe: str  # a hash of the results for fixed inputs

    @property
    def short(self) -> str:
        return digest(msgspec.msgpack.encode(self))[:12]

    def differences(self, other: "Fingerprint") -> list[str]:
        return [
            f"{name} ({getattr(self, name)} against {getattr(other, name)})"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(other, name)
        ]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
