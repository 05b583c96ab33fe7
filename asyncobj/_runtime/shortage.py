"""Tells a lack of descriptors, memory or threads, which may pass, from a failure that will not."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_WAIT = 2.0
_PAUSE = 0.02
_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_TEXTS = [*map(os.strerror, _CODES), "can't start new thread"]


def is_shortage(error: BaseException) -> bool:
    """Torch's errors have no `errno`, but they quote the system's text for it."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in _CODES:
        return True
    return any(text in str(error) for text in _TEXTS)


def wait_out(step: Callable[[], T]) -> T:
    """Block through a brief shortage. This is for a step that no other thread could take later."""
    give_up_at = time.monotonic() + _MAX_WAIT
    while True:
        try:
            return step()
        except Exception as error:
            if not is_shortage(error) or time.monotonic() > give_up_at:
                raise
        time.sleep(_PAUSE)
