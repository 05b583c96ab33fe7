"""Runs something at a chosen line of the library's code, as a signal or a thread switch might."""

import itertools
import os
import sys

import asyncobj

_PACKAGE = os.path.dirname(asyncobj.__file__)


class AtLine:
    """Within its `with` block, calls `action` just before this thread's `number`th library line."""

    def __init__(self, number, action):
        self.where = None  # The function and line, once the action has been called.
        self._number, self._action = number, action
        self._lines = itertools.count()

    def __enter__(self):
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _on_call(self, frame, event, _):
        return self._on_line if frame.f_code.co_filename.startswith(_PACKAGE) else None

    def _on_line(self, frame, event, _):
        if event == "line" and next(self._lines) == self._number:
            self.where = f"{frame.f_code.co_name}, {frame.f_code.co_filename}:{frame.f_lineno}"
            self._action()
        return self._on_line


def raising(kind):
    def action():
        raise kind("injected")

    return action
