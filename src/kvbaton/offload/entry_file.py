"""The format of a file of the disk tier: a header of 4,096 bytes, and then the heads' bytes.

| Offset | Content                                                        |
| 0      | MAGIC                                                          |
| 8      | FORMAT, in 4 little-endian bytes                               |
| 12     | The XXH3-64 of bytes 20 to 4,095, in 8 little-endian bytes     |
| 20     | A `Header` as JSON, padded with spaces. It has the data's XXH3 |
| 4,096  | The data, as it lies in the pool                               |

Any change to this, or to the meaning of a key, needs a new FORMAT.
"""

import os
import stat
import struct

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from kvbaton.offload.entries import Bytes, checksum_of

FORMAT = 1
MAGIC = b"kvbaton\0"
HEADER_BYTES = 4096
_PREFIX = struct.Struct("<8sIQ")
_JSON_BYTES = HEADER_BYTES - _PREFIX.size


class Damaged(Exception):
    """A file is not the entry that its name says. The message completes "the file ..."."""


class Identity(Struct, frozen=True):
    """Repeats what a file's path says, so that a file under another's name is noticed."""

    fingerprint: str
    group: int
    block_hash: str
    first_head: int
    end_head: int
    data_bytes: int


class Header(Struct, frozen=True):
    identity: Identity
    origins: frozenset[str]
    written_at: float  # Unix time
    data_checksum: int


_decode_header = msgspec.json.Decoder(Header).decode


def encode_header(header: Header) -> bytes | None:
    """Returns None if the origins do not fit. To leave one out would hide it from an audit."""
    text = msgspec.json.encode(header, order="deterministic").ljust(_JSON_BYTES)
    if len(text) > _JSON_BYTES:
        return None
    return _PREFIX.pack(MAGIC, FORMAT, xxhash.xxh3_64_intdigest(text)) + text


def write(descriptor: int, header: bytes, data: Bytes) -> None:
    written = os.writev(descriptor, [header, data.data])
    while written < HEADER_BYTES:
        written += os.write(descriptor, header[written:])
    while written < HEADER_BYTES + len(data):
        written += os.write(descriptor, data.data[written - HEADER_BYTES :])


def read_header(descriptor: int, expected: Identity) -> Header:
    """Raises Damaged or OSError. It reads nothing of a file of the wrong kind or size."""
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise Damaged("is not a regular file")
    if status.st_size != HEADER_BYTES + expected.data_bytes:
        raise Damaged(f"has {status.st_size} bytes, not {HEADER_BYTES + expected.data_bytes}")
    raw = bytearray(HEADER_BYTES)
    _fill(descriptor, memoryview(raw), 0)
    magic, version, checksum = _PREFIX.unpack_from(raw)
    if magic != MAGIC or version != FORMAT:
        raise Damaged(f"is not of format {FORMAT}")
    text = raw[_PREFIX.size :]
    if xxhash.xxh3_64_intdigest(text) != checksum:
        raise Damaged("has an altered header")
    try:
        header = _decode_header(text)
    except msgspec.DecodeError as error:
        raise Damaged("has an unreadable header") from error
    if header.identity != expected:
        raise Damaged("belongs to another entry or model")
    return header


def read_data(descriptor: int, header: Header) -> Bytes:
    """Raises Damaged or OSError."""
    data = np.empty(header.identity.data_bytes, np.uint8)
    _fill(descriptor, data.data, HEADER_BYTES)
    if checksum_of(data) != header.data_checksum:
        raise Damaged("has altered data")
    return data


def _fill(descriptor: int, buffer: memoryview, offset: int) -> None:
    filled = 0
    while filled < len(buffer):
        count = os.preadv(descriptor, [buffer[filled:]], offset + filled)
        if not count:
            raise Damaged("was truncated as it was read")
        filled += count
