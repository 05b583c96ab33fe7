"""When the I/O thread reads the logs: at each peer's wakeup, or else by the clock.

While callers write and read the logs themselves, each wakeup would only take the GIL from them. So
for as long as waiters keep looking ahead, the I/O thread ignores wakeups and comes by a timer. A
caller that leaves work to it says so, which ends that at once.
"""

import asyncio
import math
import time
from collections.abc import Callable

from asyncobj._compat.system import Wakeup
from asyncobj._runtime.io_thread import IoThread

POLL_EVERY = 0.01


class Polling:
    def __init__(self, io: IoThread, do_work: Callable[[], None]) -> None:
        """`do_work` takes the submitted calls and reads the logs. It must call `update` first."""
        self.is_on = False
        self.last_look = -math.inf  # Waiters write this.
        self._io = io
        self._do_work = do_work
        self._wakeup: Wakeup | None = None
        self._timer: asyncio.TimerHandle | None = None

    def may_be_on(self) -> bool:
        return self.is_on or self.last_look > -math.inf

    def wake(self) -> None:
        """Make the I/O thread come now. Any thread may call this and `stop`."""
        self._io.post(self._do_work)

    def stop(self) -> None:
        self.last_look = -math.inf
        self.wake()

    def wakeup(self) -> Wakeup:
        """Return what local peers set after they have written to a log."""
        if not self._wakeup:
            self._wakeup = Wakeup()
            self._watch_wakeup()
        return self._wakeup

    def update(self) -> None:
        was_on, self.is_on = self.is_on, time.monotonic() < self.last_look + POLL_EVERY
        if self._timer:
            self._timer.cancel()
        if self.is_on:
            self._timer = self._io.loop.call_later(POLL_EVERY, self._io.run, self._do_work)
        if self.is_on != was_on:
            self._watch_wakeup()

    def close(self) -> None:
        if self._wakeup:
            self._io.loop.remove_reader(self._wakeup.fileno())
        self._wakeup, self.last_look = None, -math.inf
        self.update()

    def _watch_wakeup(self) -> None:
        if self._wakeup and self.is_on:
            self._io.loop.remove_reader(self._wakeup.fileno())
        elif self._wakeup:
            self._io.loop.add_reader(self._wakeup.fileno(), self._io.run, self._on_wakeup)

    def _on_wakeup(self) -> None:
        self.wakeup().clear()
        self._do_work()
