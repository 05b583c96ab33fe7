"""Which transport is open for which group, and its end: by `close`, destruction or exit.

Who may touch what: any thread may call any function, and so may a finalizer. So there is no lock.
The registry changes one step at a time, and whoever iterates over it takes a copy first.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from asyncobj._api import checks
from asyncobj._call.call import Call
from asyncobj._call.session import Session
from asyncobj._compat import torch_private
from asyncobj._group.transport import group_transport
from asyncobj._host.connect import addresses, jobs
from asyncobj._host.transport import HostTransport
from asyncobj._protocol.requests import Context, Receive
from asyncobj._runtime import completion, process, workers
from asyncobj._runtime.process import logger, shared
from asyncobj._services.standing import Standing

EXIT_TIMEOUT = 30.0
_BRIEFLY = 1.0  # How long a wait at exit may stay silent, and how long a failing program waits.


class Survivors(NamedTuple):
    """What a group that `shrink` has made takes from the user's group."""

    origin: int
    is_default: bool
    members: Sequence[int]
    global_ranks: Sequence[int]
    group_timeout: Callable[[], float]


def _new_session(group: dist.ProcessGroup | None, kind: str, why: str) -> Session:
    transport = group_transport(group) if group and kind == "group" else HostTransport(group)
    rank, size = transport.rank, transport.size
    is_default = group in (None, dist.group.WORLD)
    session = Session(transport, rank, size, kind, why, is_default, id(group), range(size))
    disconnect = None
    if group is not None:
        if jobs.is_registered(group):
            session.global_ranks = dist.get_process_group_ranks(group)
        session.group_timeout = torch_private.timeout_reader(group)
        shrunk = shared(_Registry).survivors.get(group)
        if shrunk:
            session.origin = shrunk.origin
            session.is_default = shrunk.is_default
            session.global_ranks = shrunk.global_ranks
            session.group_timeout = shrunk.group_timeout
            # The program cannot reach this group, and so cannot give it a second channel.
            disconnect = partial(_disconnect, session)
        finalizer = weakref.finalize(group, _retire, session)
        finalizer.atexit = False
        session.unwatch = finalizer.detach
    if transport.control:
        session.standing = Standing(session, transport.control, disconnect)
    return session


def members_of(group: dist.ProcessGroup | None) -> Sequence[int]:
    """Return a group's ranks by their numbers in the user's group."""
    if group is None:
        return [0]
    if checks.is_non_member(group):
        return []
    shrunk = shared(_Registry).survivors.get(group)
    return shrunk.members if shrunk else range(group.size())


def note_survivors(
    session: Session, members: Sequence[int], group: dist.ProcessGroup, ranks: Sequence[int]
) -> None:
    """`group` has the `ranks` of a session, whose own `members` are given."""
    shared(_Registry).survivors[group] = Survivors(
        session.origin,
        session.is_default,
        [members[rank] for rank in ranks],
        [session.global_ranks[rank] for rank in ranks],
        session.group_timeout,
    )


class _Registry:
    def __init__(self) -> None:
        # By the id of a live group and a transport's name. "auto" is a second name for another's.
        self.current: dict[tuple[int, str], Session] = {}
        self.retired: set[Session] = set()
        # By name, the bounds that were chosen while there was no default group, for the next one.
        self.early_bounds: dict[str, Context] = {}
        self.survivors: weakref.WeakKeyDictionary[object, Survivors] = weakref.WeakKeyDictionary()

    def sessions(self) -> set[Session]:
        return {*self.current.copy().values(), *self.retired.copy()}

    def forget(self, session: Session) -> None:
        for key, other in self.current.copy().items():
            if other is session:
                self.current.pop(key, None)

    def after_fork(self) -> None:
        for session in self.sessions():
            session.unwatch()


def find(group: dist.ProcessGroup | None, transport: str) -> Session | None:
    current = shared(_Registry).current
    session = current.get((id(group), transport))
    if session:
        return session
    kind, _ = _kind(group, transport)
    return current.get((id(group), kind))


def session_for(group: dist.ProcessGroup | None, transport: str) -> Session | None:
    """Return a group's session, or None on a non-member. The group None has one rank."""
    current = shared(_Registry).current
    session = current.get((id(group), transport))
    if session:
        return session
    process.require_gil()
    if checks.is_non_member(group):
        return None
    if group is not None and _is_inherited(group):
        raise RuntimeError("a forked child cannot make calls on its parent's process group")
    kind, why = _kind(group, transport)
    key = id(group), kind
    # If two threads make a session at once, `setdefault` gives both the same one.
    session = current.get(key) or current.setdefault(key, _new_session(group, kind, why))
    if session.is_default and kind == "host":
        _apply_early_bounds(session, keep=group is None)
    shared(process.ChildExit)
    workers.warm()
    return current.setdefault((id(group), transport), session)


def apply_bound(group: dist.ProcessGroup | None, transport: str, context: Context) -> None:
    """Put a channel's `max_buffered` in force. The group None is the default one, made or not."""
    if group is None:
        group = dist.group.WORLD
    if group is None:
        shared(_Registry).early_bounds[context.name] = context
        session = find(None, transport)
    else:
        session = session_for(group, transport)
    if session is not None:
        session.transport.configure(context)


def _apply_early_bounds(session: Session, keep: bool) -> None:
    bounds = shared(_Registry).early_bounds
    for context in bounds.copy().values():
        session.transport.configure(context)
    if not keep:
        bounds.clear()


