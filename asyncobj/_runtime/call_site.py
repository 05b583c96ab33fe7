"""Where in the user's code the calling thread is."""

import os
import sys
import warnings

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
NOT_USER_CODE = (
    _PACKAGE,
    os.path.join(os.path.dirname(torch.__file__), "_dynamo"),
    os.path.join(os.path.dirname(torch.__file__), "_compile.py"),
)

_warned: dict[str, dict[object, object]] = {}  # By file, for Python's once-per-line rule.


def find(known_depth: int = 1) -> tuple[str, int]:
    """Return the file and line of the user's code that called the library.

    The nearest `known_depth` frames are skipped unseen, since looking at one takes time.
    """
    try:
        frame = sys._getframe(known_depth)
    except ValueError:  # The library has been called straight from C, as by `atexit`.
        frame = sys._getframe()
    while frame.f_code.co_filename.startswith(NOT_USER_CODE) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def warn(message: str) -> None:
    file, line = find()
    registry = _warned.setdefault(file, {})
    warnings.warn_explicit(message, UserWarning, file, line, registry=registry)  # type: ignore[arg-type]
