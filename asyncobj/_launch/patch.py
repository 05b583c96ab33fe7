"""Puts asyncobj's six object calls in place of torch's, for code that cannot be edited."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch.distributed as dist

from asyncobj._api import checks, functions
from asyncobj._api.channel import Channel
from asyncobj._api.handle import ChannelBase, Handle, handle_for

Function = Callable[..., object]
Namespace = dict[str, Any]

_TORCH_MODULE = "torch.distributed.distributed_c10d"
_MAX_WRAPPERS = 4  # How many wrappers around one call are looked through.


class _Patch:
    """This is not among the process's shared state, because a forked child stays patched."""

    handle: Handle | None = None
    undo = contextlib.ExitStack()


def patch_torch(**options: Any) -> contextlib.AbstractContextManager[object]:
    """Make torch's six object calls asyncobj's, from now on. Do so on every rank.

    That covers `torch.distributed` and every loaded module that has imported one of them by name.
    A tracer's wrapper around one of them stays if it can be made to call asyncobj's. Calling this
    again replaces the options.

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
        _replace_all()
    elif _Patch.handle and not handle:
        _Patch.undo.close()
    _Patch.handle = handle


def _replace_all() -> None:
    # This runs last, for the modules that import a call while the patch holds.
    originals = {id(ours): getattr(dist, name) for name, ours in _REPLACEMENTS.items()}
    _Patch.undo.callback(_restore_later_imports, originals)
    for namespace, key, value in _module_attributes():
        if _is_torchs(value):
            _replace(namespace, key, _REPLACEMENTS[value.__name__])
        elif _is_named_as_torchs(value):
            _redirect(value)
    for namespace in (vars(dist), vars(dist.distributed_c10d)):
        for name, ours in _REPLACEMENTS.items():
            if not _redirect(namespace[name]):
                _replace(namespace, name, ours)


def _replace(namespace: Namespace, key: str, ours: Function) -> None:
    _Patch.undo.callback(_restore, namespace, key, ours, namespace[key])
    namespace[key] = ours


def _restore(namespace: Namespace, key: str, ours: Function, original: object) -> None:
    if namespace.get(key) is ours:
        namespace[key] = original


def _restore_later_imports(originals: dict[int, object]) -> None:
    for namespace, key, value in _module_attributes():
        if id(value) in originals:
            namespace[key] = originals[id(value)]


def _redirect(wrapper: object, depth: int = _MAX_WRAPPERS) -> bool:
    """Put our calls in place of torch's in a closure. Return whether it then refers to ours."""
    if any(wrapper is ours for ours in _REPLACEMENTS.values()):
        return True
    if type(wrapper) is not FunctionType or not depth:
        return False
    referred = [wrapper.__globals__.get(name) for name in wrapper.__code__.co_names]
    for cell in wrapper.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if _is_torchs(original := cell.cell_contents):
                _Patch.undo.callback(setattr, cell, "cell_contents", original)
                cell.cell_contents = _REPLACEMENTS[original.__name__]
            referred.append(cell.cell_contents)
    return sum(_redirect(inner, depth - 1) for inner in referred) > 0


def _is_named_as_torchs(value: Any) -> bool:
    """This is true of torch's own functions, and of what `functools.wraps` has made from them."""
    is_function = type(value) is FunctionType
    return is_function and value.__module__ == _TORCH_MODULE and value.__name__ in _REPLACEMENTS


def _is_torchs(value: Any) -> bool:
    return _is_named_as_torchs(value) and value.__globals__.get("__package__") == dist.__name__


def _module_attributes() -> Iterator[tuple[Namespace, str, Any]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "asyncobj":
            # Going round the module's own attribute hooks keeps lazy modules from loading.
            namespace = object.__getattribute__(module, "__dict__")
            for key, value in namespace.copy().items():
                yield namespace, key, value


def _with_patched_options(function: Function) -> Function:
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def patched(*args: Any, **kwargs: Any) -> object:
        group = args[position] if len(args) > position else kwargs.get("group")
        if _Patch.handle and not isinstance(group, Channel):
            channel = ChannelBase(_Patch.handle.on_group(checks.group(group)))
            if len(args) > position:
                args = (*args[:position], channel, *args[position + 1 :])
            else:
                kwargs["group"] = channel
        return function(*args, **kwargs)

    patched.__module__ = __name__
    return patched


_REPLACEMENTS = {
    function.__name__: _with_patched_options(function)
    for function in (
        functions.all_gather_object,
        functions.gather_object,
        functions.broadcast_object_list,
        functions.scatter_object_list,
        functions.send_object_list,
        functions.recv_object_list,
    )
}
globals().update(_REPLACEMENTS)  # Pickle finds a function by its module and its name.
