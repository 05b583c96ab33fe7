"""One call of the user's function, which the runner can locate and stop while it is under way.

Who may touch what: the thread that makes the call constructs it and owns its task. The I/O thread
calls `stop` and `where`.
"""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable

from asyncobj._call.promise import Promise, call_on
from asyncobj._runtime.snapshot import Stack, all_stacks, waiting_stack
from asyncobj._runtime.threads import describe_user_frames
from asyncobj._services import tasks
from asyncobj._services.jobs.messages import Batch

_LOOP_ANSWER_TIME = 0.1  # A loop that takes longer is blocked, and its thread's stack shows where.


class Call:
    __slots__ = ("_task", "_thread", "indices", "is_stopped", "started", "waiting")

    def __init__(self, indices: Batch, waiting: deque[int]) -> None:
        self.indices = indices
        self.waiting = waiting
        self.started = time.monotonic()
        self.is_stopped = False
        self._thread = threading.get_ident()
        self._task: asyncio.Task[object] | None = None

    async def run_as_task(self, awaitable: Awaitable[object]) -> "asyncio.Task[object]":
        """Await what the function has returned, and return the finished task.

        With a task of its own, a `CancelledError` out of the function cannot be taken for a
        cancellation of the task that called it.
        """
        coroutine = awaitable if inspect.iscoroutine(awaitable) else _await(awaitable)
        self._task = task = asyncio.create_task(coroutine)
        if self.is_stopped:  # `stop` sets this and then looks for the task.
            task.cancel()
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task

    def stop(self) -> None:
        if self.is_stopped:  # A second cancellation would cut the function's clean-up short.
            return
        self.is_stopped = True
        task = self._task
        if task:
            call_on(task.get_loop(), task.cancel)

    async def where(self) -> str:
        task, answer = self._task, Promise()
        if task:  # Only its own thread can read a coroutine's frames safely.
            call_on(task.get_loop(), lambda: answer.succeed(_describe(waiting_stack(task))))
            await asyncio.wait([tasks.when_done(answer)], timeout=_LOOP_ANSWER_TIME)
        if answer.outcome:
            return str(answer.outcome.value)
        return _describe(all_stacks().get(self._thread, []))


async def _await(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _describe(stack: Stack) -> str:
    return describe_user_frames(stack).rstrip() or "  (it had no Python frame)"
