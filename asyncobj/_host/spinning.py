"""How long a waiter looks for its result before it sleeps and leaves that to the I/O thread.

Who may touch what: any thread may spin. The counts only tune the time, so a lost update is
harmless.
"""

import time
from collections.abc import Iterator

from asyncobj._call.call import Call
from asyncobj._compat import system
from asyncobj._host.callers import Callers
from asyncobj._host.polling import Polling

SPIN_PER_RANK = 0.001  # Ranks that share a core each need their turn on it.
_LONG_SPIN = 0.0005  # A spin is long if it uses this much of a core on looks that find nothing.
_UNTIMED_LOOKS = 4  # Most spins end within so many, and are spared two system calls for a clock.
# How many waits do not spin, by the number of long spins less the short ones since.
_SKIPS = (0, 0, 0, 4, 16, 64)


class Spinning:
    def __init__(self, size: int, callers: Callers, polling: Polling) -> None:
        self._callers = callers
        self._polling = polling
        self._spin_time = SPIN_PER_RANK * size
        self._long_spins = 0
        self._skips_left = 0

    def wait(self, call: Call, give_up_at: float) -> Iterator[None]:
        """Look until the call has its result or the time is up. Yield between two looks."""
        if self._callers.look(call):
            if self._skips_left > 0:
                self._skips_left -= 1
            else:
                yield from self._spin(call, give_up_at)
        if call.phase == "unpickle":  # Its contents have come while the waiter was looking.
            self._polling.last_look = time.monotonic()
        elif not call.outcome and self._polling.may_be_on():
            self._polling.stop_and_wake()  # The waiter is about to sleep.

    def _spin(self, call: Call, give_up_at: float) -> Iterator[None]:
        now = time.monotonic()
        deadline = call.request.started + call.request.timeout
        give_up_at = min(now + self._spin_time, give_up_at, deadline)
        looks, began = 0, None
        while now < give_up_at and not call.outcome:
            if looks == _UNTIMED_LOOKS:
                began = time.thread_time()
            looks += 1
            self._polling.last_look = now
            system.yield_processor()
            yield
            now = time.monotonic()
            if not self._callers.look(call):
                break
        last_look = time.monotonic() - now
        if began is not None and time.thread_time() - began - last_look > _LONG_SPIN:
            self._long_spins = min(self._long_spins + 1, len(_SKIPS) - 1)
            self._skips_left = _SKIPS[self._long_spins]
        else:
            self._long_spins = max(self._long_spins - 1, 0)
