"""Torch's six object calls, with `async_op`. Their typed overloads are in `overloads.pyi`."""

import operator
from typing import Any

import torch.distributed as dist

from asyncobj._api import actions, checks
from asyncobj._api.channel import Channel
from asyncobj._api.checks import Device
from asyncobj._api.turn import ReceiveTurn, SendTurn, Turn
from asyncobj._call import results
from asyncobj._call.future import Future
from asyncobj._call.options import Timeout
from asyncobj._codec.dump import Items
from asyncobj._protocol import operations
from asyncobj._protocol.requests import EVERYONE, Collective

Group = dist.ProcessGroup | Channel | None


def all_gather_object(
    object_list: list[Any],
    obj: Any,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[Any]] | None:
    """Gather one object from each rank into a list, on every rank.

    Args:
        object_list: the list to fill, with an entry for each rank.
        obj: this rank's object.
        group: a process group, or a `Channel` whose options then apply.
        weights_only: whether to unpickle with torch's restricted loader.
        async_op: whether to return a future in place of waiting.
        timeout: seconds or a `timedelta`. The default is the group's.
        map_location: the device for every tensor that arrives.

    Returns:
        With `async_op`, a future of `object_list`. Otherwise `None`.

    Raises:
        TypeError, ValueError: an argument is wrong.
        AsyncObjError: another rank failed, is late, is lost or made a different call.

    Example:
        >>> from asyncobj.testing import run_ranks
        >>> def gather(channel):
        ...     out = [None, None]
        ...     future = all_gather_object(out, f"from {channel.rank}", channel, async_op=True)
        ...     return future.wait()
        >>> run_ranks(gather, size=2)
        [['from 0', 'from 1'], ['from 0', 'from 1']]
    """
    turn = Turn(group, "all_gather_object")
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op)
        builder = results.fill(checks.output_list(object_list, "object_list", session.size))
        action, overrides = Collective(operations.ALL_GATHER), (weights_only, map_location, None)
        result = turn.start(action, {EVERYONE: obj}, builder, timeout, async_op, overrides)
        return result if async_op else None
    except BaseException as error:
        turn.abandon(error)
        raise


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[Any] | None] | None:
    """Gather one object from each rank into a list, on one rank.

    Args:
        obj: this rank's object.
        object_gather_list: the list to fill, on the destination. Elsewhere it must be `None`.
        dst: the destination's global rank. The default is 0.
        group_dst: the destination's rank within the group, in place of `dst`.
        group, weights_only, async_op, timeout, map_location: see `all_gather_object`.

    Returns:
        With `async_op`, a future of the list, or of `None` on other ranks. Otherwise `None`.

    Raises:
        TypeError, ValueError: an argument is wrong.
        AsyncObjError: another rank failed, is late, is lost or made a different call.

    Example:
        >>> def gather(channel):
        ...     out = [None, None] if channel.rank == 0 else None
        ...     gather_object(f"from {channel.rank}", out, dst=0, group=channel)
        ...     return out
        >>> run_ranks(gather, size=2)
        [['from 0', 'from 1'], None]
    """
    turn = Turn(group, "gather_object")
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op)
        root = actions.group_rank(turn.handle, session, "dst", dst, group_dst)
        builder = _gather_builder(object_gather_list, session.rank == root, session.size)
        action, overrides = Collective(operations.GATHER, root), (weights_only, map_location, None)
        result = turn.start(action, {root: obj}, builder, timeout, async_op, overrides)
        return result if async_op else None
    except BaseException as error:
        turn.abandon(error)
        raise


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[Any]] | None:
    """Fill every rank's list with the objects of one rank's.

    Args:
        object_list: the objects, on the source. Elsewhere, a list of the same length to fill.
        src: the source's global rank. The default is 0.
        device: where the backend's buffers go, on `transport="group"`.
        group_src: the source's rank within the group, in place of `src`.
        group, weights_only, async_op, timeout, map_location: see `all_gather_object`.

    Returns:
        With `async_op`, a future of `object_list`. Otherwise `None`.

    Raises:
        TypeError, ValueError: an argument is wrong, or the lists differ in length.
        AsyncObjError: another rank failed, is late, is lost or made a different call.

    Example:
        >>> def broadcast(channel):
        ...     settings = [{"lr": 0.1}, "run 7"] if channel.rank == 0 else [None, None]
        ...     broadcast_object_list(settings, src=0, group=channel)
        ...     return settings
        >>> run_ranks(broadcast, size=2)
        [[{'lr': 0.1}, 'run 7'], [{'lr': 0.1}, 'run 7']]
    """
    turn = Turn(group, "broadcast_object_list")
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op)
        root = actions.group_rank(turn.handle, session, "src", src, group_src)
        objects = {}
        if session.rank == root:
            objects[EVERYONE] = Items(checks.input_list(object_list))
            builder = results.constant(object_list)
        else:
            out = checks.output_list(object_list, "object_list", 0)
            builder = results.replace_items(out, lambda _: out)
        action = Collective(operations.BROADCAST, root, keeps_own=False)
        overrides = weights_only, map_location, device
        result = turn.start(action, objects, builder, timeout, async_op, overrides)
        return result if async_op else None
    except BaseException as error:
        turn.abandon(error)
        raise


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[Any]] | None:
    """Give each rank its own entry of one rank's list.

    Args:
        scatter_object_output_list: a list whose first entry becomes this rank's object.
        scatter_object_input_list: one object for each rank, on the source.
        src: the source's global rank. The default is 0.
        group_src: the source's rank within the group, in place of `src`.
        group, weights_only, async_op, timeout, map_location: see `all_gather_object`.

    Returns:
        With `async_op`, a future of the output list. Otherwise `None`.

    Raises:
        TypeError, ValueError: an argument is wrong.
        AsyncObjError: another rank failed, is late, is lost or made a different call.

    Example:
        >>> def scatter(channel):
        ...     out, objects = [None], ["a", "b"] if channel.rank == 0 else None
        ...     scatter_object_list(out, objects, src=0, group=channel)
        ...     return out
        >>> run_ranks(scatter, size=2)
        [['a'], ['b']]
    """
    turn = Turn(group, "scatter_object_list")
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op)
        root = actions.group_rank(turn.handle, session, "src", src, group_src)
        out = scatter_object_output_list
        if not isinstance(out, list) or not out:
            raise ValueError(
                "Expected argument scatter_object_output_list to be a list of size at least 1."
            )
        if session.rank == root and scatter_object_input_list is None:
            raise ValueError("source rank must provide non-None scatter_object_input_list")
        objects = actions.objects_of(session, operations.SCATTER, scatter_object_input_list, root)
        action, overrides = Collective(operations.SCATTER, root), (weights_only, map_location, None)
        result = turn.start(action, objects, results.fill(out), timeout, async_op, overrides)
        return result if async_op else None
    except BaseException as error:
        turn.abandon(error)
        raise


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
) -> Future[None] | None:
    """Send a list of objects to one rank.

    Args:
        object_list: the objects.
        dst: the destination's global rank.
        device: where the backend's buffers go, on `transport="group"`.
        group_dst: the destination's rank within the group, in place of `dst`.
        use_batch: ignored.
        group, weights_only, async_op, timeout: see `all_gather_object`.

    Returns:
        With `async_op`, a future that is done once the list is sent. Otherwise `None`.

    Raises:
        TypeError, ValueError: an argument is wrong.
        AsyncObjError: the destination is late or lost.

    Example:
        >>> def greet(channel):
        ...     if channel.rank == 0:
        ...         return send_object_list(["hello"], dst=1, group=channel)
        ...     out = [None]
        ...     recv_object_list(out, src=0, group=channel)
        ...     return out
        >>> run_ranks(greet, size=2)
        [None, ['hello']]
    """
    turn = SendTurn(group, "send_object_list", actions.TorchAddress(dst, group_dst))
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op)
        action = turn.action()
        objects = {action.peer: Items(checks.input_list(object_list))}
        overrides = weights_only, None, device
        return turn.start(action, objects, results.NOTHING, timeout, async_op, overrides)
    except BaseException as error:
        turn.abandon(error)
        raise


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[int] | int:
    """Fill a list with the next list that a rank sends.

    Args:
        object_list: the list to fill, as long as the sender's.
        src: the source's global rank. With neither this nor `group_src`, any rank will do.
        device: where the backend's buffers go, on `transport="group"`.
        group_src: the source's rank within the group, in place of `src`.
        use_batch: ignored.
        group, weights_only, async_op, timeout, map_location: see `all_gather_object`.

    Returns:
        The sender's global rank, or with `async_op` a future of it.

    Raises:
        TypeError, ValueError: an argument is wrong, or the lists differ in length.
        AsyncObjError: the source failed, is late or is lost.

    Example:
        >>> def greet(channel):
        ...     if channel.rank == 1:
        ...         return send_object_list(["hello"], dst=0, group=channel)
        ...     out = [None]
        ...     sender = recv_object_list(out, group=channel)
        ...     return sender, out
        >>> run_ranks(greet, size=2)
        [(1, ['hello']), None]
    """
    turn = ReceiveTurn(group, "recv_object_list")
    try:
        session = turn.open()
        if session is None:
            return turn.skip(async_op, result=-1)
        if src is None and group_src is None:
            action = actions.receive_any(turn.handle, session, 0)
        else:
            peer = actions.group_rank(turn.handle, session, "src", src, group_src)
            action = actions.receive(turn.handle, session, peer, 0)
        out = checks.output_list(object_list, "object_list", 0)
        builder = results.replace_items(out, session.global_ranks.__getitem__)
        overrides = weights_only, map_location, device
        return turn.start(action, {}, builder, timeout, async_op, overrides)
    except BaseException as error:
        turn.abandon(error)
        raise


def _gather_builder(out: list[Any] | None, is_root: bool, size: int) -> results.Builder:
    if is_root and (out is None or operator.length_hint(out, 1) == 0):
        raise ValueError(
            "object_gather_list must be given on the destination rank (Argument "
            "``gather_list`` must be specified on destination rank.)"
        )
    if is_root:
        return results.fill(checks.output_list(out, "object_gather_list", size))
    if out:
        raise ValueError(
            "object_gather_list must not be given on other ranks than dst (Argument "
            "``gather_list`` must NOT be specified on non-destination ranks.)"
        )
    return results.NOTHING
