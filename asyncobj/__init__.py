"""torch.distributed's object collectives without the blocking."""

from asyncobj._launch import IS_LAUNCHER as _IS_LAUNCHER

# The launcher's own process needs none of this, and must leave torch for the program to import.
if not _IS_LAUNCHER:
    import typing as _typing

    # In a launched program this imports our modules, so none of them may be half loaded yet.
    import torch as _torch  # noqa: F401

    from asyncobj import aio
    from asyncobj._api.channel import Channel, close
    from asyncobj._api.waiting import as_completed
    from asyncobj._call.future import Future
    from asyncobj._errors import (
        AsyncObjError,
        ClosedError,
        DeadlineError,
        MismatchError,
        PeerLostError,
        RemoteError,
    )
    from asyncobj._launch.patch import patch_torch
    from asyncobj._services.collector import Collector

    if _typing.TYPE_CHECKING:
        from asyncobj._api.overloads import (
            all_gather_coalesced,
            all_gather_object,
            all_gather_single,
            broadcast_object_list,
            gather_object,
            recv_object_list,
            scatter_object_list,
            send_object_list,
        )
    else:
        from asyncobj._api.functions import (
            all_gather_object,
            broadcast_object_list,
            gather_object,
            recv_object_list,
            scatter_object_list,
            send_object_list,
        )
        from asyncobj._api.tensors import all_gather_coalesced, all_gather_single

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
    "as_completed",
    "broadcast_object_list",
    "close",
    "gather_object",
    "patch_torch",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
]


def __getattr__(name: str) -> str:
    # Looking this up only on demand lets a source tree that is not installed be imported.
    if name == "__version__":
        import importlib.metadata

        return importlib.metadata.version("asyncobj")
    raise AttributeError(f"module 'asyncobj' has no attribute {name!r}")
