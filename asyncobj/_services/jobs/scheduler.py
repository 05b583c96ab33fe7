"""Grants a job's indices to whichever rank asks, and takes in the results.

Each index is in one place: not yet granted, returned, held by one rank, or done. A rank's indices
are returned when it leaves or is lost, and nothing that it says afterwards counts. So each index
is done exactly once.

A rank is out only when the scheduler has sent it END, so it is then free to exit. The scheduler of
a share moves to another rank when its own rank leaves, once no index is held.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from asyncobj._errors import name_ranks
from asyncobj._protocol.requests import Encoded
from asyncobj._services import mail
from asyncobj._services.jobs.messages import TO_RUNNER, TO_SCHEDULER, Problem, Says, Terms
from asyncobj._services.mail import Arrived, Event, Header, Port

Result = tuple[int, Arrived | Problem]


class _Fresh:
    """The indices that have never been granted. Items that could not be sent leave gaps."""

    def __init__(self, stop: int) -> None:
        self.first, self.stop = 0, stop
        self.gaps: set[int] = set()

    def __len__(self) -> int:
        return self.stop - self.first - len(self.gaps)

    def take(self) -> int:
        while self.first in self.gaps:
            self.gaps.remove(self.first)
            self.first += 1
        self.first += 1
        return self.first - 1


class Scheduler:
    """Other threads may take from `results`, add to `bytes_taken` and read `is_full`."""

    def __init__(
        self, port: Port, terms: Terms, on_change: Event, on_late: Callable[[set[int]], None]
    ) -> None:
        self.results: deque[Result] = deque()
        self.bytes_taken = 0
        self.is_full = False  # Whether to call `deal` after taking a result.
        self._port = port
        self._terms = terms
        self._on_change = on_change
        self._on_late = on_late
        self._members: set[int] = set()  # The ranks that have yet to get their last record.
        self._held: dict[int, set[int]] = {}  # This has an entry for each member that runs items.
        self._asks: dict[int, int] = {}  # How many indices each rank wants, oldest first.
        self._fresh = _Fresh(terms.length or 0)
        self._returned: list[int] = []  # This is a heap.
        self._items: dict[int, Encoded] = {}  # Those that travel, until they are done.
        self._losses: dict[int, int] = {}  # How often each unfinished index has been lost.
        self._has_all = terms.length is not None
        self._last_problem: Problem | None = None  # The job ends with this once all is done.
        self._bytes_in = 0
        self._is_moving = False
        self._progressed_at = 0.0
        self._timer: mail.Timer | None = None

    def start(
        self, members: Iterable[int], runners: Iterable[int], first: int = 0, returned: Any = ()
    ) -> None:
        self._members, self._held = set(members), {rank: set() for rank in runners}
        self._fresh.first, self._returned = first, list(returned)
        for rank in sorted(self._members):
            on_record, on_lost = partial(self._on_record, rank), partial(self._on_lost, rank)
            mail.Listener(self._port, rank, TO_SCHEDULER, on_record, on_lost)
        self._progressed_at = self._port.now()
        self._check_progress()
        self.deal()

    def holders(self) -> set[int]:
        """This only reads, so any thread may ask."""
        return {rank for rank, held in self._held.copy().items() if held}

    def add(self, items: Iterable[Encoded | Problem]) -> None:
        for item in items if self._members else ():
            if isinstance(item, Problem):
                self._fresh.gaps.add(self._fresh.stop)
                self._fail_item(self._fresh.stop, item)
            else:
                self._items[self._fresh.stop] = item
            self._fresh.stop += 1
        self.deal()

    def add_no_more(self, problem: Problem | None) -> None:
        self._has_all, self._last_problem = True, problem
        self.deal()

    def end(self, problem: Problem | None, objects: Sequence[Encoded] = ()) -> None:
        """End the job. The objects go to every other rank."""
        self._say_last([Says.END, problem], objects, problem)

    def deal(self) -> None:
        self._note_room()
        for rank in list(self._asks) if self._has_indices() and not self._is_moving else ():
            if indices := self._choose(rank):
                self._grant(rank, indices)
        terms, is_settled = self._terms, not any(self._held.values())
        has_granted_all = self._has_all and not self._fresh and not self._returned
        if not self._members:
            return
        if has_granted_all and is_settled and (terms.is_share or terms.length is None):
            self.end(self._last_problem)
        elif self._is_moving and is_settled:
            others = sorted(self._members - {self._port.rank})
            self._say_last([Says.MOVE, others, self._fresh.first, self._returned], (), None)
        elif not self._held and self._has_indices() and not terms.is_share:
            text = "every rank that runs items has left the job or is lost"
            self.end(Problem(True, sorted(set(range(self._port.size)) - self._members), text))
        elif has_granted_all and self._is_past_returning():
            while self._asks:
                self._held.pop(rank := self._asks.popitem()[0])
                self._say(rank, [Says.DISMISS])

    def _is_past_returning(self) -> bool:
        """Return whether this is a map whose ranks each hold at most the item that they run."""
        terms = self._terms
        is_plain_map = terms.length is not None and not terms.is_share and not terms.max_retries
        return is_plain_map and all(len(held) <= 1 for held in self._held.values())

    def _note_room(self) -> None:
        # This is set before the bytes are read, so that a thread which takes a result misses none.
        self.is_full = True
        self.is_full = self._bytes_in - self.bytes_taken > self._terms.max_buffered

    def _has_indices(self) -> bool:
        return bool(self._returned or (self._fresh and not self.is_full))

    def _choose(self, rank: int) -> list[int]:
        """Take the indices that a rank is to get. It may have to finish its own first."""
        terms, returned, held = self._terms, self._returned, self._held[rank]
        # An index on its last try may be what kills its rank, so it must take no other with it.
        if self._losses and any(map(self._is_last_try, held)):
            return []
        if returned and self._is_last_try(returned[0]):
            return [] if held else [heapq.heappop(returned)]
        wanted, room = self._asks[rank], math.inf if terms.chunksize else mail.BATCH_BYTES
        if self._has_all and not terms.chunksize:  # Small last batches end together.
            wanted = min(
                wanted, math.ceil((len(returned) + len(self._fresh)) / (2 * len(self._held)))
            )
        indices: list[int] = []
        while len(indices) < wanted and room > 0 and self._has_indices():
            if returned and self._is_last_try(returned[0]):
                break
            indices.append(heapq.heappop(returned) if returned else self._fresh.take())
            room -= mail.size_of(self._items.get(indices[-1]))
        return indices

    def _is_last_try(self, index: int) -> bool:
        return self._losses.get(index) == self._terms.max_retries

    def _grant(self, rank: int, indices: list[int]) -> None:
        del self._asks[rank]
        self._held[rank].update(indices)
        self._progressed_at = self._port.now()
        items = [self._items[index] for index in indices if index in self._items]
        self._say(rank, [Says.GRANT, indices], items)

    def _on_record(self, rank: int, header: Header, objects: list[Arrived]) -> bool:
        match header if rank in self._members else None:
            case [Says.REPORT, done, failed, returned, wanted]:
                self._on_results(rank, done, set(failed), objects)
                self._take_back(rank, returned)
                if wanted and rank in self._held:
                    self._asks[rank] = wanted
            case [Says.LEAVE]:
                self._on_leave(rank)
            case [Says.STOP, problem]:
                self.end(Problem(*problem))
            case [Says.PING]:
                self._say(rank, [Says.PONG])
        self.deal()
        return bool(header[0] != Says.BYE)

    def _on_results(
        self, rank: int, done: list[int], failed: set[int], objects: list[Arrived]
    ) -> None:
        self._held.get(rank, set()).difference_update(done)
        if not objects:
            return
        self._progressed_at = self._port.now()
        for index, result in zip(done, objects, strict=True):
            self._items.pop(index, None)
            self._losses.pop(index, None)
            if index in failed and isinstance(result, bytes):
                self._fail_item(index, Problem(False, [rank], result.decode()))
            else:
                self._bytes_in += mail.size_of(result)
                self.results.append((index, result))
        self._on_change()

    def _take_back(self, rank: int, indices: list[int]) -> None:
        self._held.get(rank, set()).difference_update(indices)
        for index in indices:
            heapq.heappush(self._returned, index)

    def _on_leave(self, rank: int) -> None:
        self._take_back(rank, list(self._remove_runner(rank)))
        if rank != self._port.rank:
            self._members.remove(rank)
            self._say(rank, [Says.END, None])
        elif self._terms.is_share and len(self._members) > 1:
            self._is_moving = True
        else:
            self.end(None)

    def _on_lost(self, rank: int, error: Exception) -> None:
        if rank not in self._members:
            return
        self._members.remove(rank)
        if rank in self._held and not self._terms.max_retries:
            return self.end(Problem(True, [rank], str(error)))
        for index in sorted(self._remove_runner(rank)):
            self._losses[index] = count = self._losses.get(index, 0) + 1
            if count <= self._terms.max_retries:
                heapq.heappush(self._returned, index)
            else:
                text = f"item {index} has been lost with {count} ranks, the last time so: {error}"
                self._fail_item(index, Problem(True, [rank], text))
        self.deal()

    def _remove_runner(self, rank: int) -> set[int]:
        self._asks.pop(rank, None)
        return self._held.pop(rank, set())

    def _fail_item(self, index: int, problem: Problem) -> None:
        self._items.pop(index, None)
        self._losses.pop(index, None)
        if self._terms.return_exceptions:
            self.results.append((index, problem))
            self._on_change()
        else:
            self.end(problem)

    def _check_progress(self) -> None:
        """Time that is spent waiting for the root's items or for its loop is no rank's lateness."""
        now, timeout = self._port.now(), self._terms.timeout
        if now >= self._progressed_at + timeout:
            idle = self._held.keys() - {self._port.rank} if self._has_indices() else set()
            if late := self.holders() or idle:
                return self._on_late(late)
            self._progressed_at = now
        if timeout < math.inf:
            delay = self._progressed_at + timeout - now
            self._timer = self._port.call_later(delay, self._check_progress)

    def _say(self, rank: int, header: Header, objects: Sequence[Encoded] = ()) -> None:
        mail.send(self._port, rank, TO_RUNNER, header, objects)

    def _say_last(
        self, header: Header, objects: Sequence[Encoded], problem: Problem | None
    ) -> None:
        if not (members := self._members):
            return
        self._members = set()
        for state in (self._held, self._asks, self._items, self._losses):
            state.clear()
        if self._timer:
            self._timer.cancel()
        # After a success this rank hears last, so that the others no longer need it by then.
        others = sorted(members - {self._port.rank})
        tell_own = partial(self._say, self._port.rank, [Says.END, problem])
        one_done = mail.after(1 if problem else 1 + len(others), tell_own)
        one_done()
        for rank in others:
            mail.send(self._port, rank, TO_RUNNER, header, objects, one_done)


def describe_lateness(ranks: set[int], timeout: float) -> str:
    return (
        f"had no result for {timeout:g} s, and {name_ranks(ranks)} had not finished. The timeout "
        "must cover the slowest item."
    )
