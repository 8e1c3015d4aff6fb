"""A control stream: length-prefixed MessagePack frames over TCP, with heartbeats both ways.

Each side proves that it has the cluster token without sending it. Frames are not encrypted.
"""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from kvbaton.protocol.frames import MAX_FRAME_BYTES, FrameDecoder
from kvbaton.protocol.messages import VERSION, Heartbeat, Message

HEARTBEAT_S = 0.5
HANDSHAKE_TIMEOUT_S = 5.0
_HANDSHAKE_FRAME_BYTES = 1 << 10
_FRAME_BYTES = MAX_FRAME_BYTES
_PIECE_BYTES = 64 << 10
# Senders hold back long before this, so only a peer that has stopped reading reaches it.
_UNSENT_BYTES = 256 << 20

_encode = msgspec.msgpack.Encoder().encode


class LinkError(Exception):
    """The stream is over, for the reason given."""


class LinkClosed(LinkError):
    """The connection ended, as against the peer saying something unacceptable."""


class _Greeting(Struct, omit_defaults=True):
    version: int
    nonce: bytes
    features: tuple[str, ...] = ()  # the first release reads a greeting of 1 KiB at most


class _Proof(Struct):
    macs: list[bytes]  # one for each token; empty if the peer's proof was wrong


class Link:
    """One end of a control connection.

    Writing never waits. A sender must watch `unsent_bytes` or await `drained`, and hold back.
    Reading raises LinkError once the connection is over, whatever the cause.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.peer_features: frozenset[str] = frozenset()
        self.fell_silent = False
        self.silence_s = 0.0  # that `frames` bears; it can be changed meanwhile
        self._reader = reader
        self._writer = writer
        self._frame_bytes = _HANDSHAKE_FRAME_BYTES
        self._silent_beats = 0
        self._abort_reason = ""
        self._finished = False

    async def authenticate(
        self, tokens: Sequence[str], *, dialled: bool, features: tuple[str, ...] = ()
    ) -> None:
        """Any token that both sides have will do."""
        nonce = secrets.token_bytes(16)
        self.write(_Greeting(VERSION, nonce, features))
        theirs: _Greeting = await self.read(_Greeting)
        if theirs.version != VERSION:
            raise LinkError(f"the protocol version differs ({theirs.version} against {VERSION})")

        def mac(token: str, by_dialler: bool) -> bytes:
            nonces = nonce + theirs.nonce if dialled else theirs.nonce + nonce
            return hmac.digest(token.encode(), bytes([by_dialler]) + nonces, "sha256")

        # The dialler goes first, so that a stranger who connects learns nothing to guess from.
        if dialled:
            self.write(_Proof([mac(token, True) for token in tokens]))
        macs = (await self.read(_Proof)).macs
        shared = [
            t for t in tokens if any(hmac.compare_digest(m, mac(t, not dialled)) for m in macs)
        ]
        if not dialled:
            self.write(_Proof([mac(token, False) for token in shared]))
        if not shared:
            raise LinkError("KVBATON_CLUSTER_TOKEN differs between the two sides")
        self._frame_bytes = _FRAME_BYTES
        self.peer_features = frozenset(theirs.features)

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    async def drained(self) -> None:
        """Returns once nearly all that was written has left, or the connection is over."""
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def write(self, value: object) -> None:
        """Never waits. A peer that lets too much pile up is cut off."""
        if self._finished or self._writer.is_closing():
            return
        body = _encode(value)
        self._writer.write(len(body).to_bytes(4, "big") + body)
        if self.unsent_bytes > _UNSENT_BYTES:
            self.abort("the peer does not read")

    def send(self, messages: Sequence[Message]) -> None:
        """As one frame, unless they are too large for one."""
        body = _encode(messages)
        if len(body) > _FRAME_BYTES and len(messages) > 1:
            self.send(messages[: len(messages) // 2])
            self.send(messages[len(messages) // 2 :])
        else:
            self.write(msgspec.Raw(body))

    async def read(self, kind: Any) -> Any:
        return await self._read(msgspec.msgpack.Decoder(kind).decode)

    async def frames(
        self,
        kind: Any,
        heartbeat: Callable[[], Heartbeat],
        silence_s: float,
        *,
        tolerant: bool = False,
    ) -> AsyncIterator[list[Any]]:
        """Yields lists of `kind` until it raises LinkError, as it does for a silent peer.

        If `tolerant`, a message that cannot be read comes as an Unreadable, and the stream goes on.
        """
        decoder = FrameDecoder(kind) if tolerant else msgspec.msgpack.Decoder(list[kind])
        self.silence_s = silence_s
        beating = asyncio.create_task(self._beat(heartbeat))
        try:
            while True:
                frame = await self._read(decoder.decode)
                self._silent_beats = 0
                yield frame
        finally:
            beating.cancel()

    def abort(self, reason: str) -> None:
        self._abort_reason = self._abort_reason or reason
        self._writer.transport.abort()

    def finish(self) -> None:
        """Sends no more, but reads on. After a close, a reset could discard what is unsent."""
        self._finished = True
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()

    async def _read(self, decode: Callable[[bytes], Any]) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > self._frame_bytes:
                raise LinkError(f"a frame of {size} bytes is too large; is the peer kvbaton?")
            if size <= _PIECE_BYTES:
                return decode(await self._reader.readexactly(size))
            return decode(await self._read_in_pieces(size))
        except (OSError, asyncio.IncompleteReadError) as error:
            raise LinkClosed(self._abort_reason or "the connection closed") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise LinkError(f"a frame is malformed: {str(error)[:200]!r}") from error

    async def _read_in_pieces(self, size: int) -> bytes:
        """Heartbeats wait behind a large frame, so each piece of it counts as a sign of life."""
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            pieces.append(await self._reader.readexactly(min(_PIECE_BYTES, size - start)))
            self._silent_beats = 0
        return b"".join(pieces)

    async def _beat(self, heartbeat: Callable[[], Heartbeat]) -> None:
        # Counting beats, not seconds, keeps a pause of this process from condemning the peer.
        while self._silent_beats * HEARTBEAT_S < self.silence_s:
            self.send([heartbeat()])
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_beats += 1
        self.fell_silent = True
        self.abort(f"silent for {self.silence_s:g} s")
