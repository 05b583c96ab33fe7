"""How the program's threads pass events to a service on the I/O thread, and wait for it.

Who may touch what: only the I/O thread calls `Changes.announce`. The rest is for any thread.
"""

import contextlib
import math
from collections.abc import Callable, Generator
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from asyncobj._call.promise import Promise
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared

T = TypeVar("T")


class NothingYet(Exception):
    """An attempt has found its queue empty, and is to be repeated after the next change."""


class Changes:
    """A waiter reads `next` before it looks at a service's state, so it misses no change."""

    def __init__(self) -> None:
        self.next = Promise()

    def announce(self) -> None:
        change, self.next = self.next, Promise()
        change.succeed()

    def take(self, attempt: Callable[[], T], timeout: float, late: Callable[[], Promise]) -> T:
        """If nothing changes for `timeout`, raise the error with which `late()` fails."""
        while True:
            change = self.next
            try:
                return attempt()
            except NothingYet:
                pass
            if not change.wait(timeout):
                failing = late()
                failing.wait()
                failing.read()

    async def take_async(
        self, attempt: Callable[[], T], timeout: float, late: Callable[[], Promise]
    ) -> T:
        while True:
            change = self.next
            try:
                return attempt()
            except NothingYet:
                pass
            if not await done_within(change, timeout):
                failing = late()
                await done_within(failing)
                failing.read()


def on_io_thread(event: Callable[[], object]) -> None:
    """Run an event where Ctrl-C cannot come, and where no other event runs at the same time."""
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread during exit.
        shared(IoThread).post(partial(event))  # Equal events in a row would run only once.


@coroutine
def done_within(promise: Promise, limit: float = math.inf) -> Generator[Any, None, bool]:
    return (yield from promise.wait_async(limit))
