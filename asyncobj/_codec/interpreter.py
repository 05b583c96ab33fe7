"""Two of the interpreter's settings, changed for as long as an object is being unpickled.

Each is set to a marker value, which shows afterwards whether the user has changed it meanwhile. A
program may also save the marker and put it back later. So a marker must be a harmless value, and
the next load replaces it with the user's own again.
"""

import abc
import gc
import sys
from collections.abc import Callable
from typing import TypeVar

from asyncobj._runtime import workers
from asyncobj._runtime.process import shared

T = TypeVar("T")


class _Setting(abc.ABC):
    marker: int
    _before: int | None = None

    @abc.abstractmethod
    def get(self) -> int: ...

    @abc.abstractmethod
    def set(self, value: int) -> None: ...

    def during(self, function: Callable[[], T]) -> T:
        """Call `function`. The first of two threads to end here ends the change for both."""
        try:
            if (value := self.get()) != self.marker and value:  # A threshold of 0 means off.
                self._before = value
                self.set(self.marker)
            result = function()
            self.restore()
        except BaseException:  # Unlike a `finally`, this also covers Ctrl-C in the line above.
            self.restore()
            raise
        return result

    def restore(self) -> None:
        if self.get() == self.marker and self._before is not None:
            self.set(self._before)

    after_fork = restore


class _Threshold(_Setting):
    marker = 200_003  # The cyclic collector then passes over a new object once, not many times.

    def get(self) -> int:
        return gc.get_threshold()[0]

    def set(self, value: int) -> None:
        gc.set_threshold(value)


class _SwitchInterval(_Setting):
    marker = 53  # This is in microseconds, which is how the interpreter keeps it.

    def get(self) -> int:
        return round(sys.getswitchinterval() * 1e6)

    def set(self, value: int) -> None:
        sys.setswitchinterval((value + 0.5) / 1e6)


def with_rare_collections(function: Callable[[], T]) -> T:
    """Call a function that makes many objects, which the cyclic collector would walk repeatedly."""
    return shared(_Threshold).during(function)


def with_quick_switches(function: Callable[[], T]) -> T:
    """Let a worker get the GIL back soon. A busy thread would keep it 5 ms for each tensor."""
    return shared(_SwitchInterval).during(function) if workers.is_worker() else function()
