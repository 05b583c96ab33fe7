"""Importing this removes the calls that macOS or Windows lack, if WITHOUT_LINUX is set."""

import mmap
import os
import socket

MISSING = {
    os: "eventfd eventfd_read eventfd_write memfd_create preadv pwritev sched_yield",
    mmap: "MADV_HUGEPAGE",
    socket: "MSG_NOSIGNAL MSG_CMSG_CLOEXEC",
}

if os.environ.get("WITHOUT_LINUX"):
    for module, names in MISSING.items():
        for name in names.split():
            delattr(module, name)
