"""Measures the memory of this process, on Linux."""

import re
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def private_bytes():
    return _status("RssAnon")


def peak_rise(action):
    """Return how many bytes above its start the resident memory rose while `action` ran."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    action()
    return _status("VmHWM") - before
