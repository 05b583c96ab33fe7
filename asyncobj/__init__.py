"""torch.distributed's object collectives without the blocking."""

from asyncobj import aio
from asyncobj._api.channel import Channel, close
from asyncobj._api.collector import Collector
from asyncobj._api.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from asyncobj._api.tensors import all_gather_coalesced, all_gather_single
from asyncobj._errors import (
    AsyncObjError,
    ClosedError,
    DeadlineError,
    MismatchError,
    PeerLostError,
    RemoteError,
)
from asyncobj._runtime.future import Future

__all__ = [
    "AsyncObjError",
    "Channel",
    "ClosedError",
    "Collector",
    "DeadlineError",
    "Future",
    "MismatchError",
    "PeerLostError",
    "RemoteError",
    "aio",
    "all_gather_coalesced",
    "all_gather_object",
    "all_gather_single",
    "broadcast_object_list",
    "close",
    "gather_object",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
]
