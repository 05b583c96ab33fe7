"""Runs something at a chosen line of the library's code, as a signal or a thread switch might."""

import itertools
import linecache
import os
import sys

import torch
import torch.distributed as dist

import asyncobj

_PACKAGE = os.path.dirname(asyncobj.__file__)


class AtLine:
    """Within its `with` block, calls `action` just before this thread's `number`th library line.

    Until a call's `try` has been entered, an exception is as good as one just before the call.
    `after_try` leaves those lines out.
    """

    def __init__(self, number, action, after_try=False):
        self.where = None  # The function and line, once the action has been called.
        self._number, self.action = number, action
        self._lines = itertools.count()
        self._is_counting = not after_try

    def __enter__(self):
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _on_call(self, frame, event, _):
        return self._on_line if frame.f_code.co_filename.startswith(_PACKAGE) else None

    def _on_line(self, frame, event, _):
        if not self._is_counting:
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            self._is_counting = line.strip() == "try:"
        elif event == "line" and next(self._lines) == self._number:
            self.where = f"{frame.f_code.co_name}, {frame.f_code.co_filename}:{frame.f_lineno}"
            self.action()
        return self._on_line


def each_line(rank, action, after_try=False, every=1):
    """Yield a number and an AtLine for each line in turn. Every rank loops, and rank 0 acts."""
    misses = 0
    for number in itertools.count(step=every):
        at_line = AtLine(number if rank == 0 else -1, action, after_try)
        yield number, at_line
        was_reached = torch.tensor(int(at_line.where is not None))
        dist.broadcast(was_reached, 0)
        # Timing chooses between paths of different lengths, so one miss is not yet the end.
        misses = 0 if was_reached else misses + 1
        if misses == 10:
            assert number > 20
            return


def raising(kind):
    def action():
        raise kind("injected")

    return action
