"""Shared memory in which the ranks of one machine make small collectives as they wait.

Each rank writes its part into a cell of its own and reads the others' until all are there, with no
thread or socket in between.

The board is only a shortcut. A rank that tires of waiting marks itself stuck and makes the same
turn in its engine, which has the deadlines and sees the losses. That call ends by whichever way is
complete first. A rank that makes a turn in its engine alone says so, and the others need not wait.
"""

import itertools
import mmap
import struct
import time
from collections.abc import Mapping

from asyncobj._compat import system
from asyncobj._protocol import wire
from asyncobj._protocol.requests import EVERYONE
from asyncobj._transport.host import cell

MAX_RANKS = 64
SPIN_PER_RANK = 0.0005  # Ranks that share a core each need their turn on it.

_TERMS = struct.Struct("<qq")  # The signature and the destination. The serial is the turn plus 1.
_ONE_EACH, _NOBODY = -2, -3  # Destinations beside a rank and EVERYONE.


def file_bytes(size: int) -> int:
    return 2 * size * (8 + cell.BYTES)


class Board:
    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        memory = mmap.mmap(descriptor, file_bytes(size))
        marks = memoryview(memory)[: 16 * size].cast("q")
        # By rank: 1 once it has the board, and then the latest turn made without it, plus 2.
        self._declined = marks[:size]
        # By rank: the turn whose cells it has yet to read, plus 1.
        self._stuck = marks[size:]
        # Turns alternate between two sets of cells. Nobody can be two turns ahead of a reader,
        # unless that reader is stuck.
        starts = range(16 * size, len(memory), cell.BYTES)
        cells = [cell.Cell(memory, at, _TERMS) for at in starts]
        self._cells = cells[:size], cells[size:]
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
        self._cells[turn & 1][self._rank].write(turn + 1, (signature, dst), data)

    def collect(self, turn: int, signature: int, patience: float = 0) -> dict[int, bytes] | None:
        """Return what each rank has for this one, or None unless all have made the same call."""
        contents, give_up_at = {}, None
        for src, source in enumerate(self._cells[turn & 1]):
            while (record := source.read(turn + 1)) is None:
                give_up_at = give_up_at or time.monotonic() + patience
                if time.monotonic() >= give_up_at or max(self._declined) >= turn + 2:
                    return None
                system.yield_processor()
            (theirs, dst), data = record
            if theirs != signature:
                return None
            if dst == EVERYONE or dst == self._rank:
                contents[src] = data
            elif dst == _ONE_EACH:
                start = 8 * self._size
                bounds = (0, *wire.parse_numbers(data[:start]))
                contents[src] = data[start + bounds[self._rank] : start + bounds[self._rank + 1]]
        return contents
