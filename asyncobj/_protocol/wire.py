"""Frames to bytes and back, laid out with struct and never pickled.

A frame is a checksummed header, its int fields, and then its data or its parts. Parsing allocates
nothing from a declared size, and raises only WireError.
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
_KINDS = frozenset(Kind)


def pack(frame: Any) -> bytes:
    _, code, numbers, tail = _SHAPE_OF[type(frame)]
    if tail == "parts":
        pieces = [numbers.pack(*frame[:-1])]
        for kind, src, dst, data in frame.parts:
            pieces += _PART.pack(kind, src, dst, len(data)), data
    else:
        pieces = [numbers.pack(*frame[:-1]), frame.data] if tail else [numbers.pack(*frame)]
    return b"".join([pack_header(code, sum(map(len, pieces))), *pieces])


def pack_header(code: int, length: int) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, code, length, (length << 16 | code) % _MODULUS)


def parse(data: bytes | memoryview, group_size: int) -> tuple[list[Frame | LinkFrame], int]:
    """Return the whole frames at the start of `data`, and the number of bytes that they take."""
    frames = []
    used, available = 0, len(data)
    while (start := used + HEADER_SIZE) <= available:
        magic, version, code, length, checksum = _HEADER.unpack_from(data, used)
        if magic == MAGIC and version != VERSION:
            check_version(version)
        if magic != MAGIC or checksum != (length << 16 | code) % _MODULUS or code >= len(_SHAPES):
            raise WireError("a header was garbled")
        if (end := start + length) > available:
            break
        frame_type, _, numbers, tail = _SHAPES[code]
        if length < numbers.size:
            raise WireError("a frame was truncated")
        values = numbers.unpack_from(data, start)
        if tail == "parts":
            values += (_parse_parts(data, start + numbers.size, end, group_size),)
        elif tail:
            values += (bytes(data[start + numbers.size : end]),)
        frames.append(frame_type(*values))
        used = end
    return frames, used


def frame_size(data: bytes) -> int:
    """Return the size of the frame whose header `parse` has accepted at the start of `data`."""
    return int(HEADER_SIZE + _HEADER.unpack_from(data)[3])


def check_version(version: int) -> None:
    if version != VERSION:
        raise WireError(
            f"it speaks wire version {version} and this rank speaks {VERSION}; "
            "install the same asyncobj on every rank"
        )


def _parse_parts(data: bytes | memoryview, at: int, end: int, group_size: int) -> list[Part]:
    parts = []
    while at < end:
        if (start := at + _PART.size) > end:
            raise WireError("a part was truncated")
        kind, src, dst, length = _PART.unpack_from(data, at)
        if (at := start + length) > end:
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
