"""A small object as one `bytes`, to travel inside a frame.

Built-in data is just its pickle. Anything else has a mark in front.
"""

import io
import itertools
import pickle

from asyncobj._codec import load
from asyncobj._codec.dump import Capture
from asyncobj._protocol import wire

NOT_PLAIN = object()
_NUMBERS = frozenset({int, float, bool, type(None)})

# No pickle starts with either of these.
_CLASSES_MARK = b"-"  # A pickle follows that may name classes or functions.
_TABLE_MARK = b"+"  # A count, a table of sizes and the segments follow.


def join(capture: Capture) -> bytes:
    if not capture.segments and not capture.blobs:
        return b"".join(capture.chunks if capture.is_plain else [_CLASSES_MARK, *capture.chunks])
    sizes = capture.sizes
    table = wire.pack_numbers([len(sizes), *sizes])
    return b"".join([_TABLE_MARK, table, *capture.chunks, *capture.blobs, *capture.segments])  # type: ignore[list-item]


def dump_scalar(obj: object) -> bytes | None:
    """Encode a number, None or a short string many times faster than a `Capture` does."""
    kind = type(obj)
    if kind in _NUMBERS or (kind is str and len(obj) < 2**12):  # type: ignore[arg-type]
        return pickle.dumps(obj, 5)
    return None


def split(data: bytes) -> list[memoryview]:
    view = memoryview(data)
    if not data.startswith(_TABLE_MARK):
        return [view[1:] if data.startswith(_CLASSES_MARK) else view]
    (count,) = wire.parse_numbers(view[1:9])
    start = 9 + 8 * count
    bounds = itertools.accumulate(wire.parse_numbers(view[9:start]), initial=start)
    return [view[begin:end] for begin, end in itertools.pairwise(bounds)]


def load_plain(data: bytes) -> object:
    """Load built-in data, which runs none of the user's code, or else return NOT_PLAIN."""
    try:
        if data.startswith(pickle.PROTO):
            return pickle.loads(data)
        file = io.BytesIO(data)
        count = load.list_length(file.read(1), file)
        return NOT_PLAIN if count is None else [pickle.load(file) for _ in range(count)]
    except (pickle.UnpicklingError, MemoryError, RecursionError):
        return NOT_PLAIN  # The full loader then succeeds, or reports the error.
