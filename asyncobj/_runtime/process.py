"""The one owner of process-wide state, with the library's only fork hook and only exit hook.

State that the whole process shares is an instance of some class, reached through `shared`. A forked
child starts with none, so no lock, thread or socket of its parent's is ever used there.
"""

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from asyncobj._compat import system

T = TypeVar("T")

logger = logging.getLogger("asyncobj")

pid = os.getpid()
# What a forked child inherited stays alive, since tearing it down would also change the parent's.
inherited: list[object] = []

_instances: dict[type, Any] = {}
_exit_routines: list[Callable[[bool], None]] = []


class _ThisThread(threading.local):
    is_the_librarys = False  # Whether it is the I/O thread or a worker.


this_thread = _ThisThread()


def shared(cls: type[T]) -> T:
    """Return this process's instance. Two threads may both construct one, so that must be inert.

    In a forked child, the parent's instance gets a call to `after_fork`, if it has that method.
    """
    instance: T = _instances.get(cls) or _instances.setdefault(cls, cls())
    return instance


def on_exit(routine: Callable[[bool], None]) -> None:
    """Run `routine` at exit, telling it whether an uncaught exception is the cause."""
    _exit_routines.append(routine)


def require_gil() -> None:
    """Refuse to run without the GIL, which the library's threads rely on for right results.

    Importing an extension can turn the GIL on, so this is checked at a call and not at import.
    """
    if hasattr(sys, "_is_gil_enabled") and not sys._is_gil_enabled():
        raise RuntimeError(
            "asyncobj needs the GIL, and this Python is running without it; set PYTHON_GIL=1 in "
            "the environment, or start Python with -X gil=1"
        )


class ChildExit:
    """Children that multiprocessing forks leave through os._exit, which skips atexit."""

    def __init__(self) -> None:
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _exit, exitpriority=0)


def _exit() -> None:
    # A multiprocessing child runs this while its exception is still on the way up.
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for routine in _exit_routines:
        routine(has_failed)


def _after_fork() -> None:
    global pid
    pid = os.getpid()
    parents = list(_instances.values())
    _instances.clear()
    inherited.extend(parents)
    if dist.is_available() and dist.group.WORLD is not None:
        inherited.append(dist.group.WORLD)
    for instance in parents:
        if hasattr(instance, "after_fork"):
            instance.after_fork()


atexit.register(_exit)
system.after_fork(_after_fork)
