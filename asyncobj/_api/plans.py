"""What a public call is to do, as data. Making a plan has no effect and checks nothing.

Public functions only return a plan, and `_call.operation` carries it out. So a call that is
interrupted at any line can be planned again, and still give up its turn in good order.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from typing_extensions import NamedTuple

from asyncobj._api import checks
from asyncobj._api.sessions import Session
from asyncobj._call.options import Handle
from asyncobj._call.results import Builder
from asyncobj._protocol.operations import FORFEIT, Operation, Receivers
from asyncobj._protocol.requests import (
    EVERYONE,
    MAX_TAG,
    Action,
    Collective,
    Contribution,
    Receive,
    Send,
)

R_co = TypeVar("R_co", covariant=True)


class Task(NamedTuple):
    """A call whose arguments have been checked."""

    action: Action
    objects: Mapping[int, object]  # By destination.
    rule: Builder
    each: bool = False  # Whether an object is a list whose items are pickled apart.
    device: torch.device | None = None  # Where the user wants the backend's buffers.
    overrides: Mapping[str, Any] | None = None  # The options that this call's arguments change.
    encoded: Contribution | None = None  # What to send in place of pickled objects.


def forfeit_turn(_: Session) -> Action:
    return Collective(FORFEIT)


def tell_nobody(_: Session) -> None:
    """A receive that fails leaves its message for the next one."""


class Plan(NamedTuple, Generic[R_co]):
    """`R_co` is what the public call returns."""

    handle: Handle
    name: str
    timeout: checks.Timeout
    check: Callable[[Session], Task]
    # This gives the action by which a failed call tells the others, or None if it tells nobody.
    forfeit: Callable[[Session], Action | None] = forfeit_turn
    blocks: bool = False
    returns_result: bool = False  # Whether a blocking call returns its result, and not None.
    # This makes what the call returns out of its delivery, if that is not just a future.
    wrap: Callable[..., R_co] | None = None
    refusal: BaseException | None = None  # With this the call is not made, and its future fails.


def collective(
    session: Session, operation: Operation, obj: object, root: object, rule: Builder
) -> Task:
    """Return the task of a collective in which this rank gives `obj`, if the table says so."""
    root = checks.index(root, "root", session.size)
    objects: dict[int, object] = {}
    if operation.sends(session.rank, root):
        if operation.receivers is Receivers.ONE_EACH:
            objects = dict(enumerate(checks.one_per_rank(obj, session.size)))
        else:
            objects = {root if operation.receivers is Receivers.ROOT else EVERYONE: obj}
    return Task(Collective(operation, root), objects, rule)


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
