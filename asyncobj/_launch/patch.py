"""Puts asyncobj's six object calls in place of torch's, for code that cannot be edited."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist

from asyncobj._api import checks, functions
from asyncobj._api.channel import Channel
from asyncobj._api.handle import ChannelBase, Handle, handle_for

NAMES = (
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
    "scatter_object_list",
    "send_object_list",
    "recv_object_list",
)

Function = Callable[..., object]


class _Patch:
    """This is not among the process's shared state, because a forked child stays patched."""

    handle: Handle | None = None
    originals: dict[str, Function]


def patch_torch(**options: Any) -> contextlib.AbstractContextManager[object]:
    """Make torch's six object calls asyncobj's, from now on. Do so on every rank.

    That covers `torch.distributed` and every loaded module that has imported one of them by name.
    Calling this again replaces the options.

    Args:
        options: any of `Channel`'s except `group`. They apply to those six calls only.

    Returns:
        A context manager that undoes this call on leaving. There is no need to enter it.

    Raises:
        TypeError, ValueError: an option is wrong.

    Example:
        >>> with patch_torch(timeout=60):
        ...     dist.all_gather_object(out := [None], "mine")
        >>> out
        ['mine']
    """
    if "group" in options:
        raise TypeError("patch_torch takes no group, since each call gives its own")
    undo = contextlib.ExitStack()
    undo.callback(_install, _Patch.handle)
    _install(handle_for(Channel(**options)))
    return undo


def _install(handle: Handle | None) -> None:
    if handle and not _Patch.handle:
        _Patch.originals = {name: getattr(dist.distributed_c10d, name) for name in NAMES}
        _rebind({id(_Patch.originals[name]): _REPLACEMENTS[name] for name in NAMES})
    elif _Patch.handle and not handle:
        _rebind({id(_REPLACEMENTS[name]): _Patch.originals[name] for name in NAMES})
    _Patch.handle = handle


def _rebind(new_by_old_id: dict[int, Function]) -> None:
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] != "asyncobj":
            # Going round the module's own attribute hooks keeps lazy modules from loading.
            namespace = object.__getattribute__(module, "__dict__")
            for attribute, value in list(namespace.items()):
                if id(value) in new_by_old_id:
                    namespace[attribute] = new_by_old_id[id(value)]


def _with_patched_options(function: Function) -> Function:
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def patched(*args: Any, **kwargs: Any) -> object:
        group = args[position] if len(args) > position else kwargs.get("group")
        if _Patch.handle and not isinstance(group, Channel):
            channel = ChannelBase(_Patch.handle._replace(group=checks.group(group)))
            if len(args) > position:
                args = (*args[:position], channel, *args[position + 1 :])
            else:
                kwargs["group"] = channel
        return function(*args, **kwargs)

    return patched


_REPLACEMENTS = {name: _with_patched_options(getattr(functions, name)) for name in NAMES}
