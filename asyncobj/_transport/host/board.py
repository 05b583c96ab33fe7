"""Shared memory in which the ranks of one machine make small collectives as they wait.

Each rank writes its part into a slot of its own and reads the others' until all are there, with no
thread or socket in between. A slot counts only if its checksum holds, so no fence is needed and a
half-written one is harmless. Reading changes nothing, so Ctrl-C may come at any line.

The board is only a shortcut. A rank that tires of waiting marks itself stuck and makes the same
turn in its engine, which has the deadlines and sees the losses. That call ends by whichever way is
complete first. A rank that makes a turn in its engine alone says so, and the others need not wait.
"""

import itertools
import mmap
import struct
import time
import zlib
from collections.abc import Mapping

from asyncobj._compat import system
from asyncobj._protocol import wire
from asyncobj._protocol.requests import EVERYONE, MAX_INLINE

MAX_RANKS = 64
SLOT_BYTES = 4 * MAX_INLINE  # Any call's inline objects fit. Only written pages take memory.
SPIN_PER_RANK = 0.0005  # Ranks that share a core each need their turn on it.

# The turn plus one, so that zeros mean nothing, the signature, the destination, the data's length
# and a checksum of all these and the data.
_HEAD = struct.Struct("<qqiII")
_ONE_EACH, _NOBODY = -2, -3  # Destinations beside a rank and EVERYONE.


def file_bytes(size: int) -> int:
    return 2 * size * (8 + SLOT_BYTES)


class Board:
    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._memory = mmap.mmap(descriptor, file_bytes(size))
        marks = memoryview(self._memory)[: 16 * size].cast("q")
        # By rank: 1 once it has the board, and then the latest turn made without it, plus 2.
        self._declined = marks[:size]
        # By rank: the turn whose slots it has yet to read, plus 1.
        self._stuck = marks[size:]
        # Turns alternate between two sets of slots. Nobody can be two turns ahead of a reader,
        # unless that reader is stuck.
        self._slots = [
            [16 * size + (2 * src + parity) * SLOT_BYTES for src in range(size)]
            for parity in (0, 1)
        ]
        self._declined[rank] = 1

    def is_open(self, turn: int) -> bool:
        """Return whether a turn has a chance here, and would overwrite nothing that is needed."""
        if min(self._declined) == 0 or max(self._declined) >= turn + 2:
            return False
        return not any(self._stuck) or all(not 0 < mark < turn for mark in self._stuck)

    def decline(self, turn: int) -> None:
        self._declined[self._rank] = turn + 2

    def mark_stuck(self, turn: int | None) -> None:
        self._stuck[self._rank] = 0 if turn is None else turn + 1

    def has_stuck(self, turn: int) -> bool:
        return turn + 1 in self._stuck

    def write(self, turn: int, signature: int, objects: Mapping[int, bytes]) -> None:
        """Write this rank's objects, which are by destination."""
        if len(objects) > 1:
            ends = wire.pack_numbers(list(itertools.accumulate(map(len, objects.values()))))
            dst, data = _ONE_EACH, b"".join([ends, *objects.values()])
        else:
            dst, data = next(iter(objects.items()), (_NOBODY, b""))
        at, terms = self._slots[turn & 1][self._rank], (turn + 1, signature, dst, len(data))
        self._memory[at + _HEAD.size : at + _HEAD.size + len(data)] = data
        self._memory[at : at + _HEAD.size] = _HEAD.pack(*terms, _checksum(terms, data))

    def collect(self, turn: int, signature: int, patience: float = 0) -> dict[int, bytes] | None:
        """Return what each rank has for this one, or None unless all have made the same call."""
        contents, give_up_at = {}, None
        for src, at in enumerate(self._slots[turn & 1]):
            while (slot := self._read(at, turn)) is None:
                give_up_at = give_up_at or time.monotonic() + patience
                if time.monotonic() >= give_up_at or max(self._declined) >= turn + 2:
                    return None
                system.yield_processor()
            theirs, dst, data = slot
            if theirs != signature:
                return None
            if dst == EVERYONE or dst == self._rank:
                contents[src] = data
            elif dst == _ONE_EACH:
                start = 8 * self._size
                bounds = (0, *wire.parse_numbers(data[:start]))
                contents[src] = data[start + bounds[self._rank] : start + bounds[self._rank + 1]]
        return contents

    def _read(self, at: int, turn: int) -> tuple[int, int, bytes] | None:
        written, signature, dst, length, checksum = _HEAD.unpack_from(self._memory, at)
        if written != turn + 1:
            return None
        data = self._memory[at + _HEAD.size : at + _HEAD.size + min(length, SLOT_BYTES)]
        if _checksum((written, signature, dst, length), data) != checksum:
            return None
        return signature, dst, data


def _checksum(terms: tuple[int, ...], data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(_HEAD.pack(*terms, 0)))
