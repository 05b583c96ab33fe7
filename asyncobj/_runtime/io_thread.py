"""The one thread that owns every engine and socket of the process. It runs while it has users.

Other threads only queue events for it. So Ctrl-C cannot leave its state half changed, and a call's
place in the queue is its place in the order.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from asyncobj._compat.system import Wakeup
from asyncobj._runtime import shortage
from asyncobj._runtime.process import logger, this_thread

Event = Callable[[], object]

RETRY_AFTER = 0.1  # How soon to try again what has failed in a shortage.

_NAME = "asyncobj-io"


class User(Protocol):
    def crash(self, error: BaseException) -> None:
        """This thread cannot do its work, so the calls that wait on it must not be left hanging."""


class IoThread:
    """Other threads may call `post`, `retry_if_running` and `join`, and add to `users`."""

    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self.users: set[User] = set()
        self.unflushed: dict[Event, None] = {}  # What to call once the current events are handled.
        self._inbox: deque[Event] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._wakeup: Wakeup | None = None
        self._running = threading.Lock()

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        wakeup = self._wakeup
        if wakeup:
            wakeup.set()
        else:
            shortage.wait_out(self._start)

    def retry_if_running(self, event: Event) -> None:
        """Handle an event after the pause that a shortage is given, but start no thread for it."""
        wakeup = self._wakeup
        if wakeup:
            self._inbox.append(lambda: self.loop.call_later(RETRY_AFTER, self.run, event))
            wakeup.set()

    def join(self, timeout: float) -> None:
        """Wait for the thread to end, if it has no users left."""
        for thread in threading.enumerate():
            if thread.name == _NAME and thread.is_alive() and not self.users:
                thread.join(timeout)

    def run(self, event: Callable[..., object], *args: object) -> None:
        """Handle an event and then all that follows from it, so that a burst shares its writes."""
        try:
            event(*args)
            while self.unflushed:
                flush = next(iter(self.unflushed))
                del self.unflushed[flush]
                flush()
        except Exception as error:
            self.report(error)

    def report(self, error: Exception) -> None:
        logger.error("an internal error on the I/O thread", exc_info=error)
        self._crash(error)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def leave(self, user: User) -> None:
        self.users.discard(user)
        self.post(lambda: None)

    def _start(self) -> None:
        threading.Thread(target=self._run, name=_NAME, daemon=True).start()

    def _run(self) -> None:
        this_thread.is_the_librarys = True
        # A post that finds no wakeup starts a thread, which ends if this one still has the lock.
        # So this one must look at the inbox again after releasing it.
        while self._inbox and self._running.acquire(blocking=False):
            try:
                self._serve()
            except OSError as error:
                self._crash(error)
                time.sleep(RETRY_AFTER)
            finally:
                self._wakeup = None
                self._running.release()

    def _crash(self, error: BaseException) -> None:
        for user in self.users.copy():
            user.crash(error)

    def _serve(self) -> None:
        wakeup = Wakeup()
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_debug(False)
        self._wakeup = wakeup
        self.loop.add_reader(wakeup.fileno(), self.run, self._drain, wakeup)
        wakeup.set()
        self.loop.run_forever()
        self.loop.close()

    def _drain(self, wakeup: Wakeup) -> None:
        wakeup.clear()
        try:
            event = None
            for _ in range(len(self._inbox)):
                # Equal events in a row stand for one, since all were queued before the first ran.
                previous, event = event, self._inbox.popleft()
                if event != previous:
                    event()
        except BaseException:
            wakeup.set()  # The events after the one that raised are still to be handled.
            raise
        if not self.users:
            self._wakeup = None
            self.loop.stop()


def is_io_thread() -> bool:
    return threading.current_thread().name == _NAME
