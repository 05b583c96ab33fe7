"""Makes this process run out of file descriptors for a while."""

import contextlib
import resource


@contextlib.contextmanager
def no_free_descriptors():
    """The limit is so low that no descriptor which another thread closes can be used again."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
