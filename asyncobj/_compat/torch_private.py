"""Every private or version-dependent name of torch's that the library uses. Each has a test."""

import contextlib
import ctypes
import datetime
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import IO, Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch._weights_only_unpickler
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from asyncobj import _atomic

_P = ParamSpec("_P")
_T = TypeVar("_T")
_torch: Any = torch

_BARRIER_OP = 15
_UNKNOWN_OP = 100  # The type of a Work that no built-in backend has made.

Backend = Any  # Torch's stubs describe little of its backends.

rebuild_subclass = _torch._tensor._rebuild_from_type_v2
rebuild_wrapper = _torch._utils._rebuild_wrapper_subclass
rebuild_quantized = _torch._utils._rebuild_qtensor
rebuild_dense = _torch._utils._rebuild_tensor_v2
rebuild_dense_with_dtype = _torch._utils._rebuild_tensor_v3
rebuild_parameter = _torch._utils._rebuild_parameter
NativeFuture = _torch._C.Future  # The base of torch.futures.Future, and what C++ hands out.
in_dispatch_mode: Callable[[], int] = _torch._C._len_torch_dispatch_stack
_in_function_mode: Callable[[], int] = _torch._C._len_torch_function_stack

# Torch 2.13 renamed this function, and warns of the old name.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def untyped(storage: Any) -> torch.UntypedStorage:
    """Unwrap a storage without the deprecation warning of `TypedStorage.untyped`."""
    return storage if isinstance(storage, torch.UntypedStorage) else storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


_validate_sparse = _torch._utils._validate_loaded_sparse_tensors
_VALIDATES_UNTRUSTED = "weights_only" in inspect.signature(_validate_sparse).parameters


def validate_sparse(weights_only: bool) -> None:
    """End a load as torch.load does, which empties a list that keeps sparse tensors alive."""
    _validate_sparse(**{"weights_only": weights_only} if _VALIDATES_UNTRUSTED else {})


def has_data(tensor: torch.Tensor) -> bool:
    """A fake tensor claims a real device, but has no more memory than a meta tensor."""
    return not (tensor.is_meta or isinstance(tensor, _torch._subclasses.FakeTensor))


def is_sharding(placement: object) -> bool:
    """Return whether a DTensor's placement divides the indices of one dimension among ranks."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return isinstance(placement, (Shard, _StridedShard))


def split_as(placement: Any, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Return the part of `tensor` that such a placement gives each of `count` ranks."""
    return placement._split_tensor(tensor, count, with_padding=False)[0]  # type: ignore[no-any-return]


EXTRA_STATE_KEY: str = _torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX


class Loading(NamedTuple):
    """What `load_state_dict` does at one module, apart from its children."""

    is_custom: bool  # Whether it runs code that may do anything with the state dict.
    has_post_hooks: bool
    has_extra_state: bool
    tensors: dict[str, torch.Tensor]  # It copies the entries of these names to these tensors.
    optional: list[str]  # These names may be missing.
    children: dict[str, torch.nn.Module]


def has_standard_load_state_dict(obj: Any) -> bool:
    method = obj.load_state_dict
    is_own = getattr(method, "__self__", None) is obj  # A wrapper may pass on another's method.
    return is_own and getattr(method, "__func__", None) is torch.nn.Module.load_state_dict


def loading_of(module: Any) -> Loading:
    loader = getattr(module._load_from_state_dict, "__func__", None)
    # A batch norm's loader only supplies a counter that old state dicts lack.
    is_batch_norm = loader is _torch.nn.BatchNorm1d._load_from_state_dict
    is_standard = is_batch_norm or loader is _torch.nn.Module._load_from_state_dict
    # A ScriptModule keeps these in objects that have only some of a dict's methods.
    tensors = dict([*module._parameters.items(), *module._buffers.items()])
    for name in module._non_persistent_buffers_set.intersection(module._buffers.keys()):
        del tensors[name]
    return Loading(
        is_custom=not is_standard or _has_hooks(module._load_state_dict_pre_hooks),
        has_post_hooks=_has_hooks(module._load_state_dict_post_hooks),
        has_extra_state=type(module).set_extra_state is not torch.nn.Module.set_extra_state,
        tensors={name: tensor for name, tensor in tensors.items() if tensor is not None},
        optional=["num_batches_tracked"] if is_batch_norm else [],
        children={name: child for name, child in module._modules.items() if child is not None},
    )


def _has_hooks(hooks: dict[int, object]) -> bool:
    """FSDP2's hooks do not count. They keep track of its shards, and look at no state dict."""
    homes = [str(getattr(hook, "__module__", "")) for hook in hooks.values()]
    return not all(home.startswith("torch.distributed.fsdp._fully_shard.") for home in homes)


def has_context(accelerator: str, index: int) -> bool:
    """Return whether this process uses the device. Where torch cannot tell, assume that it does."""
    test = getattr(_torch._C, f"_{accelerator}_hasPrimaryContext", None)
    return test is None or bool(test(index))


def load_restricted(file: IO[bytes], persistent_load: Callable[[Any], object]) -> object:
    """Unpickle with the loader and allow-list of `torch.load(weights_only=True)`."""
    unpickler = _torch._weights_only_unpickler.Unpickler(file, encoding="utf-8")
    unpickler.persistent_load = persistent_load
    return unpickler.load()


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Keep FakeTensorMode and the like away from the library's own tensor operations."""
    return _disable_current_modes()