def find_all(group: dist.ProcessGroup) -> set[Session]:
    """Return a group's sessions, and those of the groups that `shrink` has made from it."""
    current = shared(_Registry).current.copy().items()
    return {session for key, session in current if id(group) in (key[0], session.origin)}


def close(group: dist.ProcessGroup | None, timeout: float) -> None:
    """Close a group, or with None the default group and those that have been it."""
    registry = shared(_Registry)
    if group is None:
        chosen = {session for session in registry.sessions() if session.is_default}
    else:
        chosen = find_all(group)
    _end(chosen, timeout, _is_owed, store_lives_on=True)
    if not registry.sessions():
        workers.stop(_BRIEFLY)


def _kind(group: dist.ProcessGroup | None, transport: str) -> tuple[str, str]:
    """Choose a transport by what is the same on every rank: how the group was made."""
    if group is None or transport == "host":
        return "host", ""
    if torch_private.is_fake(torch_private.backends(group).get("cpu")):
        return "group", "the fake backend has no other ranks to connect to"
    if not _has_store(group):
        return "group", "this group has no store through which its ranks could find each other"
    if transport == "group":
        return "group", ""
    return "host", ""


def _has_store(group: dist.ProcessGroup) -> bool:
    store = group.get_group_store()
    return store is not None and type(addresses.innermost(store)) is not dist.Store


def _is_inherited(group: dist.ProcessGroup) -> bool:
    if jobs.is_registered(group):
        return dist.group.WORLD in process.inherited
    parents = [registry for registry in process.inherited if isinstance(registry, _Registry)]
    return any(key[0] == id(group) for registry in parents for key in registry.current)


def _retire(session: Session) -> None:
    """The group is gone. This runs wherever its last reference was dropped."""
    registry = shared(_Registry)
    registry.retired.add(session)
    registry.forget(session)
    session.transport.retire()

    def is_awaited(call: Call) -> bool:
        return not call.outcome or call.request.started + call.request.timeout > time.monotonic()

    workers.submit_blocking(partial(_end, {session}, math.inf, is_awaited, store_lives_on=False))


def _disconnect(session: Session) -> None:
    """Close a session's connections. It stays registered, so that it refuses later calls."""

    def finish() -> None:
        session.transport.wait_until_closed(store_lives_on=True)
        _fail_pending(session)

    session.transport.begin_closing(EXIT_TIMEOUT, exits=False)
    workers.submit_blocking(finish)


def _is_owed(call: Call) -> bool:
    """Return whether other ranks count on a call, as they do on all but an unmatched receive."""
    is_unmatched = isinstance(call.request.action, Receive) and call.phase == "sizes"
    return call.is_owed and not is_unmatched


def _end(
    sessions: set[Session],
    timeout: float,
    is_awaited: Callable[[Call], bool],
    store_lives_on: bool,
    exits: bool = False,
) -> None:
    began = time.monotonic()
    is_warning_due = exits
    try:
        for session in sessions:
            for callback in session.exit_callbacks.copy().values():
                callback()
        while True:
            awaited = _awaited(sessions, is_awaited)
            waited = time.monotonic() - began
            if not awaited or waited >= timeout:
                break
            if waited > _BRIEFLY and is_warning_due:
                is_warning_due = False
                logger.warning("exit is waiting up to %g s for %s", timeout, awaited)
            time.sleep(min(0.001 + waited / 10, 0.1, timeout - waited))
    finally:
        linger = min(began + timeout - time.monotonic(), EXIT_TIMEOUT)
        for session in sessions:
            session.is_closed = True
            session.transport.begin_closing(linger, exits)
        for session in sessions:
            _forget(session, store_lives_on)


def _awaited(sessions: set[Session], is_awaited: Callable[[Call], bool]) -> str | None:
    """Describe one thing that the sessions are still waiting for."""
    for session in sessions:
        # An exit callback submits its call before it is removed, so check the callbacks first.
        has_exit_callbacks = bool(session.exit_callbacks)
        pending = session.transport.pending.copy().values()
        calls = [call for call in pending if is_awaited(call) and not call.needs_this_thread()]
        if not session.is_closed and (calls or has_exit_callbacks):
            return calls[0].status() if calls else "a share, a map or an imap"
    return None


def _forget(session: Session, store_lives_on: bool) -> None:
    session.unwatch()
    session.transport.wait_until_closed(store_lives_on)
    shared(_Registry).forget(session)
    shared(_Registry).retired.discard(session)
    _fail_pending(session)


def _fail_pending(session: Session) -> None:
    for call in session.transport.pending.copy().values():
        call.deliver(call.closed_error())


def _at_exit(has_failed: bool) -> None:
    sessions = shared(_Registry).sessions()
    with contextlib.suppress(KeyboardInterrupt):
        if has_failed:  # Only tell the other ranks why a call of theirs is failing.
            _end(sessions, _BRIEFLY, lambda call: call.is_forfeit, store_lives_on=False, exits=True)
        else:
            _end(sessions, EXIT_TIMEOUT, _is_owed, store_lives_on=False, exits=True)
        # A thread that comes back from torch's C++ once the interpreter is finalising aborts it.
        began = time.monotonic()
        is_warning_due = True
        while not workers.stop(0.05, drop_callbacks=has_failed):
            completion.abandon()
            waited = time.monotonic() - began
            if waited > EXIT_TIMEOUT:
                break
            if waited > _BRIEFLY and is_warning_due:
                is_warning_due = False
                logger.warning(
                    "exit is waiting up to %g s for a callback or unpickling", EXIT_TIMEOUT
                )


process.on_exit(_at_exit)
