"""The pending gets of one reader of a `latest`.

A get is *due* once a version above its `newer_than` exists. Due gets are answered in the order in
which they were made. No step looks at every get, so the time stays linear, but for a logarithm.

Who may touch what: any thread may construct a queue. The rest is for the one that runs the loop.
"""

import asyncio
import heapq
import itertools
from typing import NamedTuple

from asyncobj._protocol.requests import Encoded


class Answer(NamedTuple):
    version: int
    value: Encoded | BaseException  # An exception says why there is no object.


class GetQueue:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._futures: dict[int, asyncio.Future[Answer]] = {}  # By number.
        # These two are heaps. A get that is cancelled stays in its heap for a while.
        self._undue: list[tuple[int, int]] = []  # Each get's `newer_than` and number.
        self._due: list[int] = []

    def add(self, newer_than: int) -> "asyncio.Future[Answer]":
        self._drop_cancelled()
        number = next(self._numbers)
        future = self._futures[number] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._futures.pop(number))
        heapq.heappush(self._undue, (newer_than, number))
        return future

    def mark_due(self, version: int) -> None:
        while self._undue and self._undue[0][0] < version:
            _, number = heapq.heappop(self._undue)
            heapq.heappush(self._due, number)

    def has_due(self) -> bool:
        while self._due and not self._is_pending(self._due[0]):
            heapq.heappop(self._due)
        return bool(self._due)

    def answer_first_due(self, answer: Answer) -> None:
        if self.has_due():
            self._futures[heapq.heappop(self._due)].set_result(answer)

    def refuse_undue(self, error: BaseException) -> None:
        undue, self._undue = self._undue, []
        for _, number in undue:
            if self._is_pending(number):
                self._futures[number].set_result(Answer(0, error))

    def refuse_all(self, error: BaseException) -> None:
        while self.has_due():
            self.answer_first_due(Answer(0, error))
        self.refuse_undue(error)

    def _is_pending(self, number: int) -> bool:
        return number in self._futures and not self._futures[number].done()

    def _drop_cancelled(self) -> None:
        """A program that polls would otherwise fill the heaps while the root is silent."""
        if len(self._undue) + len(self._due) > 2 * len(self._futures):
            # A sorted list is a heap.
            self._undue = sorted(entry for entry in self._undue if self._is_pending(entry[1]))
            self._due = sorted(filter(self._is_pending, self._due))
