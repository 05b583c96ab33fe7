"""Frames to bytes and back, laid out with struct and never pickled.

A frame is a checksummed header, its int fields, and then its data or its parts. Parsing allocates
nothing from a declared size, and raises only WireError.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from asyncobj._protocol.frames import Frame, Kind, Part
from asyncobj._protocol.link_frames import LinkFrame
from asyncobj._protocol.requests import EVERYONE

MAGIC = b"aobj"
VERSION = 4

_FIELDS = struct.Struct("<4sHHQ")  # The magic, the version, the frame's type and its length.
_CHECKSUM = struct.Struct("<I")
_PART = struct.Struct("<BIiI")  # The kind, the source, the destination and the data's length.
HEADER_SIZE = _FIELDS.size + _CHECKSUM.size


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


def pack(frame: Frame | LinkFrame) -> bytes:
    _, code, numbers, tail = _SHAPE_OF[type(frame)]
    values: Any = frame
    pieces = [numbers.pack(*(values[:-1] if tail else values))]
    if tail == "data":
        pieces.append(values.data)
    elif tail == "parts":
        for kind, src, dst, data in values.parts:
            pieces += (_PART.pack(kind, src, dst, len(data)), data)
    return b"".join([pack_header(code, sum(map(len, pieces))), *pieces])


def pack_header(code: int, length: int) -> bytes:
    fields = _FIELDS.pack(MAGIC, VERSION, code, length)
    return fields + _CHECKSUM.pack(zlib.crc32(fields))


def parse(data: bytes | memoryview, group_size: int) -> tuple[list[Frame | LinkFrame], int]:
    """Return the whole frames at the start of `data`, and the number of bytes that they take."""
    frames = []
    at = 0
    while len(data) - at >= HEADER_SIZE:
        shape, length = _parse_header(data[at : at + HEADER_SIZE])
        end = at + HEADER_SIZE + length
        if end > len(data):
            break
        frames.append(_parse_body(shape, data[end - length : end], group_size))
        at = end
    return frames, at


def check_version(version: int) -> None:
    if version != VERSION:
        raise WireError(
            f"it speaks wire version {version} and this rank speaks {VERSION}; "
            "install the same asyncobj on every rank"
        )


def _parse_header(header: bytes | memoryview) -> tuple[_Shape, int]:
    magic, version, code, length = _FIELDS.unpack_from(header)
    if magic == MAGIC:
        check_version(version)
    (checksum,) = _CHECKSUM.unpack_from(header, _FIELDS.size)
    if magic != MAGIC or checksum != zlib.crc32(header[: _FIELDS.size]) or code >= len(_SHAPES):
        raise WireError("a header was garbled")
    return _SHAPES[code], length


def _parse_body(shape: _Shape, body: bytes | memoryview, group_size: int) -> Frame | LinkFrame:
    if len(body) < shape.numbers.size:
        raise WireError("a frame was truncated")
    values = shape.numbers.unpack_from(body)
    if shape.tail == "data":
        values += (bytes(body[shape.numbers.size :]),)
    elif shape.tail == "parts":
        values += (_parse_parts(bytes(body[shape.numbers.size :]), group_size),)
    frame: Frame | LinkFrame = shape.frame_type(*values)
    return frame


def _parse_parts(body: bytes, group_size: int) -> list[Part]:
    parts = []
    at = 0
    while at < len(body):
        if len(body) - at < _PART.size:
            raise WireError("a part was truncated")
        kind, src, dst, length = _PART.unpack_from(body, at)
        at += _PART.size + length
        if at > len(body):
            raise WireError("a part was truncated")
        if not (kind in _KINDS and src < group_size and EVERYONE <= dst < group_size):
            raise WireError("a part was garbled")
        parts.append(Part(kind, src, dst, body[at - length : at]))
    return parts


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def parse_numbers(data: bytes | memoryview) -> tuple[int, ...]:
    if len(data) % 8:
        raise WireError("a table of sizes was truncated")
    return struct.unpack(f"<{len(data) // 8}Q", data)
