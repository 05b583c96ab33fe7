"""Runs the user's function on the items that a job has been granted, for `map` and `imap`."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

from asyncobj._call.session import Session
from asyncobj._services.jobs.job import Job, add_note
from asyncobj._services.mail import Arrived
from asyncobj._services.waiting import done_within

NEEDS_ASYNC_FOR = (
    "fn is an `async def`, which needs an event loop; write "
    "`async for index, result in channel.imap(fn, items)`"
)
_LOOP_TIME = 0.002  # How long a task may run items before it lets the loop's other tasks run.

# The channels whose functions are running in this thread or task.
_running: contextvars.ContextVar[tuple[tuple[Session, str], ...]] = contextvars.ContextVar(
    "running", default=()
)


def is_inside_function() -> bool:
    return bool(_running.get())


def refuse_nesting(session: Session, channel_name: str, name: str) -> None:
    if (session, channel_name) in _running.get() and session.size > 1:
        raise RuntimeError(
            f"{name} was called inside the fn of a map or imap on the same channel. Every rank "
            f"must make the same {name}, but each runs fn on other items. Use a plain loop there."
        )


class Function:
    """`items` is None if they travel."""

    def __init__(self, job: Job, fn: Callable[[Any], Any], items: Sequence[Any] | None) -> None:
        self.error: Exception | None = None  # What has made it stop the job.
        self._job = job
        self._fn = fn
        self._items = items
        self._place = job.opening.session, job.opening.request.context.name

    def run_one(self) -> bool:
        """Run the next item, or else ask for some. Return whether there was one."""
        if not (taken := self._take()):
            return False
        outer = _running.get()
        try:
            _running.set((*outer, self._place))
            self._run(*taken)
            _running.set(outer)
        except BaseException:  # Unlike `finally`, this also covers Ctrl-C at the line above.
            _running.set(outer)
            raise
        return True

    async def run_all(self) -> None:
        """Run items until the job ends. Several tasks may do so at once."""
        job, pause_at = self._job, 0.0
        _running.set((*_running.get(), self._place))
        while (change := job.changes.next) and not job.ended.outcome:
            if not (taken := self._take()):
                await done_within(change)
                continue
            try:
                if inspect.isawaitable(result := self._call(*taken)):
                    result = await result
            except Exception as error:
                self._on_error(taken[0], error)
            else:
                self._on_result(taken[0], result)
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _LOOP_TIME

    def _take(self) -> tuple[int, Arrived | None] | None:
        job = self._job
        if job.own_error:
            return None
        grants_seen = job.runner.grants
        try:
            return job.runner.todo.popleft()
        except IndexError:
            job.ask(grants_seen)
            return None

    def _run(self, index: int, item: Arrived | None) -> None:
        try:
            result = self._call(index, item)
        except Exception as error:
            return self._on_error(index, error)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(NEEDS_ASYNC_FOR)
        self._on_result(index, result)

    def _call(self, index: int, item: Arrived | None) -> Any:
        if item is not None:
            return self._fn(self._job.coder.decode(item))
        assert self._items is not None
        return self._fn(self._items[index])

    def _on_result(self, index: int, result: object) -> None:
        # It is pickled at once, since the function may change it when it runs the next item.
        try:
            encoded = self._job.coder.encode(result)
        except Exception as error:
            return self._on_error(index, error)
        self._job.runner.done.append((index, encoded, False))

    def _on_error(self, index: int, error: Exception) -> None:
        job, context = self._job, f"Item {index} failed:\n"
        if job.terms.return_exceptions:
            text = job.problem(error, context).text
            job.runner.done.append((index, text.encode(errors="backslashreplace"), True))
        else:
            self.error = error
            job.stop(error, context)
            add_note(error, context)
