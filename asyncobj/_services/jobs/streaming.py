"""The iterator of `Channel.imap`. It runs items, and on the root yields the results."""

import asyncio
import inspect
import weakref
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

from asyncobj._call.promise import call_on
from asyncobj._errors import ClosedError
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.messages import Problem
from asyncobj._services.jobs.running import NEEDS_ASYNC_FOR, Function
from asyncobj._services.jobs.source import Source
from asyncobj._services.mail import Arrived, size_of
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
        self._function = None if fn is None else Function(job, fn, None)
        self._is_async_def = inspect.iscoroutinefunction(fn)
        self._items = items if job.is_root else None
        self._source = Source(job)
        self._ordered = ordered
        self._concurrency = concurrency
        self._early: dict[int, Arrived | Problem] = {}  # The results that wait for their turn.
        self._next_index = 0
        self._tasks: list[asyncio.Task[None]] = []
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
                if pair := self._take_result():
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
                if pair := self._take_result():
                    return pair
                if has_ended or self._is_finished:
                    break
                await done_within(change)
            if self._tasks and not job.is_root:
                await asyncio.wait(self._tasks)  # Each finishes the item in hand.
        except (asyncio.CancelledError, GeneratorExit):
            if iterator is None:  # The exception's traceback may keep the loop's iterator alive.
                self.leave()
            raise
        except BaseException as error:
            self._fail(error)
            raise
        raise self._finish(StopAsyncIteration)

    def leave(self) -> None:
        """On the root this ends the job. Another rank leaves its items to the rest."""
        if not self._is_finished:
            self._has_left = True
            self._job.leave()
            self._release()

    def leave_without(self, iterator: object) -> None:
        """Leave once `iterator` has been dropped."""
        if not self._is_finished:
            self._finalizers.append(finalizer := weakref.finalize(iterator, self.leave))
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
            self._start_task(self._source.read_async(items))
        elif isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
            raise TypeError("items is an async iterable; write `async for` to iterate the imap")
        elif items is not None:
            self._source.read_on_thread(items)
        if loop and self._function:
            for _ in range(self._concurrency):
                self._start_task(self._function.run_all())

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled() and not self._is_finished:
            self._job.stop(RuntimeError("a task of imap's was cancelled, or fn or items was"))
        elif not task.cancelled() and (error := task.exception()):
            self._job.stop(error)

    def _take_result(self) -> tuple[int, Any] | None:
        job, scheduler, early = self._job, self._job.scheduler, self._early
        if self._is_finished:
            return None
        while scheduler.results and not (self._next_index in early if self._ordered else early):
            index, early[index] = scheduler.results.popleft()
        index = self._next_index if self._ordered else next(iter(early), -1)
        if index not in early:
            return None
        content = early.pop(index)
        self._next_index += 1
        self._source.on_yielded(index)
        scheduler.bytes_taken += size_of(content)
        if scheduler.is_full:
            job.post(scheduler.deal)
        return index, job.value_of(index, content)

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
        is_the_sources = job.runner.ending and job.runner.ending.problem == source.problem
        error = (source.error if is_the_sources else None) or job.error()
        job.own_error = source.error = None
        if isinstance(error, (StopIteration, StopAsyncIteration)):
            cause, error = error, RuntimeError(f"fn raised {type(error).__name__}")
            error.__cause__ = cause
        return error or stop()

    def _fail(self, error: BaseException) -> None:
        self._job.stop(error)
        self._release()

    def _release(self) -> None:
        self._is_finished = True
        while self._finalizers:  # Through an error's traceback they would keep themselves alive.
            self._finalizers.pop().detach()
        self._early.clear()
        self._job.scheduler.results.clear()
        while self._tasks:
            task = self._tasks.pop()
            call_on(task.get_loop(), task.cancel)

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
