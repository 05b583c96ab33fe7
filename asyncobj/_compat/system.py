"""Every call that only some operating systems have, each with a portable way beside it.

A Python that was built against an old C library, as conda's is, lacks some of the calls that the
kernel has. So those come from the C library that this process has loaded, not from `os`.
"""

import contextlib
import ctypes
import errno
import math
import mmap
import os
import platform
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

IS_LINUX = sys.platform == "linux"

if IS_LINUX:
    import fcntl
    import resource
    import termios

    # These go through PyDLL, which keeps the GIL. Beside a busy thread it takes 5 ms to get back.
    _libc = ctypes.PyDLL(None, use_errno=True)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _libc.eventfd_write.argtypes = (ctypes.c_int, ctypes.c_uint64)
    _libc.write.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)
    _libc.lseek.argtypes = (ctypes.c_int, ctypes.c_long, ctypes.c_int)
    _libc.lseek.restype = ctypes.c_long
    _libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)
    _libc.pwrite.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long)
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    # This one may take long, so it lets other threads run.
    _slow_madvise = ctypes.CDLL(None).madvise
    _slow_madvise.argtypes = _libc.madvise.argtypes

_HUGE_PAGE = 2 * 2**20
# These are Linux's numbers. Python's modules have only those that its build knew of.
_MAP_FIXED, _MADV_HUGEPAGE, _MADV_COLLAPSE, _MFD_CLOEXEC = 0x10, 14, 25, 1
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it needs.
_EPOLL_CTL_ADD, _EPOLLIN, _EPOLLET = 1, 1, 1 << 31
# An epoll event is its flags and a number of the watcher's. On x86-64 it is packed.
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")
_MAX_EVENTS = 64  # So many are taken by one system call.
_MAX_VIEWS = 1024  # The kernel's limit on the buffers of one vectored read or write.
_NO_SIGNAL = socket.MSG_NOSIGNAL if IS_LINUX else 0

# This lets another process run, in a short wait. Windows yields by a sleep of no length.
yield_processor: Callable[[], None] = getattr(os, "sched_yield", partial(time.sleep, 0))


def after_fork(callback: Callable[[], None]) -> None:
    """Call `callback` in each forked child. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Advise on fresh memory, whose page faults would otherwise cost several times the copy."""
    if IS_LINUX and nbytes >= _HUGE_PAGE:
        lead = address % mmap.PAGESIZE
        _libc.madvise(address - lead, nbytes + lead, _MADV_HUGEPAGE)


def machine_name() -> str:
    """Return a name that two processes share if they can use each other's local sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except (FileNotFoundError, PermissionError):
        # Two machines that share a name lose only speed, since a local socket that fails is
        # followed by TCP.
        return socket.gethostname()


def local_address(name: str) -> str | None:
    """Return the address of a Unix socket that leaves no file behind, if there is such a thing."""
    return f"\0{name}" if IS_LINUX else None


def free_descriptors() -> float:
    """Return how many more descriptors this process may open at least, or inf if that is unknown.

    This counts the open ones, since trying to open some would take them from other threads.
    """
    if not IS_LINUX:
        return math.inf
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except (FileNotFoundError, PermissionError):
        return math.inf
    except OSError:
        return 0
    return max(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - in_use)


def unsent_bytes(sock: socket.socket) -> int | None:
    """Return how much the peer's machine has yet to acknowledge, or None if that is unknown."""
    if IS_LINUX:
        with contextlib.suppress(OSError):  # Sandboxed kernels may not have this request.
            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return None


def send(sock: socket.socket, data: bytes | memoryview, descriptor: int | None) -> int:
    """Send some of `data`, and with it a file descriptor if this is a local socket."""
    if descriptor is None:
        return sock.send(data, _NO_SIGNAL)
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder)
    return sock.sendmsg([data], [rights], _NO_SIGNAL)


