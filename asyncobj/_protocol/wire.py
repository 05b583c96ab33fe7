"""The bytes on a link: frames of records, laid out with struct and never pickled.

A frame is a fixed, checksummed header and then a body of records. Parsing allocates nothing from a
declared size, and raises only WireError.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

MAGIC = b"aobj"
VERSION = 1
EVERYONE = -1

# Frame kinds.
SIZES = 1  # a collective's first round
SIDES = 2  # after a mismatch: what each rank called
PAYLOAD = 3  # a collective's large object
MESSAGE = 4  # a send; `seq` holds the tag, as in the next two
CLEAR = 5  # the receiver asks for a large message, or declines it
MESSAGE_PAYLOAD = 6
LOSS = 7  # news of a lost rank
CHUNK = 8  # raw bytes of the payload last announced on this link

# Record kinds, and what `data` holds.
INLINE = 1  # a small object: its segments, joined
OFFER = 2  # a large object follows: its size
SEGMENTS = 3  # a large object: its segment sizes on the wire, its segments in memory
FAILED = 4  # why `src` cannot do its part
DISAGREED = 5  # `src` saw two different signatures
NOTE = 6  # text or numbers for the frame's own use
END = 7  # `src` closed its collector
REFUSED = 8  # never sent: the exception that kept this rank from taking a payload

_FIELDS = struct.Struct("<4sHHQQQI")
_CHECKSUM = struct.Struct("<I")
_RECORD = struct.Struct("<BIiI")
_COUNT = struct.Struct("<Q")
HEADER_SIZE = _FIELDS.size + _CHECKSUM.size

Segments = Sequence[memoryview]


class WireError(ValueError):
    """A peer sent bytes that this version cannot read."""


class Record(NamedTuple):
    """One thing that `src` tells `dst`, perhaps by way of other ranks."""

    kind: int
    src: int
    dst: int
    data: Any = b""


class Frame(NamedTuple):
    """The records that one call sends to one neighbour at one time."""

    kind: int
    channel: int
    seq: int
    signature: int
    records: list[Record]


def pack_header(kind: int, channel: int, seq: int, signature: int, length: int) -> bytes:
    fields = _FIELDS.pack(MAGIC, VERSION, kind, channel, seq, signature, length)
    return fields + _CHECKSUM.pack(zlib.crc32(fields))


def parse_header(data: bytes | bytearray) -> tuple[int, int, int, int, int]:
    """Return the kind, channel, seq, signature and body length at the start of `data`."""
    if len(data) < HEADER_SIZE:
        raise WireError(f"a header was truncated to {len(data)} of {HEADER_SIZE} bytes")
    magic, version, kind, channel, seq, signature, length = _FIELDS.unpack_from(data)
    if magic == MAGIC:
        check_version(version)
    checksum = _CHECKSUM.unpack_from(data, _FIELDS.size)[0]
    if magic != MAGIC or checksum != zlib.crc32(data[: _FIELDS.size]) or not SIZES <= kind <= CHUNK:
        raise WireError("a header was garbled")
    return kind, channel, seq, signature, length


def check_version(version: int) -> None:
    if version != VERSION:
        raise WireError(
            f"it speaks wire version {version} and this rank speaks {VERSION}; "
            "install the same asyncobj on every rank"
        )


def pack(frame: Frame) -> bytes:
    pieces: list[bytes] = []
    for kind, src, dst, data in frame.records:
        if kind == SEGMENTS:
            data = pack_numbers([len(segment) for segment in data])
        pieces += (_RECORD.pack(kind, src, dst, len(data)), data)
    return b"".join([pack_header(*frame[:4], sum(map(len, pieces))), *pieces])


def parse_records(body: bytes, group_size: int) -> list[Record]:
    records = []
    at = 0
    while at < len(body):
        if len(body) - at < _RECORD.size:
            raise WireError("a record was truncated")
        kind, src, dst, length = _RECORD.unpack_from(body, at)
        at += _RECORD.size + length
        if at > len(body):
            raise WireError("a record was truncated")
        if not (INLINE <= kind <= END and src < group_size and EVERYONE <= dst < group_size):
            raise WireError("a record was garbled")
        records.append(Record(kind, src, dst, body[at - length : at]))
    return records


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def parse_numbers(data: bytes | memoryview) -> tuple[int, ...]:
    if len(data) % 8:
        raise WireError("a table of sizes was truncated")
    return struct.unpack(f"<{len(data) // 8}Q", data)


def join(segments: Segments) -> bytes:
    """Put a small object in one piece. The first segment is what the others leave over."""
    sizes = [len(segment) for segment in segments[1:]]
    return b"".join([pack_numbers([len(sizes), *sizes]), *segments])


def split(joined: bytes) -> list[memoryview]:
    view = memoryview(joined)
    if len(view) < 8:
        raise WireError("an inline object was truncated")
    count = _COUNT.unpack_from(view)[0]
    if not count:
        return [view[8:]]
    at = 8 * (1 + count)
    sizes = parse_numbers(view[8:at])
    first = len(view) - at - sum(sizes)
    if first < 0:
        raise WireError("an inline object was truncated")
    return [view[at : (at := at + size)] for size in (first, *sizes)]
