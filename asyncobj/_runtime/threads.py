"""Where this process's threads are, as text. It holds no variable's value."""

import os
import sys
import threading
import traceback
from types import FrameType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = ("<", os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(torch.__file__)))
_LAST_FRAMES = 4


def describe_main() -> str:
    """Return the main thread's last few frames, and the program's own last one if they lack it."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [(f.f_code, line) for f, line in traceback.walk_stack(frame)] if frame else []
    # Where in this library a thread waits says less than which call it has made.
    stack = [(code, line) for code, line in stack if not code.co_filename.startswith(_PACKAGE)]
    own = [entry for entry in stack if not entry[0].co_filename.startswith(_INSTALLED)]
    shown = stack[:_LAST_FRAMES]
    shown += [entry for entry in own[:1] if entry not in shown]
    lines = [f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in shown]
    return "\n".join(reversed(lines)) or "  (it is exiting)"


def describe_all() -> str:
    """Return the stack of every thread but the library's own, the main one first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    stacks = sorted(map(_with_text, sys._current_frames().items()), key=lambda s: s[0] != main)
    return "".join(
        f"Thread {name} (most recent call last):\n{text}"
        for ident, text in stacks
        if not (name := names.get(ident, str(ident))).startswith("asyncobj-")
    )


def _with_text(entry: tuple[int, FrameType]) -> tuple[int, str]:
    return entry[0], "".join(traceback.format_stack(entry[1], limit=100))
