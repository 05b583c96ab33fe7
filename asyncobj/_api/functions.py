"""Torch's six object calls, with `async_op`. Their typed overloads are in `overloads.pyi`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from asyncobj._api import checks, plans
from asyncobj._api.channel import Channel, handle_of
from asyncobj._api.checks import Device, Timeout
from asyncobj._api.plans import Plan, Task
from asyncobj._api.sessions import Session
from asyncobj._api.start import operation
from asyncobj._call import results
from asyncobj._call.future import Future
from asyncobj._call.options import Handle
from asyncobj._host.connect.jobs import is_registered
from asyncobj._protocol import operations as table
from asyncobj._protocol.requests import EVERYONE, Collective, Send

Group = dist.ProcessGroup | Channel | None
Check = Callable[[Session], Task]


@operation
def all_gather_object(
    object_list: list[Any],
    obj: Any,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Plan[Future[list[Any]] | None]:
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
        >>> out = [None]
        >>> future = all_gather_object(out, {"loss": 0.5}, async_op=True)
        >>> future.wait()
        [{'loss': 0.5}]
    """

    @_overriding(weights_only, map_location)
    def check(session: Session) -> Task:
        rule = results.fill(checks.output_list(object_list, "object_list", session.size))
        return plans.collective(session, table.ALL_GATHER, obj, 0, rule)

    return Plan(handle_for(group), "all_gather_object", timeout, check, blocks=not async_op)


@operation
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
) -> Plan[Future[list[Any] | None] | None]:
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
        >>> out = [None]
        >>> gather_object("mine", out, dst=0)
        >>> out
        ['mine']
    """
    handle = handle_for(group)

    @_overriding(weights_only, map_location)
    def check(session: Session) -> Task:
        root, rule = _group_rank(handle, session, "dst", dst, group_dst), results.NOTHING
        if session.rank == root:
            if object_gather_list is None or operator.length_hint(object_gather_list, 1) == 0:
                raise ValueError(
                    "object_gather_list must be given on the destination rank (Argument "
                    "``gather_list`` must be specified on destination rank.)"
                )
            out = checks.output_list(object_gather_list, "object_gather_list", session.size)
            rule = results.fill(out)
        elif object_gather_list:
            raise ValueError(
                "object_gather_list must not be given on other ranks than dst (Argument "
                "``gather_list`` must NOT be specified on non-destination ranks.)"
            )
        return plans.collective(session, table.GATHER, obj, root, rule)

    return Plan(handle, "gather_object", timeout, check, blocks=not async_op)


@operation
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
) -> Plan[Future[list[Any]] | None]:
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
        >>> settings = [{"lr": 0.1}, "run 7"]
        >>> broadcast_object_list(settings, src=0)
    """
    handle = handle_for(group)

    @_overriding(weights_only, map_location)
    def check(session: Session) -> Task:
        root = _group_rank(handle, session, "src", src, group_src)
        action = Collective(table.BROADCAST, root, keeps_own=False)
        if session.rank == root:
            objects, rule = (
                {EVERYONE: checks.input_list(object_list)},
                results.constant(object_list),
            )
        else:
            out = checks.output_list(object_list, "object_list", 0)
            objects, rule = {}, results.replace_items(out, lambda _: out)
        return Task(action, objects, rule, each=True, device=checks.device(device, "device"))

    return Plan(handle, "broadcast_object_list", timeout, check, blocks=not async_op)


@operation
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
) -> Plan[Future[list[Any]] | None]:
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
        >>> out = [None]
        >>> scatter_object_list(out, ["for rank 0"], src=0)
        >>> out
        ['for rank 0']
    """
    handle, out = handle_for(group), scatter_object_output_list

    @_overriding(weights_only, map_location)
    def check(session: Session) -> Task:
        root = _group_rank(handle, session, "src", src, group_src)
        if not isinstance(out, list) or not out:
            raise ValueError(
                "Expected argument scatter_object_output_list to be a list of size at least 1."
            )
        if session.rank == root and scatter_object_input_list is None:
            raise ValueError("source rank must provide non-None scatter_object_input_list")
        rule = results.fill(out)
        return plans.collective(session, table.SCATTER, scatter_object_input_list, root, rule)

    return Plan(handle, "scatter_object_list", timeout, check, blocks=not async_op)


@operation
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
) -> Plan[Future[None] | None]:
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
        >>> send_object_list(["hello"], dst=0)
        >>> recv_object_list([None], src=0)
        0
    """
    handle = handle_for(group)

    def address(session: Session) -> Send:
        if dst is None and group_dst is None:
            raise ValueError("give dst or group_dst (Must specify global_rank or group_rank)")
        peer = _group_rank(handle, session, "dst", dst, group_dst)
        return plans.send_action(handle, session, peer, 0)

    @_overriding(weights_only, None)
    def check(session: Session) -> Task:
        action = address(session)
        objects = {action.peer: checks.input_list(object_list)}
        on_device = checks.device(device, "device")
        return Task(action, objects, results.NOTHING, each=True, device=on_device)

    return Plan(handle, "send_object_list", timeout, check, address, blocks=not async_op)


@operation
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
) -> Plan[Future[int] | int]:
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
        >>> send_object_list(["hello"], dst=0)
        >>> out = [None]
        >>> recv_object_list(out), out
        (0, ['hello'])
    """
    handle = handle_for(group)

    @_overriding(weights_only, map_location)
    def check(session: Session) -> Task:
        if src is None and group_src is None:
            action = plans.receive_any_action(handle, session, 0)
        else:
            peer = _group_rank(handle, session, "src", src, group_src)
            action = plans.receive_action(handle, session, peer, 0)
        out = checks.output_list(object_list, "object_list", 0)
        rule = results.replace_items(out, session.global_ranks.__getitem__)
        return Task(action, {}, rule, device=checks.device(device, "device"))

    name, forfeit = "recv_object_list", plans.tell_nobody
    return Plan(handle, name, timeout, check, forfeit, blocks=not async_op, returns_result=True)


def handle_for(group: Group) -> Handle:
    if isinstance(group, Channel):
        return handle_of(group)
    default = _default_handle(dist.is_gloo_available())
    return default if group is None else default._replace(group=checks.group(group))


@functools.cache
def _default_handle(has_gloo: bool) -> Handle:
    return handle_of(Channel())


def _overriding(weights_only: bool, map_location: Device) -> Callable[[Check], Check]:
    """Make a task carry the options that the call's own arguments have set."""

    def check_with_overrides(check: Check, session: Session) -> Task:
        overrides: dict[str, object] = {"weights_only": True} if weights_only else {}
        if map_location is not None:
            overrides["map_location"] = checks.device(map_location, "map_location")
        return check(session)._replace(overrides=overrides)

    if not weights_only and map_location is None:
        return lambda check: check
    return lambda check: functools.partial(check_with_overrides, check)


def _group_rank(handle: Handle, session: Session, name: str, rank: Any, group_rank: Any) -> int:
    """Return the rank within the group that `src` or `dst`, or its `group_` form, means."""
    if group_rank is not None:
        if rank is not None:
            raise ValueError(
                f"give {name} or group_{name}, not both (Can't specify both group_rank and "
                "global_rank)"
            )
        return checks.index(group_rank, f"group_{name}", session.size)
    group = handle.group
    if group not in (None, dist.group.WORLD) and (rank is not None or is_registered(group)):
        assert group
        rank = dist.get_group_rank(group, rank or 0)
    return checks.index(0 if rank is None else rank, name, session.size)
