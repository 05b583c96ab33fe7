"""Where this process's threads are, as text. It holds no variable's value.

No source file is read unless the caller asks, since a file system that hangs would then stop the
I/O thread.
"""

import linecache
import os
import threading

import torch

from asyncobj._runtime.call_site import NOT_USER_CODE
from asyncobj._runtime.snapshot import Stack, all_stacks

_INSTALLED = ("<", os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(torch.__file__)))
_LAST_FRAMES = 4
_MAX_USER_FRAMES = 20
_MAX_FRAMES = 100


def describe_main() -> str:
    """Return the main thread's last few frames, and the program's own last one if they lack it."""
    stack = _shorten(all_stacks().get(threading.main_thread().ident or 0, []))
    own = [
        entry for entry in stack if not entry[0].co_filename.startswith(_INSTALLED + NOT_USER_CODE)
    ]
    shown = stack[:_LAST_FRAMES]
    shown += [entry for entry in own[:1] if entry not in shown]
    return _text(shown).rstrip() or "  (it is exiting)"


def describe_all() -> str:
    """Return the stack of every thread but the library's own, the main one first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: _shorten(stack) for ident, stack in all_stacks().items()}
    return "".join(
        f"Thread {name} (most recent call last):\n{_text(stacks[ident][:_MAX_FRAMES])}"
        for ident in sorted(stacks, key=lambda ident: ident != threading.main_thread().ident)
        if not (name := names.get(ident, str(ident))).startswith("asyncobj-")
    )


def describe_user_frames(stack: Stack, with_source: bool = False) -> str:
    """Return the last of a stack's frames that are not this library's."""
    users = [entry for entry in stack if not entry[0].co_filename.startswith(NOT_USER_CODE)]
    return _text(users[:_MAX_USER_FRAMES], with_source)


def _shorten(stack: Stack) -> Stack:
    """Of the frames inside a call of this library's, keep only the one that names the call."""
    inside = [code.co_filename.startswith(NOT_USER_CODE) for code, _ in stack] + [False]
    return [entry for at, entry in enumerate(stack) if not (inside[at] and inside[at + 1])]


def _text(stack: Stack, with_source: bool = False) -> str:
    lines = []
    for code, number in reversed(stack):
        lines.append(f'  File "{code.co_filename}", line {number}, in {code.co_name}\n')
        source = linecache.getline(code.co_filename, number or 0).strip() if with_source else ""
        if source:
            lines.append(f"    {source}\n")
    return "".join(lines)
