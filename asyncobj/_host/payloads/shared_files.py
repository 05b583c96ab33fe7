"""Files in memory, through which the ranks of one machine pass payloads.

The sender writes a payload once, and each receiver reads it from a descriptor that came over their
link. That needs no special rights and no room in /dev/shm, and the kernel frees a file with the
last process that holds it. Fresh pages cost more than the copy, so files are kept a while for
reuse.

Who may touch what: any thread may call `write`. The other functions are for the I/O thread.
"""

import asyncio
import contextlib
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

from asyncobj._compat import system
from asyncobj._runtime.process import shared

MIN_BYTES = 2**16  # Below this, a socket is quicker.
_MAX_FILES = 32  # Descriptors belong to the user, so many calls in flight must not use them up.
_KEEP_FOR = 2.0


class SharedFile:
    """Owns a descriptor, which closes with the last reference."""

    size_class = 0
    borrowers = 0  # How many ranks may still read it after its transfers have ended.
    is_due = False  # Whether it is to be reused once they have finished.

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False


class _Files:
    def __init__(self) -> None:
        self.made: weakref.WeakSet[SharedFile] = weakref.WeakSet()
        self.free: defaultdict[int, deque[SharedFile]] = defaultdict(deque)
        self.expiry: asyncio.TimerHandle | None = None

    def after_fork(self) -> None:
        for file in list(self.made):
            file.close()


def write(views: Sequence[memoryview], may_exceed_limit: bool = False) -> SharedFile | None:
    """Return a file that begins with these bytes, or None if none can be had."""
    pool, nbytes = shared(_Files), sum(map(len, views))
    try:
        file = _take_file(pool, nbytes.bit_length(), may_exceed_limit)
        if file:
            system.grow_memory_file(file.descriptor, nbytes)
            system.write_file(file.descriptor, views, 0)
    except OSError:
        return None
    return file


def _take_file(pool: _Files, size_class: int, may_exceed_limit: bool) -> SharedFile | None:
    with contextlib.suppress(IndexError):  # Checking first would race with other threads.
        return pool.free[size_class].pop()
    if len(pool.made) >= _MAX_FILES:
        pool.free.clear()
    if len(pool.made) >= _MAX_FILES and not may_exceed_limit:
        return None
    file = SharedFile(system.create_memory_file())
    file.size_class = size_class
    pool.made.add(file)
    return file


def recycle(file: SharedFile) -> None:
    """Keep a file that is sent to no more ranks."""
    file.is_due = bool(file.borrowers)
    if file.is_due:
        return
    pool = shared(_Files)
    pool.free[file.size_class].append(file)
    if pool.expiry is None:
        pool.expiry = asyncio.get_running_loop().call_later(_KEEP_FOR, free_all)


def give_back(file: SharedFile) -> None:
    file.borrowers -= 1
    if file.is_due:
        recycle(file)


def free_all() -> None:
    pool = shared(_Files)
    pool.free.clear()
    if pool.expiry:
        pool.expiry.cancel()
        pool.expiry = None
