"""A link: the TCP connection between a router and a worker, or between two ranks of a worker.

It carries frames, each of which is a 4-byte length and then that many bytes of MessagePack. The
dialler is the router, or the following rank. A link goes through three stages:

1. `authenticate`: both sides send a greeting, and prove that they have a token without sending it.
2. `write` and `read` exchange single values, such as a worker's `Hello`.
3. `send` and `frames` exchange lists of messages, with heartbeats both ways, until the link ends.

Frames are not encrypted. KV never travels on a link.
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
_LENGTH_BYTES = 4
_MAX_HANDSHAKE_FRAME_BYTES = 1 << 10
_PIECE_BYTES = 64 << 10
# Senders hold back long before this, so only a peer that has stopped reading reaches it.
_MAX_UNSENT_BYTES = 256 << 20

_encode = msgspec.msgpack.Encoder().encode


class LinkError(Exception):
    """The link is over, for the reason given."""


class LinkClosed(LinkError):
    """The connection ended, as against the peer saying something unacceptable."""


class _Greeting(Struct, omit_defaults=True):
    version: int
    nonce: bytes
    features: tuple[str, ...] = ()  # the first release reads a greeting of 1 KiB at most


class _Proof(Struct):
    macs: list[bytes]  # one for each token; empty if the peer's proof was wrong


def _mac(token: str, nonces: bytes, *, by_dialler: bool) -> bytes:
    """One side's proof that it has a token. It names the side, so that an echo proves nothing."""
    side = b"\x01" if by_dialler else b"\x00"
    return hmac.digest(token.encode(), side + nonces, "sha256")


class Link:
    """One end of a link. Use it only on its event loop, and read from only one task at a time.

    Writing never waits, and does nothing once the link is over. A sender must watch `unsent_bytes`
    or await `drained`, and hold back. Reading raises LinkError once the link is over, whatever the
    cause. The owner must then call `close` or `abort`.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.peer_features: frozenset[str] = frozenset()  # known after `authenticate`
        self.fell_silent = False  # the link ended because the peer sent nothing for `silence_s`
        self.silence_s = 0.0  # `frames` sets it, and the owner may change it afterwards
        self._reader = reader
        self._writer = writer
        self._max_frame_bytes = _MAX_HANDSHAKE_FRAME_BYTES  # until the peer has authenticated
        self._silent_beats = 0  # our heartbeats since anything came from the peer
        self._abort_reason = ""
        self._finished = False

    async def authenticate(
        self, tokens: Sequence[str], *, dialled: bool, features: tuple[str, ...] = ()
    ) -> None:
        """Does the handshake, in which any token that both sides have will do.

        `dialled` is true on the side that opened the connection. It raises LinkError if the
        versions differ or no token is shared. The caller must bound the time that it takes.
        """
        nonce = secrets.token_bytes(16)
        self.write(_Greeting(VERSION, nonce, features))
        theirs: _Greeting = await self.read(_Greeting)
        if theirs.version != VERSION:
            raise LinkError(f"the protocol version differs ({theirs.version} against {VERSION})")
        nonces = nonce + theirs.nonce if dialled else theirs.nonce + nonce  # the dialler's first

        # The dialler goes first, so that a stranger who connects learns nothing to guess from.
        if dialled:
            self.write(_Proof([_mac(token, nonces, by_dialler=True) for token in tokens]))
        proof: _Proof = await self.read(_Proof)
        shared = []
        for token in tokens:
            expected = _mac(token, nonces, by_dialler=not dialled)
            if any(hmac.compare_digest(mac, expected) for mac in proof.macs):
                shared.append(token)
        if not dialled:
            self.write(_Proof([_mac(token, nonces, by_dialler=False) for token in shared]))
        if not shared:
            raise LinkError("KVBATON_CLUSTER_TOKEN differs between the two sides")
        self._max_frame_bytes = MAX_FRAME_BYTES
        self.peer_features = frozenset(theirs.features)

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    async def drained(self) -> None:
        """Returns once nearly all that was written has left, or the connection is over."""
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def write(self, value: object) -> None:
        """Sends one value as a frame. If too much is still unsent, it aborts the link."""
        if self._finished or self._writer.is_closing():
            return
        body = _encode(value)
        self._writer.write(len(body).to_bytes(_LENGTH_BYTES, "big") + body)
        if self.unsent_bytes > _MAX_UNSENT_BYTES:
            self.abort("the peer does not read")

    def send(self, messages: Sequence[Message]) -> None:
        """Sends messages in order: in one frame, unless they are too large for one."""
        body = _encode(messages)
        if len(body) > MAX_FRAME_BYTES and len(messages) > 1:
            middle = len(messages) // 2
            self.send(messages[:middle])
            self.send(messages[middle:])
        else:
            self.write(msgspec.Raw(body))

    async def read(self, kind: Any) -> Any:
        """Waits for one frame, and returns it as a value of the type `kind`."""
        return await self._read(msgspec.msgpack.Decoder(kind).decode)

    async def frames(
        self,
        kind: Any,
        heartbeat: Callable[[], Heartbeat],
        silence_s: float,
        *,
        tolerant: bool = False,
    ) -> AsyncIterator[list[Any]]:
        """Yields each frame as a list of `kind`. It ends only by raising LinkError.

        Meanwhile a task sends `heartbeat()` every HEARTBEAT_S, and aborts the link if the peer has
        sent nothing for `silence_s`. If `tolerant`, a message that cannot be decoded comes as an
        Unreadable, and the link goes on.
        """
        decoder = FrameDecoder(kind) if tolerant else msgspec.msgpack.Decoder(list[kind])
        self.silence_s = silence_s
        heartbeats = asyncio.create_task(self._send_heartbeats(heartbeat))
        try:
            while True:
                frame = await self._read(decoder.decode)
                self._silent_beats = 0
                yield frame
        finally:
            heartbeats.cancel()

    def abort(self, reason: str) -> None:
        """Ends the link at once, and drops what is unsent. A read then raises the first reason."""
        self._abort_reason = self._abort_reason or reason
        self._writer.transport.abort()

    def finish(self) -> None:
        """Sends no more, but reads on. After a close, a reset could discard what is unsent."""
        self._finished = True
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    def close(self) -> None:
        """Ends the link once what is unsent has been handed to the kernel."""
        self._writer.close()

    async def _read(self, decode: Callable[[bytes], Any]) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "big")
            if size > self._max_frame_bytes:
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

    async def _send_heartbeats(self, heartbeat: Callable[[], Heartbeat]) -> None:
        # Counting beats, not seconds, keeps a pause of this process from condemning the peer.
        while self._silent_beats * HEARTBEAT_S < self.silence_s:
            self.send([heartbeat()])
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_beats += 1
        self.fell_silent = True
        self.abort(f"silent for {self.silence_s:g} s")
