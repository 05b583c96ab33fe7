"""torch.distributed's six object calls, with `async_op`: a skin over Channel that fills lists."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch.distributed as dist

from asyncobj._api.channel import Channel
from asyncobj._protocol.call import Op
from asyncobj._runtime import options, sessions
from asyncobj._runtime.future import Future
from asyncobj._runtime.options import Device, Timeout
from asyncobj._runtime.request import Request
from asyncobj._torch import eager

T = TypeVar("T")
Group = dist.ProcessGroup | Channel | None


@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...


@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...


@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@eager
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None:
    """Fill `object_list` with every rank's `obj`. With `async_op`, return a future of the list."""

    def plan(call: Request) -> None:
        call.out = _output(object_list, "object_list", call.size)
        call.plan(obj)

    future = _call(
        group, Op.ALL_GATHER, "all_gather_object", plan, weights_only, timeout, map_location
    )
    return _answer(future, async_op)


@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...


@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T] | None]: ...


@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T] | None] | None: ...
@eager
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T] | None] | None:
    """Fill `dst`'s `object_gather_list` with every rank's `obj`.

    With `async_op`, return a future of the list, or of `None` on the other ranks.
    """

    def plan(call: Request) -> None:
        call.plan(obj, _group_rank(call, group, "dst", dst, group_dst))
        if call.rank == call.root:
            if object_gather_list is None:
                raise ValueError("object_gather_list must be given on the destination rank")
            call.out = _output(object_gather_list, "object_gather_list", call.size)
        elif object_gather_list:
            raise ValueError("object_gather_list must not be given on other ranks than dst")

    future = _call(group, Op.GATHER, "gather_object", plan, weights_only, timeout, map_location)
    return _answer(future, async_op)


@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...


@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...


@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@eager
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None:
    """Fill `object_list` with `src`'s. With `async_op`, return a future of the list."""

    def plan(call: Request) -> None:
        call.device = options.device(device, "device")
        call.plan(object_list, _group_rank(call, group, "src", src, group_src))
        call.each = True
        if call.rank == call.root:
            call.answer, call.wants_objects = _input(object_list), False
        else:
            call.out = _output(object_list, "object_list", 0)

    future = _call(
        group, Op.BROADCAST, "broadcast_object_list", plan, weights_only, timeout, map_location
    )
    return _answer(future, async_op)


@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...


@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...


@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@eager
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None:
    """Put each rank's entry of `src`'s input list first in that rank's output list.

    With `async_op`, return a future of the output list.
    """

    def plan(call: Request) -> None:
        root = _group_rank(call, group, "src", src, group_src)
        if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
            raise ValueError("scatter_object_output_list must be a list of at least one element")
        call.out = scatter_object_output_list
        call.plan(scatter_object_input_list, root)

    future = _call(
        group, Op.SCATTER, "scatter_object_list", plan, weights_only, timeout, map_location
    )
    return _answer(future, async_op)


@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
) -> None: ...


@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
) -> Future[None]: ...


@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
) -> Future[None] | None: ...
@eager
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
    """Send `object_list` to `dst`. With `async_op`, return a future. `use_batch` is ignored."""

    def plan(call: Request) -> None:
        call.address(_group_rank(call, group, "dst", dst, group_dst), 0)
        call.device = options.device(device, "device")
        call.objects, call.each = {call.root: _input(object_list)}, True

    future = _call(group, Op.SEND, "send_object_list", plan, weights_only, timeout, None)
    return _answer(future, async_op)


@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> int: ...


@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[int]: ...


@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[int] | int: ...
@eager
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
    """Fill `object_list` with the next list that `src` sends, and return `src`'s global rank.

    With `async_op`, return a future of that rank. `use_batch` is ignored.
    """

    def plan(call: Request) -> None:
        call.address(_group_rank(call, group, "src", src, group_src), 0)
        call.device = options.device(device, "device")
        call.out, call.each = _output(object_list, "object_list", 0), True
        members = _channel(group)._resolve()
        has_world = sessions.is_registered(members)
        call.answer = dist.get_global_rank(members, call.root) if has_world else call.root

    future = _call(group, Op.RECV, "recv_object_list", plan, weights_only, timeout, map_location)
    try:
        return future if async_op else future.wait()
    except BaseException:
        future._abandon()  # after Ctrl-C, nobody is left to take the message
        raise


_default: Channel | None = None


def _channel(group: Group) -> Channel:
    global _default
    if isinstance(group, Channel):
        return group
    if group is not None or not dist.is_gloo_available():
        return Channel(group)
    _default = _default or Channel()
    return _default


def _call(
    group: Group,
    op: Op,
    operation: str,
    plan: Callable[[Request], None],
    weights_only: bool,
    timeout: Timeout,
    map_location: Device,
) -> Future[Any]:
    def plan_with_options(call: Request) -> None:
        plan(call)
        if weights_only:  # Options refuses it beside a pickle_module
            call.weights_only = dataclasses.replace(call.options, weights_only=True).weights_only
        if map_location is not None:
            call.map_location = options.device(map_location, "map_location")

    return _channel(group)._call(op, timeout, plan_with_options, operation)


def _answer(future: Future[Any], async_op: bool) -> Future[Any] | None:
    if async_op:
        return future
    future.wait()
    return None


def _group_rank(call: Request, group: Group, name: str, rank: Any, group_rank: Any) -> int:
    """Return the rank within the group that `src` or `dst`, or its `group_` form, means."""
    if group_rank is not None:
        if rank is not None:
            raise ValueError(f"give {name} or group_{name}, not both")
        return options.index(group_rank, f"group_{name}", call.size)
    if rank is None and call.op >= Op.SEND:
        raise ValueError(f"give {name} or group_{name}")
    members = _channel(group)._resolve()
    if members is not dist.group.WORLD and (rank is not None or sessions.is_registered(members)):
        rank = dist.get_group_rank(members, rank or 0)
    return options.index(0 if rank is None else rank, name, call.size)


def _input(objects: Any) -> Any:
    if not hasattr(objects, "__len__"):
        raise TypeError(f"object_list must be a list, not {type(objects).__name__}")
    return objects


def _output(out: Any, name: str, length: int) -> Any:
    if not (hasattr(out, "__setitem__") and hasattr(out, "__len__")):
        raise TypeError(f"{name} must be a list, not {type(out).__name__}")
    if len(out) < length:
        raise ValueError(f"{name} has length {len(out)}, but the group has {length} ranks")
    return out
