"""Two of the interpreter's settings, changed for as long as an object is being unpickled.

Each is set to a marker value, which shows afterwards whether the user has changed it meanwhile. Two
threads that race here can only end a change early, which costs time and nothing else.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from asyncobj._runtime import workers
from asyncobj._runtime.process import shared


class _Setting:
    marker: Any

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._before: Any = None

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            self._holders.add(holder)
            if (value := self.get()) != self.marker:
                self._before = value
                self.set(self.marker)
            yield
        finally:
            self._holders.discard(holder)
            if not self._holders:
                self.restore()

    def restore(self) -> None:
        if self.get() == self.marker and self._before is not None:
            self.set(self._before)

    after_fork = restore


class _Threshold(_Setting):
    marker = 2**31 - 7  # No user would choose this, and no load reaches it.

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


def collector_paused() -> contextlib.AbstractContextManager[None]:
    """Hold off the cyclic collector, which would walk a large result many times as it grows."""
    return shared(_Threshold).held()


def quick_switches() -> contextlib.AbstractContextManager[None]:
    """Let a worker get the GIL back soon. A busy thread would keep it 5 ms for each tensor."""
    return shared(_SwitchInterval).held() if workers.is_worker() else contextlib.nullcontext()
