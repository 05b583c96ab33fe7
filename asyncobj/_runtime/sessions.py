"""Which transports are open for which groups, and their end: by `close`, destruction or exit.

A transport never keeps its group alive, and outlives it for as long as calls are pending.
"""

import atexit
import contextlib
import math
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from asyncobj import _torch
from asyncobj._errors import ClosedError
from asyncobj._protocol.call import Op
from asyncobj._runtime import completion, workers
from asyncobj._runtime.group import GroupTransport
from asyncobj._runtime.host import HostTransport
from asyncobj._runtime.request import Request, Transport

EXIT_TIMEOUT = 30.0
_NOTICE_TIMEOUT = 1.0  # after an uncaught exception, for telling other ranks why a call failed
_WORKER_TIMEOUT = 1.0


@dataclass(eq=False)
class _Session:
    key: tuple[int, str]
    transport: Transport
    is_default: bool
    forget_group: Callable[[], object] = lambda: None


_lock = threading.RLock()
_current: dict[tuple[int, str], _Session] = {}  # by the id of a live group, and transport
_open: set[_Session] = set()
_inherited: dict[tuple[int, str], _Session] = {}


def find(group: Any, kind: str) -> Transport | None:
    session = _current.get((id(group), kind))
    return session.transport if session else None


def transport_for(group: Any, kind: str) -> Transport:
    """Return the group's transport, opening it if need be. `None` is the group of one."""
    if transport := find(group, kind):
        return transport
    with _lock:
        return find(group, kind) or _start(group, kind)


def close(group: Any, timeout: float) -> None:
    """Close a group, or with `None` the default group and those that have been it."""
    if group is None:
        chosen = [session for session in list(_open) if session.is_default]
    else:
        chosen = [session for key, session in list(_current.items()) if key[0] == id(group)]
    _end(chosen, timeout, _is_owed, store_lives_on=True)
    if not _open:
        workers.stop(_WORKER_TIMEOUT)


def _start(group: Any, kind: str) -> Transport:
    key = id(group), kind
    if group is not None and key in _inherited:
        raise RuntimeError("a forked child cannot make calls on its parent's process group")
    timeout = math.inf if group is None else _torch.group_timeout(group)
    transport: Transport
    if kind == "group":
        transport = GroupTransport(group, timeout)
    else:
        transport = HostTransport(group, timeout, _replacement_test(group))
    session = _Session(key, transport, group is None or group is dist.group.WORLD)
    if group is not None:
        finalizer = weakref.finalize(group, _retire, session)
        finalizer.atexit = False
        session.forget_group = finalizer.detach
    _current[key] = session
    _open.add(session)
    workers.warm()
    _hook_multiprocessing_exit()
    return transport


def is_registered(group: Any) -> bool:
    """Return whether `group` belongs to the default world, and so has global ranks."""
    try:
        dist.get_global_rank(group, 0)
    except ValueError:
        return False
    return group is not None


def _replacement_test(group: Any) -> Callable[[], bool]:
    """Return a test of whether the world that `group` belongs to has been made anew."""
    if not is_registered(group):
        return lambda: False
    world = _latest_world()
    return lambda: _latest_world() is not world


_world: object = None


def _latest_world() -> object:
    """Return a token for the default group last seen, which stays when that is destroyed too."""
    global _world
    if (world := dist.group.WORLD) is not None:
        _world = weakref.ref(world)  # the same object for as long as it is the same group
    return _world


def _retire(session: _Session) -> None:
    """The group is gone. This runs wherever its last reference was dropped, so it cannot block."""
    _current.pop(session.key, None)
    end = partial(_end, [session], math.inf, lambda call: not call.expired, store_lives_on=False)
    workers.submit(end, blocks=True)


def _is_owed(call: Request) -> bool:
    """Return whether other ranks count on this call: all but a receive with no message yet."""
    return call.op is not Op.RECV or call.phase != "sizes"


def _end(
    sessions: list[_Session],
    timeout: float,
    awaited: Callable[[Request], bool],
    store_lives_on: bool,
) -> None:
    transports = [session.transport for session in sessions]
    began = time.monotonic()
    try:
        while any(awaited(call) for t in transports if not t.closed for call in list(t.pending)):
            if (waited := time.monotonic() - began) >= timeout:
                break
            time.sleep(min(0.001 + waited / 10, 0.1, timeout - waited))
    finally:
        for session in sessions:
            _shut(session, store_lives_on)


def _shut(session: _Session, store_lives_on: bool) -> None:
    session.forget_group()
    session.transport.shut(store_lives_on)
    with _lock:
        if _current.get(session.key) is session:
            del _current[session.key]
        _open.discard(session)
    for call in list(session.transport.pending):
        call.release()
        call.fail(ClosedError(f"{call} was unfinished when its group closed; wait for it first"))


def _at_exit() -> None:
    # A multiprocessing child runs this while its exception is still on the way up.
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    with contextlib.suppress(KeyboardInterrupt):
        if error is None or (isinstance(error, SystemExit) and not error.code):
            _end(list(_open), EXIT_TIMEOUT, _is_owed, store_lives_on=False)
        else:
            _end(list(_open), _NOTICE_TIMEOUT, lambda c: bool(c.problem), store_lives_on=False)
    # A thread that comes back from torch's C++ once the interpreter is finalising aborts it.
    completion.abandon()
    workers.stop(EXIT_TIMEOUT if error is None else _WORKER_TIMEOUT)


_hooked_pid = 0


def _hook_multiprocessing_exit() -> None:
    """Children that multiprocessing forks leave through os._exit, which skips atexit."""
    global _hooked_pid
    if multiprocessing.parent_process() and _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for session in _open:
        session.forget_group()
    # Kept alive, since tearing down an event loop would also change the parent's.
    _inherited.update({session.key: session for session in _open})
    _current.clear()
    _open.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
