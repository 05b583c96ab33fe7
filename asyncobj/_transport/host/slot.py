"""Shared memory that holds one small message from one rank to another on the same machine.

A message that has been written is sent: the receiver has the memory mapped, and takes it either on
the thread of a blocking receive or on its I/O thread. The slot says how many messages went by the
link before it, which gives it its place in the order.
"""

import mmap
import struct
import time
from typing import NamedTuple

from asyncobj._transport.host import cell

_MARKS_BYTES = 64  # The receiver's marks come first, in a cache line of their own.
_IS_OPEN, _TAKEN, _WANTS_POKE = range(3)
_TERMS = struct.Struct("<qqq?")  # The fields of a Note between its serial and its data.

FILE_BYTES = _MARKS_BYTES + cell.BYTES


class Note(NamedTuple):
    serial: int  # It is the slot's first message if this is 1.
    after: int  # The number of messages that its sender had sent by the link.
    written_at: int
    channel: int
    weights_only: bool
    data: bytes


class Slot:
    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, FILE_BYTES)
        self._marks = memoryview(memory)[:_MARKS_BYTES].cast("q")
        self._cell = cell.Cell(memory, _MARKS_BYTES, _TERMS)
        self._claims: dict[int, object] = {}

    # The sender uses these.

    @property
    def written(self) -> int:
        return self._cell.serial()

    @property
    def is_free(self) -> bool:
        return bool(self._marks[_IS_OPEN]) and self._marks[_TAKEN] == self.written

    @property
    def wants_poke(self) -> bool:
        return bool(self._marks[_WANTS_POKE])

    def write(self, serial: int, after: int, channel: int, weights_only: bool, data: bytes) -> None:
        self._cell.write(serial, (after, time.monotonic_ns(), channel, weights_only), data)

    # The receiver uses these.

    def set_open(self, is_open: bool) -> None:
        self._marks[_IS_OPEN] = is_open

    def ask_for_poke(self, is_wanted: bool) -> None:
        self._marks[_WANTS_POKE] = is_wanted

    def peek(self) -> Note | None:
        serial = self._marks[_TAKEN] + 1
        if (record := self._cell.read(serial)) is None:
            return None
        (after, written_at, channel, weights_only), data = record
        return Note(serial, after, written_at, channel, bool(weights_only), data)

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
