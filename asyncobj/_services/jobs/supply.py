"""What a job has to grant: its items, and how many of them go to a rank that asks.

Who may touch what: all of this is for the thread that runs the loop.
"""

import bisect
import math
from itertools import accumulate
from typing import NamedTuple

from asyncobj._protocol.requests import Encoded
from asyncobj._services import records, tasks
from asyncobj._services.jobs.backlog import Backlog
from asyncobj._services.jobs.ledger import Ledger
from asyncobj._services.jobs.messages import Ask, Terms


class Grant(NamedTuple):
    indices: list[int]
    batch_size: int
    items: list[Encoded]  # This is empty unless items travel.
    allowance: float  # The bytes of results that the rank may make of them.


class Supply:
    def __init__(self, terms: Terms, ledger: Ledger, backlog: Backlog) -> None:
        self.items: dict[int, Encoded] = {}  # Those that travel, until they are done.
        self.has_all = not terms.is_imap
        self._fill_time = 0.0
        self._needed: int | None = None
        self._filling_since = 0.0
        self._terms = terms
        self._ledger = ledger
        self._backlog = backlog

    def add_indices(self, count: int) -> range:
        """Return the next indices. The caller gives each its item, or cancels it in the ledger."""
        ledger = self._ledger
        if not ledger.fresh_count:
            self._filling_since = tasks.now()
        ledger.length += count
        return range(ledger.length - count, ledger.length)

    def expect_more(self, fill_time: float, needed: int | None) -> None:
        """A batch that is not full may wait `fill_time` for more items.

        None can come until the index `needed` is done, so that one's batch does not wait.
        """
        if self._needed is not None:  # The time in which no item could be read does not count.
            self._filling_since = tasks.now()
        self._fill_time, self._needed = fill_time, needed

    def has_indices(self) -> bool:
        """Return whether some rank could be granted an index now."""
        ledger, awaited = self._ledger, self._backlog.awaited
        if not self._backlog.is_full:
            return bool(ledger.returned or ledger.fresh_count)
        if awaited is None:
            return False
        # A program that keeps the order can make no room until it has its next result. So about
        # one batch for each rank is granted from there on all the same, with no allowance.
        if ledger.returned:
            return ledger.returned[0] < awaited + len(ledger.held) * (self._terms.batch_size or 1)
        # The errors of later items that could not be sent may have taken all the room.
        return ledger.fresh_count > 0 and ledger.first_fresh <= awaited

    def has_granted_all(self) -> bool:
        return self.has_all and not self._ledger.fresh_count and not self._ledger.returned

    def time_left_to_fill(self) -> float:
        """Return how long the last fresh indices may still wait for more to fill their batch."""
        if self.has_all or not self._ledger.fresh_count or self._ledger.first_fresh == self._needed:
            return 0
        return max(0, self._filling_since + self._fill_time - tasks.now())

    def grant(self, rank: int, ask: Ask) -> Grant | None:
        """Let a rank hold some indices, if any suit it. `has_indices` must be true."""
        allowance = self._backlog.allowance_for(rank, self._ledger.held)
        indices = self._choose(rank, ask, allowance)
        if not indices:
            return None
        batch_size = 1 if self._ledger.is_isolated(indices[0]) else ask.batch_size
        items = [self.items[index] for index in indices] if self.items else []
        if items and not self._terms.chunksize:
            count = _count_for_one_message(items, batch_size)
            del indices[count:], items[count:]
        self._ledger.grant(rank, indices)
        self._backlog.promise(rank, allowance)
        self._filling_since = tasks.now()
        return Grant(indices, batch_size, items, allowance)

    def _choose(self, rank: int, ask: Ask, allowance: float) -> list[int]:
        ledger, batch_size = self._ledger, ask.batch_size
        wanted = min(ask.wanted, self._backlog.count_within(allowance))
        if self.has_all and not self._terms.chunksize:  # Small last grants end together.
            left = len(ledger.returned) + ledger.fresh_count
            wanted = min(wanted, left / (2 * len(ledger.held)))
        count = max(1, math.ceil(wanted / batch_size)) * batch_size
        if ledger.returned:
            return ledger.next_returned(rank, count, is_batched=batch_size > 1)
        indices = ledger.next_fresh(rank, count)
        if self.time_left_to_fill():  # Only full batches go.
            del indices[len(indices) - len(indices) % batch_size :]
        return indices


def _count_for_one_message(items: list[Encoded], batch_size: int) -> int:
    """Large items go a batch at a time, since those that are returned must travel again."""
    totals = list(accumulate(map(records.size_of, items)))
    fitting = bisect.bisect_left(totals, records.BATCH_BYTES)
    return (fitting // batch_size + 1) * batch_size
