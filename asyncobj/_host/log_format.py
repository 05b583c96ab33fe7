"""How frames lie in a log: each is a header, and then the same body as on a link.

A frame that fails its checksum has not arrived yet. On some processors a reader can see a file's
new length before its new bytes. And a reader that has fallen behind another may find a part that
has been freed. In both cases the missing bytes read as zeros.
"""

import struct
import zlib
from typing import Any

import numpy as np

from asyncobj._protocol import wire

_HEADER = struct.Struct("<HIQ")  # The frame's type, its body's length and a checksum.
_HEADER_SIZE = _HEADER.size
_LONG_BODY = 2**15  # From here on, a sum is quicker than a CRC.


def pack(frame: Any) -> bytes:
    code, pieces = wire.pack_body(frame)
    body = b"".join(pieces)
    return _HEADER.pack(code, len(body), _checksum(code, body)) + body


def parse(data: bytes, group_size: int) -> tuple[list[Any], int]:
    """Return the whole frames at the start of `data`, and the number of bytes that they take."""
    frames = []
    used, available, view = 0, len(data), memoryview(data)
    while used + _HEADER_SIZE <= available:
        code, length, checksum = _HEADER.unpack_from(data, used)
        start = used + _HEADER_SIZE
        end = start + length
        if end > available or _checksum(code, view[start:end]) != checksum:
            break
        frames.append(wire.parse_body(code, data, start, end, group_size))
        used = end
    return frames, used


def declared_size(data: bytes) -> int:
    """Return the size that the frame at the start of `data` says it has."""
    return int(_HEADER_SIZE + _HEADER.unpack_from(data)[1])


def _checksum(code: int, body: bytes | memoryview) -> int:
    """No checksum begins at 0, so zeros are never a frame."""
    if len(body) < _LONG_BODY:
        return zlib.crc32(body, code + 1)
    # This sum cannot overflow, so it falls whenever any byte is missing.
    words = np.frombuffer(body, np.uint32, len(body) // 4)
    return code + 1 + int(words.sum(dtype=np.uint64)) + sum(body[words.nbytes :])