def real_tensors(grad_enabled: bool = False) -> AbstractContextManager[None]:
    """Make ordinary tensors, which any thread may write to, whatever modes the caller is in."""
    is_in_mode = in_dispatch_mode() or _in_function_mode() or torch.is_inference_mode_enabled()
    if is_in_mode or torch.is_grad_enabled() != grad_enabled:
        return _outside_modes(grad_enabled)
    return contextlib.nullcontext()  # Changing modes takes longer than loading a small object.


@contextlib.contextmanager
def _outside_modes(grad_enabled: bool) -> Iterator[None]:
    # Leaving inference mode turns gradients on, so the grad mode must come after it.
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        contextlib.ExitStack() as function_modes,
    ):
        # `with torch.device(...)` is such a mode, and torch's own rebuilding functions obey it.
        while _in_function_mode():
            function_modes.enter_context(_torch.overrides._pop_mode_temporarily())
        yield


def completion_steps(
    future: Any, value: object, on_read: Callable[[object], None] | None
) -> Iterator[object]:
    """Return the steps that complete the C++ side of a future. Each runs in C, and only once.

    Each read through torch then calls `on_read` first.
    """
    complete = _atomic.single_step(NativeFuture.set_result, future, value)
    if on_read is None:
        return complete
    return chain(_atomic.single_step(NativeFuture._set_unwrap_func, future, on_read), complete)


def future_of(work: dist.Work) -> "torch.futures.Future[Any] | None":
    """Return a Work's future, or None if it has none that is safe to touch."""
    try:
        future = work.get_future()
    except RuntimeError:
        return None
    return None if _is_null(future) else future


def watchdog_failure(work: dist.Work) -> str | None:
    """Return what NCCL's watchdog has found wrong with a Work, of which it marks only a copy."""
    try:
        result = work.get_future_result()  # type: ignore[attr-defined]
    except RuntimeError:  # Other backends have no such future.
        return None
    if _is_null(result) or not result.done() or not result.value():
        return None
    return "timed out" if result.value() == 1 else "had an error in its communicator"


def _is_null(future: object) -> bool:
    """Detect a wrapper around a null pointer, on which every method crashes the process."""
    # A pybind11 instance points to its C++ object just after the Python header. That object is a
    # PythonFutureWrapper: a weak pointer to itself, which is two words, and then the future.
    word = ctypes.sizeof(ctypes.c_void_p)
    if type(future) is not NativeFuture:
        return False
    wrapper = ctypes.c_void_p.from_address(id(future) + object.__basicsize__).value
    return not wrapper or not ctypes.c_void_p.from_address(wrapper + 2 * word).value


def reports_completion(work: Any) -> bool:
    """Return whether `is_completed` turns true unaided. Often it does so only in `wait`."""
    # With a blocking wait, NCCL notices a timeout nowhere else.
    setting = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    if setting.lower() in ("1", "y", "yes", "t", "true"):
        return False
    return _is_built_in(work) and not is_host_message(work)


def is_host_message(work: Any) -> bool:
    """Return whether this is one of Gloo's sends or receives, which refuse to give a future."""
    try:
        work.get_future()
    except RuntimeError:
        return _is_built_in(work)
    return False


def is_barrier(work: Any) -> bool:
    return _is_built_in(work) and _torch._C._distributed_c10d.Work._get_op_type(work) == _BARRIER_OP


def _is_built_in(work: Any) -> bool:
    return (
        type(work) is dist.Work
        and _torch._C._distributed_c10d.Work._get_op_type(work) != _UNKNOWN_OP
    )


def is_profiling() -> bool:
    return _torch.autograd.profiler._is_profiler_enabled  # type: ignore[no-any-return]


def backends(group: Any) -> dict[str, Backend]:
    """Return a group's backend for each type of device that it serves."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def is_gloo(backend: Backend) -> bool:
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in one that checks every launch.
    backend = getattr(backend, "wrapped_pg", backend)
    return dist.is_gloo_available() and isinstance(backend, dist.ProcessGroupGloo)


def is_fake(backend: Backend) -> bool:
    return isinstance(backend, _torch._C._distributed_c10d.FakeProcessGroup)


def timeout_reader(group: dist.ProcessGroup) -> Callable[[], float]:
    """Return a quick way to read a group's current timeout, which does not keep the group alive."""
    for backend in backends(group).values():
        options = getattr(backend, "options", None)
        if options is not None and getattr(options, "_timeout", None):
            return lambda: options._timeout.total_seconds()
    return dist.constants.default_pg_timeout.total_seconds


def gloo_device(host: str) -> object:
    return _torch.distributed.ProcessGroupGloo.create_device(hostname=host, lazy_init=False)


def gloo_pair(store: dist.Store, rank: int, device: object, timeout: float) -> Backend:
    """Connect a backend of two ranks that has no threads of its own, and so no collectives."""
    options = _torch.distributed.ProcessGroupGloo._Options()
    options._devices = [device]
    options._threads = 0
    options._timeout = datetime.timedelta(seconds=timeout)
    return _torch.distributed.ProcessGroupGloo(store, rank, 2, options)


def gloo_group(store: dist.Store, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
    """Connect a group on loopback that is outside the default world. This waits for all ranks."""
    options = _torch.distributed.ProcessGroupGloo._Options()
    options._devices = [gloo_device("127.0.0.1")]
    options._threads = 1
    options._timeout = datetime.timedelta(seconds=timeout)
    backend = _torch.distributed.ProcessGroupGloo(store, rank, size, options)
    group = _torch.distributed.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    group._set_default_backend(group.BackendType.GLOO)
    return group  # type: ignore[no-any-return]


def eager(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep torch.compile out of `function`, without the second that importing dynamo takes."""
    disabled = _torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
