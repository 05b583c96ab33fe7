"""Pauses rank 0 at each line of the library in turn, while another rank and other threads act.

Each round has one event, such as a message, a result or the loss of a rank. Rank 1 causes it when
rank 0 is paused, and rank 0 goes on only after its own library threads have had it.
"""

import contextlib
import threading
import time

from asyncobj import AsyncObjError, Channel
from tests.support.interrupts import each_line
from tests.support.ranks import post, until

# A call that blocks before its line is reached gets the event after this long.
_BLOCKED_AFTER = 0.02
# Workers that follow the I/O thread, as for unpickling, get this long before the pause ends.
_WORKERS_TIME = 0.002


class Round:
    def __init__(self, number, at_line):
        self.number, self._at_line = number, at_line
        self.after_event = lambda: None  # Rank 0 calls this at the end of its pause.
        self._has_fired, self._fired = threading.Lock(), threading.Event()
        at_line.action = self._pause

    @property
    def where(self):
        return self._at_line.where

    @contextlib.contextmanager
    def paused(self):
        """For rank 0. The event has happened by the end of the block, at whatever line."""
        timer = threading.Timer(_BLOCKED_AFTER, self._fire)
        timer.start()
        try:
            with self._at_line:
                yield
        finally:
            timer.cancel()
            self._fire()
            timer.join()

    @contextlib.contextmanager
    def event(self):
        """For rank 1, which causes the event in this block."""
        until(f"paused {self.number}")
        yield
        # This follows the event on the same connection. After a `close` it would begin a new one.
        if not self.has_left:
            Channel(name="pauses").send(None, 0).wait()

    has_left = False

    def _pause(self):
        thread = threading.Thread(target=self._fire)
        thread.start()
        thread.join()
        self.after_event()

    def _fire(self):
        if self._has_fired.acquire(blocking=False):
            post(f"paused {self.number}")
            with contextlib.suppress(AsyncObjError):  # The event may be that rank 1 has left.
                Channel(name="pauses").recv(1, timeout=20).wait()
            time.sleep(_WORKERS_TIME)
            self._fired.set()
        assert self._fired.wait(30)


def each_pause(rank, every=1):
    """Yield a Round for each line, or for one line in `every`. Both ranks loop."""
    for number, at_line in each_line(rank, None, every=every):
        yield Round(number, at_line)
