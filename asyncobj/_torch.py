"""Every private or version-dependent name of torch's that the library uses. Each has a test."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, ParamSpec, TypeVar

import torch
import torch._weights_only_unpickler
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

_P = ParamSpec("_P")
_T = TypeVar("_T")
_torch: Any = torch

rebuild_subclass = _torch._tensor._rebuild_from_type_v2
rebuild_wrapper = _torch._utils._rebuild_wrapper_subclass
rebuild_quantized = _torch._utils._rebuild_qtensor
rebuild_dense = _torch._utils._rebuild_tensor_v2
rebuild_dense_with_dtype = _torch._utils._rebuild_tensor_v3
NativeFuture = _torch._C.Future  # the base of torch.futures.Future, and what C++ hands out
in_dispatch_mode: Callable[[], int] = _torch._C._len_torch_dispatch_stack

# Renamed in torch 2.13, where the old name warns.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def untyped(storage: Any) -> torch.UntypedStorage:
    """Unwrap a storage without the deprecation warning of `TypedStorage.untyped`."""
    return storage if isinstance(storage, torch.UntypedStorage) else storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return _torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


_validate_sparse = _torch._utils._validate_loaded_sparse_tensors
_VALIDATES_UNTRUSTED = "weights_only" in inspect.signature(_validate_sparse).parameters


def validate_sparse(weights_only: bool) -> None:
    """End a load as torch.load does, which empties a list that keeps sparse tensors alive."""
    _validate_sparse(**{"weights_only": weights_only} if _VALIDATES_UNTRUSTED else {})


def has_context(accelerator: str, index: int) -> bool:
    """Return whether this process uses the device; true where torch cannot tell."""
    test = getattr(_torch._C, f"_{accelerator}_hasPrimaryContext", None)
    return test is None or bool(test(index))


def load_restricted(file: IO[bytes], persistent_load: Callable[[Any], Any]) -> Any:
    """Unpickle with the loader and allow-list of `torch.load(weights_only=True)`."""
    unpickler = _torch._weights_only_unpickler.Unpickler(file, encoding="utf-8")
    unpickler.persistent_load = persistent_load
    return unpickler.load()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Keep FakeTensorMode and the like away from the library's own tensor operations."""
    return _disable_current_modes()


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Make ordinary tensors, which any thread may write to, whatever modes the caller is in."""
    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def set_future_error(future: Any, raise_error: Callable[[Any], None]) -> None:
    """Complete a torch future so that reading it calls `raise_error`."""
    future._set_unwrap_func(raise_error)
    torch.futures.Future.set_result(future, None)


def is_profiling() -> bool:
    return _torch.autograd.profiler._is_profiler_enabled  # type: ignore[no-any-return]


def backends(group: Any) -> dict[str, Any]:
    """Return a group's backend for each type of device that it serves."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def group_timeout(group: Any) -> float:
    for backend in backends(group).values():
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            return float(timeout.total_seconds())
    return dist.constants.default_pg_timeout.total_seconds()


def eager(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep torch.compile out of `function`, without the second that importing dynamo takes."""
    disabled = _torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
