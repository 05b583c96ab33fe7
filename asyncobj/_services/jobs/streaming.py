"""The iterator of `Channel.imap`. It runs items, and on the root yields the results.

Who may touch what: one thread or task at a time iterates. Any thread may call `cancel`, and a
finalizer may call `leave` on any thread.
"""

import asyncio
import inspect
import operator
import weakref
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from asyncobj._call.promise import call_on
from asyncobj._errors import ClosedError
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.running import NEEDS_ASYNC_FOR, Function
from asyncobj._services.jobs.source import LEAVE_WAIT, Source
from asyncobj._services.waiting import done_within

S = TypeVar("S")
Items = Iterable[Any] | AsyncIterable[Any]


class Streaming:
    """One rank's `imap`. Its tasks and threads refer to this, and never to the user's iterator."""

    def __init__(
        self,
        job: Job,
        fn: Callable[[Any], object] | None,
        items: Items | None,
        ordered: bool,
        concurrency: int,
    ) -> None:
        self._job = job
        self._source = Source(job)
        wanted = self._source.open if job.is_root else None
        self._function = None if fn is None else Function(job, fn, wanted=wanted)
        self._is_async_def = inspect.iscoroutinefunction(fn)
        self._items = items if job.is_root else None
        self._ordered = ordered
        self._concurrency = concurrency
        if ordered:
            job.scheduler.backlog.awaited = 0
        # Each task has a function by which any thread may cancel it.
        self._tasks: dict[asyncio.Task[None], Callable[[], object]] = {}
        self._finalizers: list[weakref.finalize[Any, Any]] = []
        self._has_begun = self._is_finished = self._has_left = False
        job.open(at_exit=self._leave_at_exit)

    def next(self) -> tuple[int, Any]:
        job = self._job
        try:
            if not self._has_begun:
                job.opening.wait()
                self._begin(None)
            while True:
                change, has_ended = job.changes.next, job.ended.outcome
                pair = self._take_result()
                if pair:
                    return pair
                if has_ended or self._is_finished:
                    break
                if not (self._function and self._function.run_one()):
                    change.wait()
                elif job.is_root and not job.runner.todo:  # Its loop's body may take long.
                    job.ask(job.runner.grants)
        except BaseException as error:
            self._fail(error)
            raise
        raise self._finish(StopIteration)

    async def next_async(self, iterator: object) -> tuple[int, Any]:
        """`iterator` is the user's own, which must live until this ends, or None in a loop.

        A cancellation ends a loop, and otherwise changes nothing.
        """
        job = self._job
        try:
            if not self._has_begun:
                await done_within(job.opening)
                self._begin(asyncio.get_running_loop())
            while True:
                change, has_ended = job.changes.next, job.ended.outcome
                pair = self._take_result()
                if pair:
                    return pair
                if has_ended or self._is_finished:
                    break
                await done_within(change)
            if not job.is_root:  # Each finishes the item in hand, which the runner no longer times.
                await self._wait_for_tasks(job.runner.item_timeout)
            self._cancel_tasks()
            await self._wait_for_tasks(LEAVE_WAIT)  # The program can then close its generator.
        except (asyncio.CancelledError, GeneratorExit):
            if iterator is None:  # The exception's traceback may keep the loop's iterator alive.
                self.leave()
            raise
        except BaseException as error:
            self._fail(error)
            raise
        raise self._finish(StopAsyncIteration)

    def cancel(self, index: int) -> bool:
        job = self._job
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(f"index must be an int, not {type(index).__name__}") from None
        if index < 0:
            raise ValueError(f"index must be 0 or more, not {index}")
        if not job.is_root:
            raise ValueError(
                f"only the root of {job.opening.request}, rank {job.terms.root}, can cancel an item"
            )
        job.channel.refuse_if_inherited()
        return not self._is_finished and self._source.cancel(index)

    def leave(self) -> None:
        """On the root this ends the job. Another rank leaves its items to the rest."""
        if not self._is_finished:
            self._has_left = True
            self._job.leave()
            self._release()

    def leave_without(self, iterator: object) -> None:
        """Leave once `iterator` has been dropped."""
        if not self._is_finished:
            finalizer = weakref.finalize(iterator, self.leave)
            self._finalizers.append(finalizer)
            finalizer.atexit = False

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._has_begun:
            return
        self._job.channel.refuse_if_inherited()
        items, self._items, self._has_begun = self._items, None, True
        if self._is_async_def and not loop:
            raise TypeError(NEEDS_ASYNC_FOR)
        assert self._job.opening.outcome
        if self._job.opening.outcome.failed or self._is_finished:
            return
        if loop and isinstance(items, AsyncIterable):
            reading = self._source.read_in_task(items)
            self._watch_task(reading.task, reading.cancel)
        elif isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
            raise TypeError("items is an async iterable; write `async for` to iterate the imap")
        elif items is not None:
            self._source.read_on_thread(items)
        if loop and self._function:
            for _ in range(self._concurrency):
                task = loop.create_task(self._function.run_all())
                self._watch_task(task, partial(call_on, loop, task.cancel))

    def _watch_task(self, task: "asyncio.Task[None]", cancel: Callable[[], object]) -> None:
        self._tasks[task] = cancel
        task.add_done_callback(self._on_task_done)

    def _cancel_tasks(self) -> None:
        for cancel in self._tasks.copy().values():
            cancel()

    async def _wait_for_tasks(self, limit: float) -> None:
        running = [task for task in self._tasks.copy() if not task.done()]
        if running:
            await asyncio.wait(running, timeout=limit)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            error = task.exception()
            if error is not None:
                self._job.stop(error)
        elif not self._is_finished and not self._job.ended.outcome:
            self._job.stop(RuntimeError("a task of imap's was cancelled, or items was"))

    def _take_result(self) -> tuple[int, Any] | None:
        job, source, backlog = self._job, self._source, self._job.scheduler.backlog
        while job.is_root and not self._is_finished:
            index = backlog.awaited if self._ordered else backlog.oldest()
            if index is None:
                return None
            result = backlog.take(index)
            if result is None and not source.is_closed(index):
                return None
            # The index has its result or has been cancelled, so its turn is over.
            if self._ordered:
                backlog.awaited = index + 1
            if backlog.is_full:
                job.post(job.scheduler.wake)
            # The closing fails if another thread has just cancelled the index.
            if result is not None and source.close(index):
                return index, job.value_or_error(job.load(index, result))
        return None

    def _finish(self, stop: type[Exception]) -> BaseException:
        """Return what to raise now that no result is left."""
        job, source = self._job, self._source
        if self._has_left:
            return ClosedError(
                f"{job.opening.request} has ended, since its loop was left or its group closed. To "
                "take results in several steps, call next() on it."
            )
        if self._is_finished:
            return stop()
        self._release()
        is_the_sources = source.problem and job.runner.problem == source.problem
        error = source.error if is_the_sources else job.error()
        job.own_error = source.error = None
        if isinstance(error, (StopIteration, StopAsyncIteration)):
            cause, error = error, RuntimeError(f"fn raised {type(error).__name__}")
            error.__cause__ = cause
        return stop() if error is None else error

    def _fail(self, error: BaseException) -> None:
        self._job.stop(error)
        self._release()

    def _release(self) -> None:
        self._is_finished = True
        while self._finalizers:  # Through an error's traceback they would keep themselves alive.
            self._finalizers.pop().detach()
        self._job.scheduler.backlog.take_all()  # Unlike `clear`, this is safe while results come.
        self._source.stop()
        self._cancel_tasks()
        self._tasks.clear()

    def _leave_at_exit(self) -> None:
        if not self._job.ended.outcome:
            self.leave()


class Stream(Generic[S]):
    """Yields `(index, result)`. Dropping it, or leaving a loop over it, leaves the job."""

    def __init__(self, streaming: Streaming, outer: "Stream[S] | None" = None) -> None:
        self._streaming = streaming
        self._outer = outer
        streaming.leave_without(self)

    def __iter__(self) -> "Stream[S]":
        # A loop gets an iterator of its own, so that `break` drops one even if a name holds this.
        return self if self._outer else Stream(self._streaming, self)

    __aiter__ = __iter__

    def __next__(self) -> tuple[int, S]:
        return self._streaming.next()

    def __anext__(self) -> Coroutine[Any, Any, tuple[int, S]]:
        return self._streaming.next_async(None if self._outer else self)

    def cancel(self, index: int) -> bool:
        """Give up on an item, so that nothing is yielded for it. Any thread of the root may call.

        The item does not start if it has not, and an `async def` is cancelled.

        Args:
            index: the item's, which need not have been read from `items` yet.

        Returns:
            Whether the index had yet to be yielded. It is False the second time.

        Raises:
            TypeError, ValueError: `index` is wrong, or this rank is not the root.
        """
        return self._streaming.cancel(index)
