"""Importing this takes system calls away, as WITHOUT_LINUX says.

With "1" the package sees what macOS or Windows have. With "conda" it sees Linux through a Python
that was built against an old C library, in a container that hides the boot id.
"""

import importlib
import mmap
import os
import socket
import sys
from pathlib import Path
from unittest import mock

_NEWER = "eventfd eventfd_read eventfd_write EFD_NONBLOCK EFD_CLOEXEC memfd_create MFD_CLOEXEC"
MISSING = {
    "conda": {os: _NEWER, mmap: "MADV_HUGEPAGE"},
    "1": {
        os: f"{_NEWER} preadv pwritev sched_yield",
        mmap: "MADV_HUGEPAGE",
        socket: "MSG_NOSIGNAL MSG_CMSG_CLOEXEC",
    },
}


def _read_text(path, *args, read_text=Path.read_text, **kwargs):
    if path.name == "boot_id":
        raise FileNotFoundError(path)
    return read_text(path, *args, **kwargs)


if setting := os.environ.get("WITHOUT_LINUX"):
    Path.read_text = _read_text
    for module, names in MISSING[setting].items():
        for name in names.split():
            vars(module).pop(name, None)
    if setting == "1":
        # Only the package itself is to believe that this is another system.
        importlib.import_module("psutil"), importlib.import_module("torch")
        with mock.patch.object(sys, "platform", "darwin"):
            importlib.import_module("asyncobj._compat.system")
