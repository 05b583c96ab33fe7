"""Tells a lack of descriptors or memory, which may pass, from a failure that will not."""

import errno
import os

_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def is_shortage(error: BaseException) -> bool:
    """Torch's errors have no `errno`, but they quote the system's text for it."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in _CODES:
        return True
    return any(os.strerror(code) in str(error) for code in _CODES)
