"""Reads the stacks of all threads at one moment, with no garbage collection meanwhile.

Python 3.11 makes frame objects only when they are asked for, and making one can start a collection,
whose finalizers can let other threads run. Inside `sys._current_frames()` that can freeze the
process (python/cpython#106883). Inside a read of `f_back`, the other thread can return from the
very frame that is being made, which corrupts memory.

So the collector is off for both. But no other thread may find it off, since that thread could save
the setting and put it back later. The work is therefore given as iterators over built-in functions.
Running those executes no bytecode, and so the interpreter does not change threads.
"""

import asyncio
import gc
import inspect
import operator
import sys
from collections.abc import Iterator
from itertools import chain, compress, starmap
from types import CodeType, FrameType
from typing import Any

Stack = list[tuple[CodeType, int]]  # With line numbers, the most recent call first.

_ONCE = [()]  # With `starmap`, this makes one call that has no arguments.
_caller_of = operator.attrgetter("f_back")


def all_stacks() -> dict[int, Stack]:
    """Return each thread's stack, by the thread's identifier."""
    newest: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    callers: dict[FrameType, FrameType | None] = {}
    steps = chain(
        map(newest.update, starmap(sys._current_frames, _ONCE)),
        map(frames.extend, [newest.values()]),
        # This reads the list that it extends, and so goes on to each thread's oldest frame.
        map(frames.extend, [filter(None, map(_caller_of, frames))]),
        map(callers.update, [zip(frames, map(_caller_of, frames), strict=True)]),
    )
    try:
        _run_with_collector_off(steps)
        return {ident: _stack(frame, callers) for ident, frame in newest.items()}
    finally:
        # These hold this very frame. That is a cycle, and would keep every thread's variables.
        newest.clear()
        frames.clear()
        callers.clear()


def waiting_stack(task: "asyncio.Task[Any]") -> Stack:
    """Return the coroutines that a task is waiting in, or none if it is running or has ended.

    Such a task is on no thread's stack, and its own `get_stack` gives only the outermost frame.
    """
    stack: Stack = []
    awaited: Any = task.get_coro()
    while inspect.iscoroutine(awaited) and not awaited.cr_running:
        frame: FrameType | None = awaited.cr_frame
        if frame is None:
            break
        stack.append((frame.f_code, frame.f_lineno))
        awaited = awaited.cr_await
    return stack[::-1]


def _run_with_collector_off(steps: Iterator[object]) -> None:
    was_on: list[bool] = []
    note_setting = map(was_on.append, starmap(gc.isenabled, _ONCE))
    turn_off = starmap(gc.disable, _ONCE)
    turn_on_if_it_was = starmap(gc.enable, compress(_ONCE, was_on))
    try:
        list(chain(note_setting, turn_off, steps, turn_on_if_it_was))
    finally:
        list(turn_on_if_it_was)  # This has been used up unless a step has raised.


def _stack(frame: FrameType | None, callers: dict[FrameType, FrameType | None]) -> Stack:
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno))
        frame = callers[frame]
    return stack
