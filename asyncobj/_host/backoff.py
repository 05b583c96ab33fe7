"""How long to pause before trying again something that may be failing for a moment, or for good.

Only the I/O thread may touch a `Backoff`.
"""

import time

from asyncobj._runtime.io_thread import RETRY_AFTER


class Backoff:
    """Each pause is as long as the failures have lasted so far.

    So the pauses double, and what can never work is seldom tried. A failure that passes is
    forgotten within twice the time that it lasted.
    """

    def __init__(self) -> None:
        self.failing_for = 0.0  # The seconds from the first failure to the latest.
        self._first_failure: float | None = None

    def fail(self) -> float:
        """Count a failure, and return the seconds to pause."""
        now = time.monotonic()
        if self._first_failure is None:
            self._first_failure = now
        self.failing_for = now - self._first_failure
        return max(self.failing_for, RETRY_AFTER)

    def succeed(self) -> None:
        self.failing_for, self._first_failure = 0.0, None
