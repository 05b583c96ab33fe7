"""Shows a call's phases to torch.profiler and the DEBUG log. Made only when one of them is on.

The profiler records only the user's threads, and a span that another thread ends after profiling
has stopped writes to freed memory. So the thread that reads the result draws the spans, each for as
long as that phase keeps it waiting. The log has the full times.
"""

import logging
import math
import threading
import time
from contextlib import AbstractContextManager, nullcontext

import torch

from asyncobj import _torch
from asyncobj._runtime.workers import logger

PHASES = ("capture", "sizes", "payload", "unpickle")


def is_wanted() -> bool:
    return _torch.is_profiling() or logger.isEnabledFor(logging.DEBUG)


class Trace:
    def __init__(self, operation: str) -> None:
        self._operation = operation
        self._began = {"capture": time.monotonic()}
        self._reached = 0
        self._drawn = 1
        self._changed = threading.Condition()

    def span(self, phase: str) -> AbstractContextManager[object]:
        if not _torch.is_profiling():
            return nullcontext()
        return torch.profiler.record_function(f"asyncobj::{self._operation}::{phase}")

    def enter(self, phase: str) -> None:
        self._began.setdefault(phase, time.monotonic())
        self._reach(PHASES.index(phase))

    def end(self, call: str, outcome: str, sent: int, received: int) -> None:
        """Called before the future completes, on any thread."""
        began = dict(self._began)
        ends = [*list(began.values())[1:], time.monotonic()]
        spent = zip(began.items(), ends, strict=True)
        times = ", ".join(f"{phase} {(end - start) * 1e3:.3f} ms" for (phase, start), end in spent)
        logger.debug("%s %s: %d bytes out, %d bytes in; %s", call, outcome, sent, received, times)

    def settled(self) -> None:
        self._reach(len(PHASES))

    def follow(self, timeout: float | None) -> None:
        """Draw the phases not drawn yet, waiting at most `timeout` for them to end."""
        give_up_at = time.monotonic() + (math.inf if timeout is None else timeout)
        while (phase := self._drawn) < len(PHASES) and _torch.is_profiling():
            left = min(give_up_at - time.monotonic(), threading.TIMEOUT_MAX)
            with self.span(PHASES[phase]), self._changed:
                if not self._changed.wait_for(lambda: self._reached > phase, left):
                    return
            self._drawn = phase + 1

    def _reach(self, position: int) -> None:
        with self._changed:
            self._reached = max(self._reached, position)
            self._changed.notify_all()
