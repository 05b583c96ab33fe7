"""A service is a coroutine on the I/O thread's loop. This starts one, and gives it ways to wait.

Ctrl-C never comes on that thread, and only one task runs there at a time. So a service's state
needs no care between two awaits. A service reads the time from `now`, and so the simulator can run
it on a loop of its own.

Who may touch what: any thread may call `start`. The rest is for the thread that runs the loop.
Another thread reaches a task through `waiting.on_io_thread`, as to notify a `Condition`.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from asyncobj._call.control import Control
from asyncobj._call.promise import Promise, call_on
from asyncobj._errors import AsyncObjError
from asyncobj._runtime.failures import clone, detach
from asyncobj._runtime.io_thread import is_io_thread

T = TypeVar("T")


def start(
    control: Control,
    name: str,
    main: Callable[[], Coroutine[Any, Any, object]],
    on_failure: Callable[[BaseException], object],
) -> None:
    """Run `main` as a task. If it raises, the I/O thread calls `on_failure` with the error.

    If the group closes first, the task is cancelled or never begins, and the error is
    `control.closed_error(name)`.
    """

    def fail_as_closed() -> None:
        on_failure(control.closed_error(name))

    async def run() -> None:
        try:
            await main()
        except AsyncObjError as error:  # Its text says all, and its frames are only the library's.
            on_failure(clone(error))
        except Exception as error:
            on_failure(detach(error))
        finally:
            control.closers.pop(fail_as_closed, None)

    def begin() -> None:
        control.closers[fail_as_closed] = fail_as_closed
        control.spawn(run())

    control.run(begin, fail_as_closed)


def now() -> float:
    return asyncio.get_running_loop().time()


def when_done(promise: Promise) -> "asyncio.Future[None]":
    """Return a future that is done once the promise is. Cancelling it leaves the promise alone.

    A promise's own ways to wait would spin, which the I/O thread must never do.
    """
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def on_done() -> None:
        if is_io_thread() and not loop.is_closed():
            _finish(done)
        else:
            call_on(loop, partial(_finish, done))

    promise.listen(on_done)
    return done


async def forever() -> None:
    """Wait to be cancelled."""
    await asyncio.get_running_loop().create_future()


class Condition:
    """Lets tasks wait until some state is as they need it. Whoever changes that calls `notify`."""

    def __init__(self) -> None:
        self._sleeps: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        sleeps, self._sleeps = self._sleeps, {}
        for sleep in sleeps:
            _finish(sleep)

    async def until(self, is_met: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait until `is_met` returns true or `timeout` has passed. Return whether it is met."""
        give_up_at = now() + timeout
        while not is_met():
            if now() >= give_up_at:
                return False
            await self._sleep(give_up_at)
        return True

    async def _sleep(self, give_up_at: float) -> None:
        loop = asyncio.get_running_loop()
        sleep: asyncio.Future[None] = loop.create_future()
        self._sleeps[sleep] = None
        timer = loop.call_at(give_up_at, _finish, sleep) if give_up_at < math.inf else None
        try:
            await sleep
        finally:
            self._sleeps.pop(sleep, None)
            if timer:
                timer.cancel()


async def run_all(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run coroutines side by side until all have ended. If one raises, the others are cancelled."""
    if coroutines:
        await _run_together(coroutines, asyncio.FIRST_EXCEPTION)


async def run_first(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Return or raise as the first of the coroutines to end does. The others are cancelled."""
    results = await _run_together(coroutines, asyncio.FIRST_COMPLETED)
    return results[0]


async def _run_together(coroutines: Sequence[Coroutine[Any, Any, T]], until: str) -> list[T]:
    """No task outlives this call, even if that is cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    # This has no `finally`, since a coroutine may not await while it is being garbage collected.
    try:
        await asyncio.wait(tasks, return_when=until)
    except asyncio.CancelledError:
        await _cancel(tasks)
        raise
    await _cancel(tasks)
    return [task.result() for task in tasks if not task.cancelled()]


async def _cancel(tasks: Sequence["asyncio.Task[T]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _finish(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
