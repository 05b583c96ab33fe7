"""Turns a call's roots, peers and tags into what it asks of the transport, or raises for them."""

import math
from typing import Any, NamedTuple

import torch.distributed as dist

from asyncobj._api import checks
from asyncobj._api.handle import Handle
from asyncobj._call.session import Session
from asyncobj._host.connect.jobs import is_of_threads, is_registered
from asyncobj._protocol.operations import Operation, Receivers
from asyncobj._protocol.requests import EVERYONE, MAX_TAG, Context, Receive, Send


def objects_of(session: Session, operation: Operation, obj: object, root: int) -> dict[int, object]:
    """Return what this rank sends in a collective for which it has given `obj`, by destination."""
    if not operation.sends(session.rank, root):
        return {}
    if operation.receivers is Receivers.ALL:
        return {EVERYONE: obj}
    if operation.receivers is Receivers.ROOT:
        return {root: obj}
    return dict(enumerate(checks.one_per_rank(obj, session.size)))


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
    max_bytes = max(context.max_bytes, 2**20) if has_records else context.max_bytes
    return Context(context.name, 0, max_bytes, max_buffered, buffers_large=True)


class PeerAddress(NamedTuple):
    """Where `Channel.send` is to send, as the user has given it."""

    peer: object
    tag: object

    def check(self, handle: Handle, session: Session) -> Send:
        return Send(
            _peer(handle, session, self.peer, "destination"), _tag(handle, session, self.tag)
        )


class TorchAddress(NamedTuple):
    """Where `send_object_list` is to send, as the user has given it."""

    dst: object
    group_dst: object

    def check(self, handle: Handle, session: Session) -> Send:
        if self.dst is None and self.group_dst is None:
            raise ValueError("give dst or group_dst (Must specify global_rank or group_rank)")
        peer = group_rank(handle, session, "dst", self.dst, self.group_dst)
        return Send(_peer(handle, session, peer, "destination"))


Address = PeerAddress | TorchAddress


def receive(handle: Handle, session: Session, peer: object, tag: object) -> Receive:
    return Receive(_peer(handle, session, peer, "source"), _tag(handle, session, tag))


def receive_any(handle: Handle, session: Session, tag: object) -> Receive:
    handle.require_host("an any-source receive (Must specify global_rank or group_rank)", session)
    return Receive(None, _tag(handle, session, tag))


def group_rank(handle: Handle, session: Session, name: str, rank: Any, in_group: Any) -> int:
    """Return the rank within the group that `src` or `dst`, or its `group_` form, means."""
    if in_group is not None:
        if rank is not None:
            raise ValueError(
                f"give {name} or group_{name}, not both (Can't specify both group_rank and "
                "global_rank)"
            )
        return checks.index(in_group, f"group_{name}", session.size)
    group = handle.group
    if group is not None and session.origin != id(group):  # Torch knows no group from `shrink`.
        if (rank or 0) not in session.global_ranks:
            raise ValueError(f"{name}={rank or 0} is not among the ranks {session.global_ranks}")
        return session.global_ranks.index(rank or 0)
    if group not in (None, dist.group.WORLD) and (rank is not None or is_registered(group)):
        assert group
        if not is_of_threads(group):
            rank = dist.get_group_rank(group, rank or 0)
    return checks.index(0 if rank is None else rank, name, session.size)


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
