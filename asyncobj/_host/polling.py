"""When the I/O thread reads the logs: at each writer's wakeup, or else by the clock.

While waiters finish their own calls, each wakeup would only take the GIL from them. So for as long
as they keep looking, the I/O thread ignores wakeups and comes by a timer. A caller or a waiter that
leaves work to it says so, which ends that at once.

Who may touch what: any thread may call `wake`, `stop_and_wake` and `may_be_on`, read `is_on` and
write `last_look`. The rest is for the I/O thread.
"""

import asyncio
import math
import time
from collections.abc import Callable

from asyncobj._compat.system import EventWatch
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._runtime.io_thread import IoThread

POLL_EVERY = 0.01


class Polling:
    def __init__(self, io: IoThread, do_work: Callable[[], None]) -> None:
        """`do_work` must call `update`, take the submitted calls, and read the writers' logs."""
        self.is_on = False
        self.is_allowed = True
        self.last_look = -math.inf
        self._io = io
        self._do_work = do_work
        self._wakeups: EventWatch | None = None
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        """Make the I/O thread come now."""
        self._io.post(self._do_work)

    def stop_and_wake(self) -> None:
        """Make the I/O thread come now, and from then on at each wakeup."""
        self.last_look = -math.inf
        self.wake()

    def may_be_on(self) -> bool:
        return self.is_allowed and (self.is_on or self.last_look > -math.inf)

    def watch(self, wakeup: SharedFile, peer: int) -> None:
        if not self._wakeups:
            self._wakeups = EventWatch()
            self._follow_wakeups()
        self._wakeups.add(wakeup.descriptor, peer)

    def take_writers(self) -> set[int]:
        """Return the peers that have written since the last time, whether or not polling is on.

        A caller that is interrupted between a frame and its wakeup leaves both to its engine. If it
        dies there, the end of its link makes this rank read its logs.
        """
        return self._wakeups.take() if self._wakeups else set()

    def update(self) -> None:
        was_on = self.is_on
        self.is_on = self.is_allowed and time.monotonic() < self.last_look + POLL_EVERY
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.is_on:
            self._timer = self._io.loop.call_later(POLL_EVERY, self._io.run, self._do_work)
        if self.is_on != was_on:
            self._follow_wakeups()

    def close(self) -> None:
        if self._wakeups:
            self._io.loop.remove_reader(self._wakeups.fileno())
            self._wakeups.close()
        self._wakeups, self.is_allowed = None, False
        self.update()

    def _follow_wakeups(self) -> None:
        if self._wakeups and self.is_on:
            self._io.loop.remove_reader(self._wakeups.fileno())
        elif self._wakeups:
            self._io.loop.add_reader(self._wakeups.fileno(), self._io.run, self._do_work)
