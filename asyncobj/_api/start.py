"""How every public call begins: find its session, check its arguments, submit it.

A collective or a send takes its turn whatever is raised, at whatever line. A receive has no turn,
and leaves its message for the next one.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from asyncobj._api import checks
from asyncobj._api.checks import Device
from asyncobj._api.handle import ChannelBase, Handle, handle_for, override
from asyncobj._call.call import Call
from asyncobj._call.future import finished, future_of, let_dropped_receives_end
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import hand_over
from asyncobj._call.receive import ReceiveCall
from asyncobj._call.results import Builder
from asyncobj._call.session import Session
from asyncobj._compat.torch_private import eager
from asyncobj._protocol.operations import FORFEIT, Operation, Receivers
from asyncobj._protocol.requests import (
    EVERYONE,
    MAX_TAG,
    Action,
    Collective,
    Context,
    Receive,
    Send,
)
from asyncobj._runtime import call_site

Target = ChannelBase | dist.ProcessGroup | None
# What a call does, the objects that it sends by destination, and how it builds its result.
Checked = tuple[Action, Mapping[int, object], Builder]
Check = Callable[[Handle, Session], Checked]
# A call's own `weights_only`, `map_location` and `device`.
Overrides = tuple[bool, Device, Device]

T = TypeVar("T")


def start(
    group: Target,
    name: str,
    timeout: Timeout,
    check: Check,
    async_op: bool = True,
    overrides: Overrides | None = None,
    forfeit: Callable[[Handle, Session], Action | None] = lambda _, __: Collective(FORFEIT),
) -> Any:
    """Make a collective or a send. `forfeit` gives the action that tells others of a failure."""
    calls: list[Call] = []
    try:
        result = _run(calls, group, name, timeout, check, async_op, overrides)
        return result if async_op else None
    except BaseException as error:
        _take_turn(calls, group, name, forfeit, error)
        raise


def start_receive(
    group: Target,
    name: str,
    timeout: Timeout,
    check: Check,
    async_op: bool = True,
    overrides: Overrides | None = None,
    non_member_result: int | None = None,
) -> Any:
    def take(calls: list[Call]) -> object:
        let_dropped_receives_end()
        return _run(calls, group, name, timeout, check, async_op, overrides, non_member_result)

    return hand_over([], take, _give_back)


def _give_back(call: Call) -> None:
    assert isinstance(call, ReceiveCall)
    call.give_back()


def start_service(
    group: Target,
    name: str,
    timeout: Timeout,
    check: Check,
    run: Callable[[Call], T],
    give_up: Callable[[Call, BaseException], object],
) -> T:
    """Make a collective that opens a channel of its own, and return what `run` makes of it."""
    calls: list[Call] = []
    try:
        if not (opening := _submit(calls, group, name, timeout, check)):
            raise ValueError(f"this process is not a member of the group, so it has no {name}")
        return run(opening)
    except BaseException as error:
        _take_turn(calls, group, name, _forfeit_on_host, error)
        if calls:
            give_up(calls[0], error)
        raise


@eager
def _run(
    calls: list[Call],
    group: Target,
    name: str,
    timeout: Timeout,
    check: Check,
    async_op: bool,
    overrides: Overrides | None,
    non_member_result: int | None = None,
) -> object:
    if not (call := _submit(calls, group, name, timeout, check, not async_op, overrides)):
        call_site.warn(f"{name} does nothing on a rank that does not belong to the given group")
        return finished(non_member_result) if async_op else non_member_result
    if async_op:
        return future_of(call)
    call.wait()
    return call.read()


def _submit(
    calls: list[Call],
    group: Target,
    name: str,
    timeout: Timeout,
    check: Check,
    is_blocking: bool = False,
    overrides: Overrides | None = None,
) -> Call | None:
    if sys.is_finalizing():
        raise RuntimeError(f"{name} cannot run, because the interpreter is shutting down")
    handle = handle_for(group)
    if (session := handle.open()) is None:
        return None
    options = override(handle.options, *overrides) if overrides else handle.options
    action, objects, builder = check(handle, session)
    if options.context.name:
        handle.require_host("a name", session)
    site = call_site.find(known_depth=4)
    kind = ReceiveCall if isinstance(action, Receive) else Call
    call = kind(session, options, name, action, builder, seconds(timeout), is_blocking, site)
    calls.append(call)
    call.submit(objects)
    return call


@eager
def _take_turn(
    calls: list[Call],
    group: Target,
    name: str,
    forfeit: Callable[[Handle, Session], Action | None],
    error: BaseException,
) -> None:
    if sys.is_finalizing():
        return
    # If the group or the peer is itself at fault, there is nobody to tell.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if calls:
            return calls[0].abandon(error)
        handle = handle_for(group)
        if (session := handle.open()) and (action := forfeit(handle, session)):
            if handle.options.context.name:
                handle.require_host("a name", session)
            Call(session, handle.options, name, action).abandon(error)


def _forfeit_on_host(_: Handle, session: Session) -> Action | None:
    return Collective(FORFEIT) if session.kind == "host" else None


def collective(
    session: Session, operation: Operation, obj: object, root: object, builder: Builder
) -> tuple[Collective, Mapping[int, object], Builder]:
    """Check a collective in which this rank gives `obj`, if the operation's row says so."""
    root = checks.index(root, "root", session.size)
    objects: dict[int, object] = {}
    if operation.sends(session.rank, root):
        if operation.receivers is Receivers.ONE_EACH:
            objects = dict(enumerate(checks.one_per_rank(obj, session.size)))
        else:
            objects = {root if operation.receivers is Receivers.ROOT else EVERYONE: obj}
    return Collective(operation, root), objects, builder


def new_context(
    handle: Handle,
    session: Session,
    name: str,
    max_buffered: float = math.inf,
    has_records: bool = False,
) -> Context:
    """Return the channel that a service is to open. One record may hold many small objects."""
    handle.require_host(f"{'an' if name == 'imap' else 'a'} {name}", session)
    context = handle.options.context
    max_bytes = max(context.max_bytes, 2**20 * has_records)
    return Context(context.name, 0, max_bytes, max_buffered, buffers_large=True)


def send_action(handle: Handle, session: Session, peer: object, tag: object) -> Send:
    return Send(_peer(handle, session, peer, "destination"), _tag(handle, session, tag))


def receive_action(handle: Handle, session: Session, peer: object, tag: object) -> Receive:
    return Receive(_peer(handle, session, peer, "source"), _tag(handle, session, tag))


def receive_any_action(handle: Handle, session: Session, tag: object) -> Receive:
    handle.require_host("an any-source receive (Must specify global_rank or group_rank)", session)
    return Receive(None, _tag(handle, session, tag))


def _peer(handle: Handle, session: Session, peer: object, role: str) -> int:
    rank = checks.index(peer, "peer", session.size)
    if rank == session.rank:
        torchs = f"Invalid {role} rank: {role} rank should not be the same as the rank of the "
        handle.require_host(f"this rank as its own peer ({torchs}current process.)", session)
    return rank


def _tag(handle: Handle, session: Session, tag: object) -> int:
    if tag != 0:
        handle.require_host("a tag", session)
    return checks.index(tag, "tag", MAX_TAG + 1)
