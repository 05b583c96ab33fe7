"""The results that wait for the root's program, and the room that is left for more.

A result's size is known only once it has been made. So each grant comes with an allowance of bytes,
and a rank that has used that up returns the rest of its items. The results that wait or are on
their way then exceed `max_buffered` by no more than those of the calls that were under way.

Who may touch what: the root's program calls the methods that take, writes `awaited`, and reads
`is_full`. The rest is for the scheduler's thread. A result is removed in one step, so if `take`
races with `discard`, only one of them counts its bytes.
"""

import math
from collections import OrderedDict

from asyncobj import _atomic
from asyncobj._services.jobs.messages import Result
from asyncobj._services.jobs.problems import Problem
from asyncobj._services.records import Arrived, size_of


class Backlog:
    def __init__(self, max_buffered: float) -> None:
        # A plain dict would take ever longer to find its first entry as those are removed.
        self.results: OrderedDict[int, Arrived | Problem] = OrderedDict()
        self.awaited: int | None = None  # The index that a program which keeps the order is at.
        self.is_full = False  # Whether to wake the scheduler after a take or a new `awaited`.
        self._max_buffered = max_buffered
        self._bytes_added = 0
        self._bytes_taken = 0  # Only the program writes this.
        self._allowances: dict[int, float] = {}  # By rank, what is left of its last grant's.
        self._result_bytes = 0.0  # The mean size of the results that came last.

    def oldest(self) -> int | None:
        """Return the index of the result that came first, of those that wait."""
        return _atomic.first(self.results)

    def take(self, index: int) -> Arrived | Problem | None:
        """Remove and return a result, if it has come."""
        result = self.results.pop(index, None)
        if result is not None:
            self._bytes_taken += size_of(result)
        return result

    def take_all(self) -> list[Result]:
        taken = [(index, self.take(index)) for index in _atomic.front(self.results, None)]
        return [(index, result) for index, result in taken if result is not None]

    def add(self, rank: int, results: list[Result]) -> None:
        nbytes = sum([size_of(result) for _, result in results])
        self._bytes_added += nbytes
        self._result_bytes = nbytes / max(len(results), 1)
        if rank in self._allowances:
            self._allowances[rank] = max(0, self._allowances[rank] - nbytes)
        self.results.update(results)

    def discard(self, index: int) -> None:
        self._bytes_added -= size_of(self.results.pop(index, None))

    def update_is_full(self) -> None:
        # The program adds to `_bytes_taken` and then reads this flag. If the flag were set only
        # after the bytes were read, the program could make room in between and wake nobody.
        self.is_full = True
        self.is_full = self._room() <= 0

    def allowance_for(self, rank: int, held: dict[int, set[int]]) -> float:
        """Return the bytes of results that a rank could make of a new grant."""
        if self._max_buffered == math.inf:
            return math.inf
        promised = sum(
            self._allowances.get(other, 0) for other in held if other != rank and held[other]
        )
        return max(0, min(self._room() - promised, self._max_buffered / len(held)))

    def promise(self, rank: int, allowance: float) -> None:
        self._allowances[rank] = allowance

    def count_within(self, allowance: float) -> float:
        """Estimate how many results fit, so that few items are granted only to be returned."""
        return allowance / max(self._result_bytes, 1)

    def _room(self) -> float:
        return self._max_buffered - (self._bytes_added - self._bytes_taken)
