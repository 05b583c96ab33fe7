"""Measures the memory of this process, on Linux."""

import contextlib
import re
import tracemalloc
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def private_bytes():
    return _status("RssAnon")


@contextlib.contextmanager
def python_bytes():
    """Give a function that says how many bytes Python has allocated in the block and still has."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def peak_rise(action):
    """Return how many bytes above its start the resident memory rose while `action` ran."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    action()
    return _status("VmHWM") - before
