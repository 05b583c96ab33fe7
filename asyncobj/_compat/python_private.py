"""The private names of the interpreter's that the library uses. Each has a test."""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

_bootstrap: Any = importlib._bootstrap


def is_importing(thread_id: int) -> bool:
    """Return whether a thread is inside an import, and so holds that module's lock.

    The public way is to look at the thread's stack, by `sys._current_frames`. On some releases of
    Python 3.11 that freezes the process if a garbage collection starts inside it.
    """
    locks = [reference() for reference in _bootstrap._module_locks.copy().values()]
    return any(lock is not None and lock.owner == thread_id for lock in locks)


@contextlib.contextmanager
def as_current_task(task: "asyncio.Task[Any]") -> Iterator[None]:
    """Make a waiting task of the running loop the current one, for a block that does not await.

    asyncio documents these two functions for other implementations of tasks.
    """
    loop, outer = task.get_loop(), asyncio.current_task()
    if outer:
        asyncio._leave_task(loop, outer)
    asyncio._enter_task(loop, task)
    try:
        yield
    finally:
        asyncio._leave_task(loop, task)
        if outer:
            asyncio._enter_task(loop, outer)


def mark_as_awaited(awaited: object, is_marked: bool) -> None:
    """Set the mark with which `await` gives a future to its task. Anything else needs none.

    A task refuses a future without the mark, and another `await` refuses a future with it.
    """
    if asyncio.isfuture(awaited):
        awaited._asyncio_future_blocking = is_marked
