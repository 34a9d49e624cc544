"""NRI's two framings, with no I/O: a multiplexer, and ttrpc on each of its two channels."""

import struct
from enum import IntEnum

from msgspec import Struct

_FRAME = struct.Struct(">II")  # channel, length
_HEADER = struct.Struct(">IIBB")  # length, stream, kind, flags
# NRI 0.6 writes frames of up to 16 MiB, and sends a whole node's state as one message however large it is.
MAX_FRAME = 2**24
MAX_BODY = 2**26
MAX_SENT_BODY = 2**22
# The Go reader fails on a frame that is larger than its buffer, which has this size at the start of a message.
_FIRST_FRAME = 4096


class Channel(IntEnum):
    PLUGIN = 1  # the runtime calls
    RUNTIME = 2  # the plugin calls


class Kind(IntEnum):
    REQUEST = 1
    RESPONSE = 2


class ProtocolError(Exception):
    """The runtime sent something after which the stream cannot be trusted."""


class Message(Struct, frozen=True):
    channel: Channel
    stream: int
    kind: Kind
    body: bytes


def encode(message: Message) -> bytes:
    """At most two frames: the runtime's receive queue counts frames, and closes the socket when it is full."""
    if len(message.body) > MAX_SENT_BODY:
        raise ValueError(f"a ttrpc message cannot have {len(message.body)} bytes")
    data = _HEADER.pack(len(message.body), message.stream, message.kind, 0) + message.body
    parts = (data[:_FIRST_FRAME], data[_FIRST_FRAME:])
    return b"".join(_FRAME.pack(message.channel, len(part)) + part for part in parts if part)


class Decoder:
    def __init__(self) -> None:
        self._frames = bytearray()
        self._streams: dict[int, bytearray] = {channel: bytearray() for channel in Channel}

    def feed(self, data: bytes) -> list[Message]:
        """Takes any piece of the byte stream. Raises ProtocolError."""
        messages: list[Message] = []
        self._frames += data
        while len(self._frames) >= _FRAME.size:
            channel, length = _FRAME.unpack_from(self._frames)
            if length > MAX_FRAME:
                raise ProtocolError(f"a frame of {length} bytes")
            if len(self._frames) < (end := _FRAME.size + length):
                break
            payload = self._frames[_FRAME.size : end]
            del self._frames[:end]
            if channel in self._streams:  # frames of any other channel are dropped, as the runtime drops them
                self._streams[channel] += payload
                self._take(Channel(channel), messages)
        return messages

    def _take(self, channel: Channel, messages: list[Message]) -> None:
        buffer = self._streams[channel]
        expected = Kind.REQUEST if channel is Channel.PLUGIN else Kind.RESPONSE
        while len(buffer) >= _HEADER.size:
            length, stream, kind, _ = _HEADER.unpack_from(buffer)
            if length > MAX_BODY or kind != expected:
                raise ProtocolError(f"a message of type {kind} and {length} bytes on channel {channel}")
            end = _HEADER.size + length
            if len(buffer) < end:
                return
            messages.append(Message(channel, stream, expected, bytes(memoryview(buffer)[_HEADER.size : end])))
            del buffer[:end]
