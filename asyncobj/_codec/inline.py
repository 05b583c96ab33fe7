"""A small object as one `bytes`, to travel inside a frame."""

import itertools

from asyncobj._codec.dump import Capture
from asyncobj._protocol import wire

_TABLE_MARK = b"+"  # A count, a table of sizes and the segments follow. No pickle starts with this.


def join(capture: Capture) -> bytes:
    if not capture.segments and not capture.blobs:
        return b"".join(capture.chunks)
    sizes = capture.sizes
    table = wire.pack_numbers([len(sizes), *sizes])
    return b"".join([_TABLE_MARK, table, *capture.chunks, *capture.blobs, *capture.segments])  # type: ignore[list-item]


def split(data: bytes) -> list[memoryview]:
    view = memoryview(data)
    if not data.startswith(_TABLE_MARK):
        return [view]
    (count,) = wire.parse_numbers(view[1:9])
    start = 9 + 8 * count
    bounds = itertools.accumulate(wire.parse_numbers(view[9:start]), initial=start)
    return [view[begin:end] for begin, end in itertools.pairwise(bounds)]
