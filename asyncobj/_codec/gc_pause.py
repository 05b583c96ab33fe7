"""Holds off the cyclic collector, which would walk a large result many times as it grows.

Unlike `gc.disable`, a marker threshold shows afterwards whether the user has changed it meanwhile.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_PAUSED = 2**31 - 7


class _Pause:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._threshold = 0

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            if (threshold := gc.get_threshold()[0]) != _PAUSED:
                self._threshold = threshold
                gc.set_threshold(_PAUSED)
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._resume()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._resume()

    def _resume(self) -> None:
        if gc.get_threshold()[0] == _PAUSED:
            gc.set_threshold(self._threshold)


_pause = _Pause()
collector_paused = _pause.hold
os.register_at_fork(after_in_child=_pause.after_fork)
