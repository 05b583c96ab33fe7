"""Channel: every operation as a method that returns a future, and the one way into the runtime."""

import dataclasses
import operator
import pickle
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeVar

import torch.distributed as dist

from asyncobj._api.collector import Collector
from asyncobj._protocol.call import Op
from asyncobj._runtime import call_site, options, sessions
from asyncobj._runtime.future import Future, finished
from asyncobj._runtime.options import Device, Options, Timeout
from asyncobj._runtime.request import Request
from asyncobj._torch import eager

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PendingCall:
    """A call that has not finished. `age` is in seconds."""

    operation: str
    call_site: str
    age: float


class Channel:
    """Object operations on one process group, each returning a `Future` at once.

    Handles with the same group and name share one call order, in which every rank must make the
    same collectives. Different names are independent. With no process group there is one rank.

    Args:
        group: the process group; `None` is whichever is the default at the time of each call.
        name: the call order to use.
        transport: `"host"` for private connections, `"group"` for the group's own backend, or
            `"auto"`. Members must agree.
        timeout: for each call; the default is the group's.
        map_location: the device for every tensor that arrives.
        weights_only: unpickle with torch's restricted loader.
        pickle_module: `cloudpickle` or the like.
        copy: `False` lends tensor and array memory until the call has left `pending()`.
        max_bytes: the largest object to send or receive.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        name: str = "",
        *,
        transport: Literal["auto", "host", "group"] = "auto",
        timeout: Timeout = None,
        map_location: Device = None,
        weights_only: bool = False,
        pickle_module: ModuleType = pickle,
        copy: bool = True,
        max_bytes: int = 32 * 2**30,
    ) -> None:
        self._group = checked_group(group)
        self._transport = _choose_transport(transport)
        self._options = Options(
            name,
            options.seconds(timeout),
            options.device(map_location, "map_location"),
            bool(weights_only),
            pickle_module,
            bool(copy),
            max_bytes,
        )
        self._refuse_on_group_transport("a name", name != "")

    @property
    def rank(self) -> int:
        """This process's rank within the group, or -1 if it is not a member."""
        group = self._resolve()
        return 0 if group is None else -1 if is_outsider(group) else group.rank()

    @property
    def size(self) -> int:
        """The number of ranks in the group, or -1 if this process is not a member."""
        group = self._resolve()
        return 1 if group is None else -1 if is_outsider(group) else group.size()

    @eager
    def all_gather(self, obj: T, *, timeout: Timeout = None) -> Future[list[T]]:
        """Give every rank a list of each rank's `obj`."""
        return self._call(Op.ALL_GATHER, timeout, lambda call: call.plan(obj))

    @eager
    def gather(self, obj: T, root: int = 0, *, timeout: Timeout = None) -> Future[list[T] | None]:
        """Give `root` a list of each rank's `obj`, and the others `None`."""
        return self._call(Op.GATHER, timeout, lambda call: call.plan(obj, root))

    @eager
    def broadcast(
        self, obj: T | None = None, root: int = 0, *, timeout: Timeout = None
    ) -> Future[T]:
        """Give every rank a copy of `root`'s `obj`."""
        return self._call(Op.BROADCAST, timeout, lambda call: call.plan(obj, root))

    @eager
    def scatter(
        self, objs: Sequence[T] | None = None, root: int = 0, *, timeout: Timeout = None
    ) -> Future[T]:
        """Give each rank its own entry of `root`'s `objs`."""
        return self._call(Op.SCATTER, timeout, lambda call: call.plan(objs, root))

    @eager
    def all_to_all(self, objs: Sequence[T], *, timeout: Timeout = None) -> Future[list[T]]:
        """Give each rank a list of its own entry from every rank's `objs`."""
        return self._call(Op.ALL_TO_ALL, timeout, lambda call: call.plan(objs))

    @eager
    def reduce(
        self,
        obj: T,
        op: Callable[[T, T], T] = operator.add,
        root: int = 0,
        *,
        timeout: Timeout = None,
    ) -> Future[T | None]:
        """Give `root` every rank's `obj` folded with `op` in rank order, and the others `None`."""
        return self._call(Op.REDUCE, timeout, lambda call: _plan_fold(call, obj, op, root))

    @eager
    def all_reduce(
        self, obj: T, op: Callable[[T, T], T] = operator.add, *, timeout: Timeout = None
    ) -> Future[T]:
        """Give every rank every rank's `obj` folded with `op` in rank order."""
        return self._call(Op.ALL_REDUCE, timeout, lambda call: _plan_fold(call, obj, op, 0))

    @eager
    def barrier(self, *, timeout: Timeout = None) -> Future[None]:
        """Complete once every rank has called it. Also the way to connect early."""
        return self._call(Op.BARRIER, timeout, Request.plan)

    @eager
    def send(
        self, obj: object, peer: int, tag: int = 0, *, timeout: Timeout = None
    ) -> Future[None]:
        """Send `obj` to `peer`. It arrives even if the future is dropped."""
        return self._call(Op.SEND, timeout, lambda call: self._plan_message(call, peer, tag, obj))

    @eager
    def recv(self, peer: int, tag: int = 0, *, timeout: Timeout = None) -> Future[Any]:
        """Receive the next object that `peer` sends with `tag`. A cancelled await withdraws it."""
        return self._call(Op.RECV, timeout, lambda call: self._plan_message(call, peer, tag))

    @eager
    def collector(self, root: int = 0, *, timeout: Timeout = None) -> Collector[Any]:
        """Open a stream of items from every rank to `root`. Every rank calls this.

        `timeout` bounds the opening, each `put`, and the root's wait for each next item.
        """
        self._refuse_on_group_transport("a collector", True)
        group = self._resolve()
        if is_outsider(group):
            raise ValueError("this process is not a member of the group, so it has no collector")
        opening = self._start(group, Op.COLLECTOR, timeout, lambda call: call.plan(root=root))
        return Collector(opening, group)

    def pending(self) -> list[PendingCall]:
        """Return the unfinished calls of this group and name, oldest first."""
        transport = sessions.find(self._resolve(), self._kind())
        calls = list(transport.pending) if transport else []
        now = time.monotonic()
        return [
            PendingCall(call.operation, call.call_site, now - call.started)
            for call in calls
            if call.channel == self._options.channel and not (call.opener and call.op is Op.RECV)
        ]

    def __repr__(self) -> str:
        return f"<asyncobj.Channel {self._options.name!r}, rank {self.rank} of {self.size}>"

    def _resolve(self) -> Any:
        return dist.group.WORLD if self._group is None else self._group

    def _kind(self) -> str:
        return "host" if self._transport == "host" or self._resolve() is None else "group"

    def _call(
        self, op: Op, timeout: Timeout, plan: Callable[[Request], None], operation: str = ""
    ) -> Future[Any]:
        group = self._resolve()
        if is_outsider(group):
            warn_outsider(operation or _NAMES[op])
            return finished(-1 if operation == "recv_object_list" else None)
        return self._start(group, op, timeout, plan, operation).future

    def _start(
        self,
        group: Any,
        op: Op,
        timeout: Timeout,
        plan: Callable[[Request], None],
        operation: str = "",
    ) -> Request:
        transport = sessions.transport_for(group, self._kind())
        call = Request(op, operation or _NAMES[op], self._options, transport)
        try:
            plan(call)
            if (limit := options.seconds(timeout)) is not None:
                call.timeout = limit
        except Exception as error:
            call.objects, call.bad_arguments = {}, True
            call.give_up(error)
            call.future._mark_read()
            # The others are told, unless there is nobody to tell or a message would be lost.
            if op < Op.SEND or (op is Op.SEND and call.seq >= 0):
                transport.submit(call, group)
            raise
        transport.submit(call, group)
        return call

    def _plan_message(self, call: Request, peer: Any, tag: Any, obj: object = None) -> None:
        self._refuse_on_group_transport("a tag", tag != 0)
        call.address(peer, tag)
        if call.op is Op.SEND:
            call.objects = {call.root: obj}

    def _refuse_on_group_transport(self, what: str, used: bool) -> None:
        if used and self._transport == "group":
            raise ValueError(f'transport="group" has one call order and cannot take {what}')


