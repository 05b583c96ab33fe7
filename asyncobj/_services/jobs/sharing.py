"""The iterator of `Channel.share`. An index is done as soon as the program has it.

Who may touch what: any thread or task may iterate. It takes from the runner's `todo` in one step,
and puts an index back there if it is interrupted before the program has that.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj import _atomic
from asyncobj._call.promise import Promise
from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._runtime.failures import clone
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.messages import Batch
from asyncobj._services.waiting import NothingYet, done_within

T = TypeVar("T")


class Share(Generic[T]):
    """Yields `(index, item)`. Dropping it leaves the remaining items to the other ranks."""

    def __init__(self, items: Sequence[T], job: Job) -> None:
        self._items = items
        self._job = job
        self._has_raised = False
        job.open(at_exit=job.leave)
        weakref.finalize(self, job.leave).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        self._job.opening.wait()  # It has a deadline of its own, which names the late ranks.
        attempt = partial(self._attempt, StopIteration)
        return self._job.changes.take(attempt, self._job.channel.timeout, self._late)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        await done_within(self._job.opening)
        attempt = partial(self._attempt, StopAsyncIteration)
        return await self._job.changes.take_async(attempt, self._job.channel.timeout, self._late)

    def _attempt(self, stop: type[Exception]) -> tuple[int, T]:
        offered: list[Batch] = []
        try:
            return self._take(stop, offered)
        except BaseException:  # After Ctrl-C at any line, the program has had no index.
            for batch in offered:
                self._give_back(batch)
            raise

    def _take(self, stop: type[Exception], offered: list[Batch]) -> tuple[int, T]:
        job = self._job
        job.channel.refuse_if_inherited()
        job.opening.read()
        grants_seen, has_ended = job.runner.grants, job.ended.outcome
        _atomic.move_first(job.runner.todo, offered)
        if not offered and not has_ended:
            job.ask(grants_seen)
            raise NothingYet
        if not offered:
            error = None if self._has_raised else job.error()
            self._has_raised = True
            raise clone(error) if error else stop
        index = offered[0][0]
        # Other ranks may end once the index is done, so reading the item must come first.
        try:
            item = self._items[index]
        except Exception as failure:
            offered.clear()  # The error stands for the item, which must not come again.
            self._mark_done(index)
            if isinstance(failure, stop):
                raise RuntimeError(f"items[{index}] raised {stop.__name__}") from failure
            raise
        self._mark_done(index)
        return index, item

    def _mark_done(self, index: int) -> None:
        self._job.runner.done.append((index, b""))
        self._job.post(self._job.runner.report)

    def _give_back(self, batch: Batch) -> None:
        self._job.runner.todo.appendleft(batch)
        self._job.post(self._job.runner.report)

    def _late(self) -> Promise:
        job = self._job
        ranks = job.scheduler.ledger.holders() or {job.runner.scheduler_rank}
        error = DeadlineError(
            f"{job.opening.request} had no index for {job.channel.timeout:g} s, waiting for "
            f"{name_ranks(ranks)}. Iterating again goes on waiting.",
            ranks=ranks,
        )
        return job.channel.explained(error)
