"""Runs the user's function on the items that a job has been granted, for `map` and `imap`.

Who may touch what: one thread at a time uses a `Function`, which may be from several tasks.
"""

import asyncio
import contextvars
import inspect
import time
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from asyncobj._atomic import drain
from asyncobj._call.session import Session
from asyncobj._services.jobs import problems
from asyncobj._services.jobs.calls import Call
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.messages import Batch
from asyncobj._services.records import size_of
from asyncobj._services.waiting import done_within

NEEDS_ASYNC_FOR = (
    "fn is an `async def`, which needs an event loop; write "
    "`async for index, result in channel.imap(fn, items)`"
)
_LOOP_TIME = 0.002  # How long a task may run items before it lets the loop's other tasks run.
_FAILURES = (Exception, asyncio.CancelledError)  # Anything else, such as Ctrl-C, ends the job.
_NOT_RESULTS = (str, bytes, Mapping, Set)  # These have a length, but no result for each item.
_GONE = object()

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
    """The user's `fn` on one rank. It takes batches from the runner, and gives it the results."""

    def __init__(
        self,
        job: Job,
        fn: Callable[[Any], Any],
        items: Sequence[Any] | None = None,
        wanted: Container[int] | None = None,
    ) -> None:
        """`items` is None if they travel.

        The root of an imap gives the indices that are still `wanted`. An item that it has just
        cancelled then does not start there, although its runner has yet to hear of that.
        """
        self.error: BaseException | None = None  # What has made it stop the job.
        self._job = job
        self._runner = job.runner
        self._fn = fn
        self._items = items
        self._wanted = wanted
        self._first_idle = asyncio.Lock()
        self._takes_lists = job.terms.batch_size is not None
        self._place = job.opening.session, job.opening.request.context.name

    def run_one(self) -> bool:
        """Run the next batch, or else ask for some. Return whether there was one."""
        batch = self._take()
        if batch is None:
            return False
        outer = _running.get()
        try:
            _running.set((*outer, self._place))
            if not self._call(Call(batch, deque())):
                waiting = deque(batch)
                for index in drain(waiting):
                    self._call(Call([index], waiting))
                    self._job.post(self._runner.report)
            _running.set(outer)
        except BaseException:  # Unlike `finally`, this also covers Ctrl-C at the line above.
            _running.set(outer)
            raise
        return True

    async def run_all(self) -> None:
        """Run batches until the job ends. Several tasks may do so at once."""
        job, pause_at = self._job, 0.0
        _running.set((*_running.get(), self._place))
        while not job.ended.outcome:
            batch = self._take() or await self._wait_for_batch()
            if batch is None:
                return
            if not await self._call_async(Call(batch, deque())):
                waiting = deque(batch)
                for index in drain(waiting):
                    await self._call_async(Call([index], waiting))
                    job.post(self._runner.report)
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _LOOP_TIME

    async def _wait_for_batch(self) -> Batch | None:
        """Return None once the job has ended."""
        async with self._first_idle:  # Otherwise every change would wake all the idle tasks.
            while True:
                change = self._job.changes.next
                if self._job.ended.outcome:
                    return None
                batch = self._take()
                if batch:
                    return batch
                await done_within(change)

    def _take(self) -> Batch | None:
        runner = self._runner
        if self._job.own_error is not None:
            return None
        grants_seen = runner.grants
        if not runner.is_out_of_room():
            try:
                return runner.todo.popleft()
            except IndexError:
                pass
        self._job.ask(grants_seen)
        return None

    def _call(self, call: Call) -> bool:
        """Call the function once. Return False if the items are to be run again singly."""
        try:
            returned = self._begin(call)
        except _FAILURES as error:
            return self._on_error(call, error)
        if inspect.iscoroutine(returned):
            returned.close()
            raise TypeError(NEEDS_ASYNC_FOR)
        return self._on_return(call, returned)

    async def _call_async(self, call: Call) -> bool:
        try:
            returned = self._begin(call)
        except _FAILURES as error:
            return self._on_error(call, error)
        if inspect.isawaitable(returned):
            task = await call.run_as_task(returned)  # Only a cancellation of this task raises here.
            # Raising this here would make a cycle through the task. The tensors in a failed batch's
            # frames would then stay in memory while its items run again.
            failure = None if task.cancelled() else task.exception()
            if isinstance(failure, Exception):
                return self._on_error(call, failure)
            try:
                returned = task.result()
            except asyncio.CancelledError as error:
                return self._on_error(call, error)
        return self._on_return(call, returned)

    def _begin(self, call: Call) -> object:
        """Load the items that are still to be run, and call the function if there are any."""
        self._runner.calls.add(call)  # This comes first, so that a cancellation is not missed.
        indices: list[int] = []
        arrived: list[Any] = []
        for index in call.indices:
            item = self._runner.held.get(index, _GONE)
            if item is not _GONE and (self._wanted is None or index in self._wanted):
                indices.append(index)
                arrived.append(item)
        if not indices or self._job.own_error is not None:
            call.is_stopped = True
            return None
        call.indices = indices
        if not self._takes_lists:
            return self._fn(self._load(indices[0], arrived[0]))
        if len(indices) > 1:
            arrived = [_Copied(item) if hasattr(item, "segments") else item for item in arrived]
        return self._fn(list(map(self._load, indices, arrived)))

    def _load(self, index: int, arrived: Any) -> object:
        if self._items is None:
            return self._job.coder.decode(arrived)
        return self._items[index]

    def _on_return(self, call: Call, returned: object) -> bool:
        self._runner.calls.discard(call)
        if call.is_stopped:
            return True
        if not self._takes_lists:
            self._add_result(call.indices[0], returned)
            return True
        try:
            results = _as_results(returned, len(call.indices))
        except Exception as error:
            return self._on_error(call, error)
        for index, result in zip(call.indices, results, strict=True):
            self._add_result(index, result)
        return True

    def _on_error(self, call: Call, error: BaseException) -> bool:
        self._runner.calls.discard(call)
        if call.is_stopped:
            return True
        if len(call.indices) > 1:
            return False
        self._fail(call.indices[0], error)
        return True

    def _add_result(self, index: int, result: object) -> None:
        # It is pickled at once, since the function may change it when it runs the next item.
        try:
            encoded = self._job.coder.encode(result)
        except Exception as error:
            self._fail(index, error)
            return
        self._runner.bytes_made += size_of(encoded)
        self._runner.done.append((index, encoded))

    def _fail(self, index: int, error: BaseException) -> None:
        job, what = self._job, f"Item {index} failed"
        problem = job.problem(error, what, index)
        if job.terms.return_exceptions:
            self._runner.bytes_made += problem.nbytes
            self._runner.done.append((index, problem))
            return
        if self.error is not None or (self._wanted is not None and index not in self._wanted):
            return
        if isinstance(error, asyncio.CancelledError):  # The program has not been cancelled.
            error = job.error_for(problem)
        else:
            problems.annotate(error, what, index)
        self.error = error
        job.stop(error, problem)


class _Copied:
    """A large item that can be loaded again, even if the function changes it in place and fails.

    The loader makes tensors of the very memory that a transport has allocated, but copies a view.
    """

    def __init__(self, payload: Any) -> None:
        self._payload = payload

    def segments(self) -> list[memoryview]:
        return [np.frombuffer(segment, np.uint8).data for segment in self._payload.segments()]


def _as_results(returned: Any, count: int) -> list[object]:
    is_table = hasattr(returned, "columns")  # Iterating a data frame gives its columns.
    if is_table or not isinstance(returned, Sized) or isinstance(returned, _NOT_RESULTS):
        raise TypeError(
            f"with batch_size, fn must return a sequence with one result for each item, and not "
            f"a {type(returned).__name__}"
        )
    results = list(returned)  # type: ignore[call-overload]
    if len(results) != count:
        raise ValueError(f"fn returned {len(results)} results for a batch of {count}")
    return results  # type: ignore[no-any-return]
