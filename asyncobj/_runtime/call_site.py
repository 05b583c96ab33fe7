"""Where in the user's code a call was made."""

import os
import sys
import warnings

import torch

_NOT_USER_CODE = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(os.path.dirname(torch.__file__), "_dynamo"),
    os.path.join(os.path.dirname(torch.__file__), "_compile.py"),
)


def find() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_USER_CODE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


_warned: dict[str, dict[object, object]] = {}  # by file, for Python's once-per-line rule


def warn(message: str) -> None:
    file, line = find()
    warnings.warn_explicit(message, UserWarning, file, line, registry=_warned.setdefault(file, {}))  # type: ignore[arg-type]