def receive_local(sock: socket.socket, into: memoryview) -> tuple[int, list[int | None]]:
    """Read from a local socket. None stands for a descriptor that this process had no room for."""
    count, rights, flags, _ = sock.recvmsg_into([into], socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if rights and rights[0][2]:
        return count, [int.from_bytes(rights[0][2], sys.byteorder)]
    return count, [None] if flags & int(socket.MSG_CTRUNC) else []


def create_memory_file() -> int:
    """Return a file in memory. It has no name, so it ends with the last process that holds it."""
    if not (IS_LINUX and hasattr(_libc, "memfd_create")):
        raise OSError(errno.ENOSYS, "this operating system has no anonymous files")
    return _checked(_libc.memfd_create(b"asyncobj", _MFD_CLOEXEC))


def create_log_file() -> int:
    """Return a file in memory that can be appended to for ever, and freed from its start."""
    descriptor = create_memory_file()
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        free_range(descriptor, 0, mmap.PAGESIZE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def limits_file_sizes() -> bool:
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY


def append(descriptor: int, data: bytes, failures: list[int]) -> None:
    """Write `data` with no other thread's bytes in between. If it is cut short, add to `failures`.

    Both happen in one step in C, so no thread can write after a part of it without knowing so.
    """
    length = len(data)
    failures.extend(filter(length.__ne__, map(_libc.write, (descriptor,), (data,), (length,))))


def free_range(descriptor: int, start: int, stop: int) -> None:
    _checked(_libc.fallocate(descriptor, _PUNCH_HOLE, start, stop - start))


def file_length(descriptor: int) -> int:
    """Unlike `os.fstat`, this cannot run while another thread is inside `append`."""
    return _checked(_libc.lseek(descriptor, 0, os.SEEK_END))


def create_event() -> int:
    return _checked(_libc.eventfd(0, os.O_NONBLOCK | os.O_CLOEXEC))


def set_event(descriptor: int) -> None:
    _libc.eventfd_write(descriptor, 1)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def grow_memory_file(descriptor: int, nbytes: int) -> None:
    """Prepare a file for that many bytes with huge pages, which halve the time of a copy.

    Linux gives a shared file huge pages only on request, since version 6.1. A step that fails here
    leaves ordinary pages, which work as well.
    """
    start = os.fstat(descriptor).st_size // _HUGE_PAGE * _HUGE_PAGE
    stop = (nbytes + _HUGE_PAGE * 3 // 4) // _HUGE_PAGE * _HUGE_PAGE  # A quarter of a page pays.
    if start >= stop:
        return
    for end in range(start + _HUGE_PAGE, stop + 1, _HUGE_PAGE):
        _libc.pwrite(descriptor, b"\0", 1, end - 1)  # The kernel skips a range that is all hole.
    # The request needs a mapping at an aligned address, so the file replaces part of a larger one.
    with mmap.mmap(-1, stop - start + _HUGE_PAGE, mmap.MAP_PRIVATE) as room:
        address = ctypes.addressof(ctypes.c_char.from_buffer(room))
        address += -address % _HUGE_PAGE
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _libc.mmap(address, stop - start, mmap.PROT_READ, flags, descriptor, start)
        _slow_madvise(address, stop - start, _MADV_COLLAPSE)


def write_file(descriptor: int, views: Sequence[memoryview], offset: int) -> None:
    _transfer(os.pwritev, descriptor, views, offset)


def read_file(descriptor: int, views: Sequence[memoryview], offset: int) -> None:
    _transfer(os.preadv, descriptor, views, offset)


def _transfer(
    call: Callable[..., int], descriptor: int, views: Sequence[memoryview], offset: int
) -> None:
    left = [view for view in views if len(view)]
    first = 0
    while first < len(left):
        count = call(descriptor, left[first : first + _MAX_VIEWS], offset)
        if not count:
            raise OSError("a shared file ended early")
        offset += count
        while count and count >= len(left[first]):
            count -= len(left[first])
            first += 1
        if count:
            left[first] = left[first][count:]


class EventWatch:
    """Is readable whenever another process has set one of its events. Only Linux has this.

    Nobody resets those events, so any number of processes can watch the same one. This does not
    use `select.epoll`, which gevent removes.
    """

    def __init__(self) -> None:
        self._descriptor = _checked(_libc.epoll_create1(os.O_CLOEXEC))
        self._ready = ctypes.create_string_buffer(_MAX_EVENTS * _EPOLL_EVENT.size)

    def add(self, descriptor: int, label: int) -> None:
        """The descriptor may then be closed. The event stays for as long as its owner has it."""
        event = _EPOLL_EVENT.pack(_EPOLLIN | _EPOLLET, label)
        _checked(_libc.epoll_ctl(self._descriptor, _EPOLL_CTL_ADD, descriptor, event))

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> set[int]:
        """Return the labels of the events that have been set since the last time."""
        labels, count = set(), _MAX_EVENTS
        while count == _MAX_EVENTS:
            count = _checked(_libc.epoll_wait(self._descriptor, self._ready, _MAX_EVENTS, 0))
            for _, label in _EPOLL_EVENT.iter_unpack(self._ready.raw[: count * _EPOLL_EVENT.size]):
                labels.add(label)
        return labels

    def close(self) -> None:
        os.close(self._descriptor)


class Wakeup:
    """Wakes a thread that waits for `fileno` to be readable. Any thread may set it.

    It closes when the last reference goes, so a late `set` cannot hit a reused descriptor.
    """

    def __init__(self) -> None:
        if IS_LINUX:
            self._descriptor = create_event()
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            return
        self._reader, self._writer = socket.socketpair()
        self._descriptor = self._reader.fileno()
        for end in (self._reader, self._writer):
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False

    def fileno(self) -> int:
        return self._descriptor

    def set(self) -> None:
        if IS_LINUX:
            return set_event(self._descriptor)
        try:
            self._writer.send(b"\0")
        except BlockingIOError:
            return  # The socket is full, so it is readable already.

    def clear(self) -> None:
        """Make it unreadable again. It must have been set."""
        if IS_LINUX:
            os.read(self._descriptor, 8)
        else:
            self._reader.recv(2**16)