_NAMES = {op: op.name.lower() for op in Op}


@eager
def close(group: dist.ProcessGroup | Channel | None = None, timeout: Timeout = 30) -> None:
    """Free this process's threads and sockets for `group`, under every channel name.

    Pending collectives and sends get `timeout` to finish, and all else fails with `ClosedError`.
    Once every member has closed, the next call connects afresh. This runs by itself at exit.
    """
    limit = options.seconds(timeout)
    chosen = group._group if isinstance(group, Channel) else checked_group(group)
    sessions.close(chosen, sessions.EXIT_TIMEOUT if limit is None else limit)


def checked_group(group: Any) -> Any:
    if group is None or isinstance(group, dist.ProcessGroup) or is_outsider(group):
        return group
    raise TypeError(f"group must be a torch.distributed.ProcessGroup, not {type(group).__name__}")


def is_outsider(group: Any) -> bool:
    return type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER


def warn_outsider(operation: str) -> None:
    call_site.warn(f"{operation} does nothing on a rank that does not belong to the given group")


def _choose_transport(transport: str) -> str:
    if transport not in ("auto", "host", "group"):
        raise ValueError(f'transport must be "auto", "host" or "group", not {transport!r}')
    if transport != "auto":
        return transport
    if dist.is_gloo_available():
        return "host"
    call_site.warn(
        'torch was built without Gloo, so asyncobj uses transport="group", where calls wait for '
        'the other ranks\' sizes; pass transport="host" for private connections'
    )
    return "group"


def _plan_fold(call: Request, obj: T, op: Callable[[T, T], T], root: int) -> None:
    if not callable(op):
        raise TypeError(f"op must be a function of two objects, not {op!r}")
    call.plan(obj, root)
    call.fold = op
