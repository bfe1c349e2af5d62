# SPDX-License-Identifier: Apache-2.0
"""Messages on a byte stream: a 32-bit length, then MessagePack."""

import struct
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

Message = TypeVar("Message")
_LENGTH = struct.Struct("<I")


def encode(message: Struct) -> bytes:
    body = msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Decoder(Generic[Message]):
    """Turns bytes, however they were cut, back into messages of the given union."""

    def __init__(self, union: Any) -> None:
        self._decoder = msgpack.Decoder(union)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
