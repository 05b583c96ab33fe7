"""A frame in a log counts only once every one of its bytes is there."""

import random

import pytest

from asyncobj._host import log_format
from asyncobj._protocol.frames import Envelope, Kind, Part, Scope, Sizes


def frames_of(data):
    sizes = Sizes(7, 3, Scope.OWN, 99, [Part(Kind.INLINE, 1, -1, data)])
    return [sizes, Envelope(7, 0, 3, 0, Kind.INLINE, len(data), data)]


@pytest.mark.parametrize("nbytes", [1, 100, 40_001])
def test_a_frame_with_any_byte_changed_has_not_arrived(nbytes):
    for frame in frames_of(random.Random(0).randbytes(nbytes)):
        first, packed = log_format.pack(frames_of(b"first")[0]), log_format.pack(frame)
        assert log_format.parse(packed, 2) == ([frame], len(packed))
        for position in range(len(packed)):
            if 100 < position < len(packed) - 100 and position % 101:
                continue
            changed = bytearray(packed)
            changed[position] ^= 0x10
            assert log_format.parse(first + changed, 2)[1] == len(first), position


@pytest.mark.parametrize("word", [b"x", bytes(7) + b"\x40", b"\xff"])
def test_a_page_that_still_reads_as_zeros_is_noticed(word):
    for frame in frames_of(word * (2**16 // len(word))):
        packed = log_format.pack(frame)
        for start in range(0, len(packed), 4096):
            unwritten = packed[:start] + bytes(4096) + packed[start + 4096 :]
            assert log_format.parse(unwritten, 2) == ([], 0)
