"""Checks the arguments of `collector`, `latest`, `stacks` and `shrink`, and starts each."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from asyncobj._api import actions, checks, sessions
from asyncobj._api.handle import ChannelBase, Handle, handle_for
from asyncobj._api.turn import OpeningTurn
from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.future import Future, future_of
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.session import Session
from asyncobj._compat.torch_private import eager
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective
from asyncobj._services.collector import Collector
from asyncobj._services.collector_ends import Reader, Sender
from asyncobj._services.latest import Ends, Latest
from asyncobj._services.standing import Standing
from asyncobj._services.subchannel import Subchannel

_STACKS_TIMEOUT = 5.0
_SHRINK_TIMEOUT = 30.0


def collector(
    channel: ChannelBase, root: int, max_buffered: int | None, timeout: Timeout
) -> Collector[Any]:
    turn = OpeningTurn(channel, "collector")
    ends = None
    try:
        session = turn.open_for_service()
        bound = math.inf
        if max_buffered is not None:
            bound = checks.byte_count(max_buffered, "max_buffered")
        context = actions.new_context(turn.handle, session, "collector", bound)
        rank = checks.index(root, "root", session.size)
        action = Collective(operations.COLLECTOR, rank, opens=context)
        ends = _collector_ends(turn.commit(action, {}, results.NOTHING, timeout))
        return Collector(*ends)
    except BaseException as error:
        turn.abandon(error)
        if turn.opening:  # The other ranks may have opened it, and would wait for this one.
            sender, reader = ends or _collector_ends(turn.opening)
            sender.abort(error)
            reader.discard(sender)
        raise


def _collector_ends(opening: Call) -> tuple[Sender, Reader]:
    opened = Subchannel(opening)
    return Sender(opened), Reader(opened)


def latest(channel: ChannelBase, root: int, timeout: Timeout) -> Latest[Any]:
    turn = OpeningTurn(channel, "latest")
    ends = None
    try:
        session = turn.open_for_service()
        context = actions.new_context(turn.handle, session, "latest", has_records=True)
        context.borrows = True
        rank = checks.index(root, "root", session.size)
        action = Collective(operations.LATEST, rank, opens=context)
        ends = Ends(turn.commit(action, {}, results.NOTHING, timeout))
        return Latest(ends)
    except BaseException as error:
        turn.abandon(error)
        if turn.opening:  # The other ranks may have opened it, and would wait for this one.
            ends = ends or Ends(turn.opening)
            ends.close()
        raise


@eager
def stacks(channel: ChannelBase, ranks: Iterable[int] | None, timeout: Timeout) -> Future[Any]:
    session, standing = _standing(handle_for(channel), "stacks")
    everyone = range(session.size) if ranks is None else ranks
    chosen = [checks.index(rank, "each of ranks", session.size) for rank in everyone]
    return future_of(standing.stacks(chosen, _or_default(timeout, _STACKS_TIMEOUT)))


@eager
def shrink(channel: ChannelBase, timeout: Timeout, new: Callable[[Handle], object]) -> Future[Any]:
    handle = handle_for(channel)
    session, standing = _standing(handle, "shrink")
    members = sessions.members_of(handle.resolve_group())
    context = handle.options.context

    def adopt(group: dist.ProcessGroup, ranks: list[int]) -> object:
        sessions.note_survivors(session, members, group, ranks)
        shrunk = dataclasses.replace(handle, group=group, transport="host")
        opened = shrunk.open()
        if opened and opened.transport.control:
            opened.transport.configure(context)
            # Running any event opens the transport. From then on this rank answers the others,
            # even if it is late for the first call.
            opened.transport.control.run(lambda: None, lambda: None)
        return new(shrunk)

    return future_of(standing.shrink(context.name, _or_default(timeout, _SHRINK_TIMEOUT), adopt))


def _standing(handle: Handle, name: str) -> tuple[Session, Standing]:
    session = handle.open()
    if not session:
        raise ValueError(f"this process is not a member of the group, so it has no {name}")
    handle.require_host(name, session)
    assert isinstance(session.standing, Standing)
    return session, session.standing


def _or_default(timeout: Timeout, default: float) -> float:
    limit = seconds(timeout)
    return default if limit is None else limit
