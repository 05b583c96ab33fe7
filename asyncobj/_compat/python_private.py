"""The one private name of the interpreter's that the library reads. It has a test."""

import importlib
from typing import Any

_bootstrap: Any = importlib._bootstrap


def is_importing(thread_id: int) -> bool:
    """Return whether a thread is inside an import, and so holds that module's lock.

    The public way is to look at the thread's stack, by `sys._current_frames`. On some releases of
    Python 3.11 that freezes the process if a garbage collection starts inside it.
    """
    locks = [reference() for reference in _bootstrap._module_locks.copy().values()]
    return any(lock is not None and lock.owner == thread_id for lock in locks)
