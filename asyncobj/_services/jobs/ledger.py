"""Where each of a job's indices is, and which of them a rank may be granted next.

    fresh ──grant──► held by one rank ──finish──► done
                        ▲        │
                      grant   take_back, or count_failure with a try left
                        │        ▼
                         returned

An index is in exactly one of these places, and `cancel` takes it from any of them. Only the rank
that holds an index can finish it. So each is done once at most, however late a result comes.

Who may touch what: any thread may call `holders`. The rest is for the scheduler's thread.
"""

import bisect
import enum
from collections.abc import Iterable


class Isolation(enum.Enum):
    """How an index that has failed is kept from failing others with it on its next try."""

    OWN_CALL = enum.auto()  # It is in no batch.
    OWN_RANK = enum.auto()  # Its rank holds nothing else, since it may be what kills a rank.


class Ledger:
    def __init__(self, length: int, max_retries: int) -> None:
        self.held: dict[int, set[int]] = {}  # This has an entry for each rank that runs items.
        self.returned: list[int] = []  # This is sorted.
        self.first_fresh = 0
        self.length = length
        self._max_retries = max_retries
        self._gaps: set[int] = set()  # The indices above `first_fresh` that are not to be granted.
        self._failures: dict[int, int] = {}  # How many tries of an unfinished index have failed.
        self._isolation: dict[int, Isolation] = {}

    @property
    def fresh_count(self) -> int:
        return self.length - self.first_fresh - len(self._gaps)

    def holders(self) -> set[int]:
        return {rank for rank, held in self.held.copy().items() if held}

    def is_settled(self) -> bool:
        return not any(self.held.values())

    def next_fresh(self, rank: int, count: int) -> list[int]:
        """Return up to `count` fresh indices that a rank could be granted."""
        if self._holds_isolated(rank):
            return []
        stop = min(self.first_fresh + count + len(self._gaps), self.length)
        return [index for index in range(self.first_fresh, stop) if index not in self._gaps][:count]

    def next_returned(self, rank: int, count: int, is_batched: bool) -> list[int]:
        """Do the same for the returned indices. The rank may have to finish its own first.

        Either all of them are isolated or none is. If they are to be batched, they are consecutive.
        """
        if self._holds_isolated(rank):
            return []
        indices = self.returned[:1]
        isolation = self._isolation.get(indices[0])
        if isolation is Isolation.OWN_RANK:
            return [] if self.held[rank] else indices
        for index in self.returned[1:count]:
            is_apart = is_batched and index != indices[-1] + 1
            if is_apart or self._isolation.get(index) is not isolation:
                break
            indices.append(index)
        return indices

    def is_isolated(self, index: int) -> bool:
        return index in self._isolation

    def grant(self, rank: int, indices: list[int]) -> None:
        """`indices` are the first of those that `next_fresh` or `next_returned` has just given."""
        self.held[rank].update(indices)
        if indices[0] < self.first_fresh:
            del self.returned[: len(indices)]
            return
        if self._gaps:
            self._gaps.difference_update(range(self.first_fresh, indices[-1]))
        self.first_fresh = indices[-1] + 1

    def finish(self, rank: int, index: int) -> bool:
        """Return whether the rank held the index, and so whether its result counts."""
        try:
            self.held[rank].remove(index)
        except KeyError:
            return False
        if self._failures:
            self._forget(index)
        return True

    def held_among(self, rank: int, indices: Iterable[int]) -> list[int]:
        return sorted(self.held.get(rank, set()).intersection(indices))

    def take_back(self, rank: int, indices: list[int]) -> None:
        """Let other ranks have indices that this one has not run, which costs them no try."""
        if indices:
            self.held[rank].difference_update(indices)
            self.returned = sorted(self.returned + indices)

    def count_failure(
        self, rank: int, indices: list[int], isolation: Isolation, is_final: bool = True
    ) -> list[int]:
        """Take back indices whose try has failed. Return those that have no try left instead.

        Unless the failure `is_final`, each gets one more try whatever its count.
        """
        retried, spent = [], []
        for index in indices:
            failures = self._failures.get(index, 0) + 1
            if failures > self._max_retries and is_final:
                self.finish(rank, index)
                spent.append(index)
                continue
            retried.append(index)
            self._failures[index] = failures
            # A rank of its own costs much, so an index gets that only for its last try.
            if isolation is Isolation.OWN_RANK and failures >= self._max_retries:
                self._isolation[index] = isolation
            elif isolation is Isolation.OWN_CALL:
                self._isolation.setdefault(index, isolation)
        self.take_back(rank, retried)
        return spent

    def cancel(self, index: int) -> int | None:
        """Never grant an index again. Return the rank that held it, if any."""
        self._forget(index)
        if self.first_fresh <= index < self.length:
            self._gaps.add(index)
            while self.first_fresh in self._gaps:
                self._gaps.remove(self.first_fresh)
                self.first_fresh += 1
            return None
        place = bisect.bisect_left(self.returned, index)
        if place < len(self.returned) and self.returned[place] == index:
            del self.returned[place]
        for rank in self.held:
            if self.finish(rank, index):
                return rank
        return None

    def _holds_isolated(self, rank: int) -> bool:
        if not self._isolation:
            return False
        return Isolation.OWN_RANK in map(self._isolation.get, self.held[rank])

    def _forget(self, index: int) -> None:
        self._failures.pop(index, None)
        self._isolation.pop(index, None)
