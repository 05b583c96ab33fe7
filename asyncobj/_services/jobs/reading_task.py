"""The task that reads an async iterable of items.

It runs its coroutine a step at a time itself, for two reasons. Torch's modes belong to the thread,
so they must be set for each step and put back for the loop's other tasks. And asyncio delivers a
cancellation only on a later turn of the loop, while `break` gives the library no chance to wait for
that. A generator with a read under way would refuse the `aclose()` that follows the `break`.

Who may touch what: any thread may call `cancel`. The rest is for the thread that runs the loop.
"""

import asyncio
import contextlib
import contextvars
import inspect
import types
from collections.abc import Coroutine, Generator
from typing import Any

from asyncobj._call.promise import call_on
from asyncobj._compat import python_private
from asyncobj._services.jobs.modes import Modes


class ReadingTask:
    def __init__(self, coroutine: Coroutine[Any, Any, None], modes: Modes) -> None:
        self._coroutine = coroutine
        self._modes = modes
        self._context = contextvars.copy_context()
        self._awaited: object = None  # What the last step has asked to wait for.
        self._is_cancelled = False
        self._is_ahead = False  # Whether `cancel` has taken the step that the task will wake for.
        self.task = asyncio.create_task(self._main())

    def cancel(self) -> None:
        """On the loop's thread, this at once takes the step that the loop's next turn would."""
        if self._is_cancelled or self.task.done():
            return
        if not self._can_step_here():
            call_on(self.task.get_loop(), self.cancel)
            return
        self._is_cancelled = True
        self.task.cancel()
        if asyncio.isfuture(self._awaited) and not self._awaited.done():
            return  # It awaits other tasks, whose clean-up must come before the generator's.
        self._is_ahead = True
        # The generator's clean-up may look up its task, as `asyncio.timeout` does to cancel it.
        with python_private.as_current_task(self.task), contextlib.suppress(asyncio.CancelledError):
            self._step(asyncio.CancelledError())

    def _can_step_here(self) -> bool:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return False
        # A finalizer may call `cancel` in the midst of a step.
        return loop is self.task.get_loop() and asyncio.current_task() is not self.task

    async def _main(self) -> None:
        await self._step_to_end()

    @types.coroutine
    def _step_to_end(self) -> Generator[object, None, None]:
        self._step(None)
        while inspect.getcoroutinestate(self._coroutine) != inspect.CORO_CLOSED:
            error = None
            python_private.mark_as_awaited(self._awaited, True)
            try:
                yield self._awaited
            except BaseException as thrown:
                error = thrown
            if self._is_ahead:
                self._is_ahead = False
            else:
                self._step(error)

    def _step(self, error: BaseException | None) -> None:
        with self._modes.applied(), contextlib.suppress(StopIteration):
            if error is None:
                self._awaited = self._context.run(self._coroutine.send, None)
            else:
                self._awaited = self._context.run(self._coroutine.throw, error)
        # After a step that `cancel` has taken, other tasks run before this one gets the future.
        python_private.mark_as_awaited(self._awaited, False)
