"""Shared memory that holds one small message from one rank to another on the same machine.

A message that has been written is sent: the receiver has the memory mapped, and takes it either on
the thread of a blocking receive or on its I/O thread. The slot says how many messages went by the
link before it, which gives it its place in the order. As on the board, a checksum stands in for
fences.
"""

import mmap
import struct
import time
import zlib
from typing import NamedTuple

FILE_BYTES = 2**19  # Only the pages that are written take memory.

_HEAD = struct.Struct("<qI")  # The count of messages written, and the checksum.
_TERMS = struct.Struct("<qqqI?")  # The fields of a Note, with the data's length for its data.
_HEAD_AT = 64  # The receiver's marks come first, in a cache line of their own.
_BODY_AT = _HEAD_AT + _HEAD.size
_IS_OPEN, _TAKEN, _WANTS_POKE = range(3)

MAX_BYTES = FILE_BYTES - _BODY_AT - _TERMS.size


class Note(NamedTuple):
    serial: int  # It is the slot's first message if this is 1.
    after: int  # The number of messages that its sender had sent by the link.
    written_at: int
    channel: int
    weights_only: bool
    data: bytes


class Slot:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, FILE_BYTES)
        self._marks = memoryview(self._memory)[:_HEAD_AT].cast("q")
        self._claims: dict[int, object] = {}

    # The sender uses these.

    @property
    def written(self) -> int:
        return int(_HEAD.unpack_from(self._memory, _HEAD_AT)[0])

    @property
    def is_free(self) -> bool:
        return bool(self._marks[_IS_OPEN]) and self._marks[_TAKEN] == self.written

    @property
    def wants_poke(self) -> bool:
        return bool(self._marks[_WANTS_POKE])

    def write(self, serial: int, after: int, channel: int, weights_only: bool, data: bytes) -> None:
        body = _TERMS.pack(after, time.monotonic_ns(), channel, len(data), weights_only) + data
        self._memory[_BODY_AT : _BODY_AT + len(body)] = body
        self._memory[_HEAD_AT:_BODY_AT] = _HEAD.pack(serial, zlib.crc32(body, serial & 0xFFFF))

    # The receiver uses these.

    def set_open(self, is_open: bool) -> None:
        self._marks[_IS_OPEN] = is_open

    def ask_for_poke(self, is_wanted: bool) -> None:
        self._marks[_WANTS_POKE] = is_wanted

    def peek(self) -> Note | None:
        serial, checksum = _HEAD.unpack_from(self._memory, _HEAD_AT)
        if serial <= self._marks[_TAKEN]:
            return None
        length = min(_TERMS.unpack_from(self._memory, _BODY_AT)[3], MAX_BYTES)
        body = self._memory[_BODY_AT : _BODY_AT + _TERMS.size + length]
        if zlib.crc32(body, serial & 0xFFFF) != checksum:
            return None
        after, written_at, channel, _, weights_only = _TERMS.unpack_from(body)
        return Note(serial, after, written_at, channel, weights_only, body[_TERMS.size :])

    def claim(self, note: Note, claimant: object) -> bool:
        """Return whether a message is the claimant's. Two threads may both have peeked at it."""
        if note.serial < self._marks[_TAKEN]:
            return False
        # The claim before this one stays, for a thread that has peeked but not yet claimed.
        self._claims.pop(note.serial - 2, None)
        is_owner = self._claims.setdefault(note.serial, claimant) == claimant
        if is_owner and self._marks[_TAKEN] < note.serial:
            self._marks[_TAKEN] = note.serial
        return is_owner
