"""Frames to bytes and back, laid out with struct and never pickled.

A frame's body is its int fields, and then its data or its parts. On a link it follows a header that
has a checksum of its own. Parsing allocates nothing from a declared size, and raises only
WireError.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from asyncobj._protocol.frames import Frame, Kind, Part
from asyncobj._protocol.link_frames import LinkFrame
from asyncobj._protocol.requests import EVERYONE

MAGIC = b"aobj"
VERSION = 5

_HEADER = struct.Struct("<4sHHQI")  # The magic, the version, the type, the length and a checksum.
_PART = struct.Struct("<BIiI")  # The kind, the source, the destination and the data's length.
HEADER_SIZE = _HEADER.size
_PART_SIZE = _PART.size
_MODULUS = 2**32 - 5  # It is prime, so any flipped bit of the type or the length changes the sum.


class WireError(ValueError):
    """A peer sent bytes that this version cannot read."""


class _Shape(NamedTuple):
    frame_type: Any
    code: int
    numbers: struct.Struct
    tail: str | None  # The name of the last field, if that is not an int.


def _shape(code: int, frame_type: Any) -> _Shape:
    tail = next((name for name in frame_type._fields if name in ("data", "parts")), None)
    count = len(frame_type._fields) - (tail is not None)
    return _Shape(frame_type, code, struct.Struct(f"<{count}q"), tail)


# A frame's code is its place in this list, so any change to the list is a new wire version.
FRAME_TYPES = [*get_args(Frame), *get_args(LinkFrame)]
_SHAPES = [_shape(code, frame_type) for code, frame_type in enumerate(FRAME_TYPES)]
_SHAPE_OF = {shape.frame_type: shape for shape in _SHAPES}
_KINDS = frozenset(map(int, Kind))


def pack(frame: Any) -> bytes:
    code, pieces = pack_body(frame)
    return b"".join([pack_header(code, sum(map(len, pieces))), *pieces])


def pack_header(code: int, length: int) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, code, length, (length << 16 | code) % _MODULUS)


def parse(data: bytes | memoryview, group_size: int) -> tuple[list[Frame | LinkFrame], int]:
    """Return the whole frames at the start of `data`, and the number of bytes that they take."""
    frames = []
    used, available = 0, len(data)
    while used + HEADER_SIZE <= available:
        start = used + HEADER_SIZE
        magic, version, code, length, checksum = _HEADER.unpack_from(data, used)
        if magic == MAGIC and version != VERSION:
            check_version(version)
        if magic != MAGIC or checksum != (length << 16 | code) % _MODULUS:
            raise WireError("a header was garbled")
        end = start + length
        if end > available:
            break
        frames.append(parse_body(code, data, start, end, group_size))
        used = end
    return frames, used


def check_version(version: int) -> None:
    if version != VERSION:
        raise WireError(
            f"it speaks wire version {version} and this rank speaks {VERSION}; "
            "install the same asyncobj on every rank"
        )


def pack_body(frame: Any) -> tuple[int, list[bytes]]:
    """Return the code of a frame's type, and the pieces of its body."""
    _, code, numbers, tail = _SHAPE_OF[type(frame)]
    if tail is None:
        return code, [numbers.pack(*frame)]
    pieces = [numbers.pack(*frame[:-1])]
    if tail == "data":
        pieces.append(frame.data)
    else:
        for kind, src, dst, data in frame.parts:
            pieces += _PART.pack(kind, src, dst, len(data)), data
    return code, pieces


def parse_body(code: int, data: bytes | memoryview, start: int, end: int, group_size: int) -> Any:
    if code >= len(_SHAPES):
        raise WireError("a header was garbled")
    frame_type, _, numbers, tail = _SHAPES[code]
    tail_start = start + numbers.size
    if tail_start > end:
        raise WireError("a frame was truncated")
    values = numbers.unpack_from(data, start)
    if tail == "parts":
        return frame_type(*values, _parse_parts(data, tail_start, end, group_size))
    if tail == "data":
        return frame_type(*values, bytes(data[tail_start:end]))
    return frame_type(*values)


def _parse_parts(data: bytes | memoryview, at: int, end: int, group_size: int) -> list[Part]:
    parts = []
    while at < end:
        start = at + _PART_SIZE
        if start > end:
            raise WireError("a part was truncated")
        kind, src, dst, length = _PART.unpack_from(data, at)
        at = start + length
        if at > end:
            raise WireError("a part was truncated")
        if not (kind in _KINDS and src < group_size and EVERYONE <= dst < group_size):
            raise WireError("a part was garbled")
        parts.append(Part(kind, src, dst, bytes(data[start:at])))
    return parts


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def parse_numbers(data: bytes | memoryview) -> tuple[int, ...]:
    if len(data) % 8:
        raise WireError("a table of sizes was truncated")
    return struct.unpack(f"<{len(data) // 8}Q", data)
