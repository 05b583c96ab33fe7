"""Importing this registers the device "sim", the module `torch.sim` and the backend "simnccl"."""

import collections
import contextlib
import importlib.util
import os
import types

import torch
import torch.distributed as dist

from tests.support.simdev import build

_CYCLES_PER_SECOND = 2e9
_COLLECTIVES = "_allgather_base_ allgather_ allreduce_ alltoall_base_ barrier broadcast_ recv_ send"

native = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("_simdev", build.library())
)
native.__spec__.loader.exec_module(native)
_is_started = False


@contextlib.contextmanager
def switched_on(*names):
    """Turn on switches of controls.h for a while."""
    for name in names:
        native.set_switch(name, True)
    try:
        yield
    finally:
        for name in names:
            native.set_switch(name, False)


@contextlib.contextmanager
def counting():
    """Yield a counter, which afterwards says how far each count of controls.h has moved."""
    before, moved = native.counts(), collections.Counter()
    yield moved
    moved.update(collections.Counter(native.counts()) - collections.Counter(before))


def _start():
    global _is_started
    _is_started = True


def _index(device=None, optional=True):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return native.current_device() if index is None or index < 0 else index


def _current_device():
    _start()
    return native.current_device()


def _set_device(device):
    _start()
    native.set_device(_index(device))


def _new_stream(device=None, priority=0):
    return torch.Stream(torch.device("sim", _index(device)), priority=priority)


class _Stream(torch.Stream):
    """As with `torch.cuda.Stream`, its events are of the device's own class."""

    def record_event(self):
        return native.Event(self.device_index, self.stream_id)

    def wait_event(self, event):
        event.block(self.device_index, self.stream_id)


def _current_stream(device=None):
    stream = torch.accelerator.current_stream(_index(device))
    return _Stream(stream.stream_id, stream.device_index, stream.device_type)


def _device_module():
    """Return as much of `torch.cuda` as torch and the tests use."""
    module = types.ModuleType("torch.sim")
    vars(module).update(
        _lazy_init=_start,
        init=_start,
        is_initialized=lambda: _is_started,
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=_current_device,
        set_device=_set_device,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        Stream=_new_stream,
        stream=lambda stream: stream,
        current_stream=_current_stream,
        synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
        _sleep=lambda cycles: native.sleep(cycles / _CYCLES_PER_SECOND),
        memory_reserved=native.reserved,
        memory_allocated=native.allocated,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16],
        get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device=None: None,
        _utils=types.SimpleNamespace(_get_device_index=_index),
    )
    return module


def _backend(store, rank, size, timeout):
    wire = dist.ProcessGroupGloo(store, rank, size, timeout)
    return native.backend(wire, timeout, os.environ.get("SIM_EAGER") == "1")


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _device_module())
torch._C._sim_hasPrimaryContext = native.has_context
native.set_lag(int(os.environ.get("SIM_LAG_US", 0)))
dist.Backend.register_backend("simnccl", _backend, devices=["sim"])

if torch.__version__ < "2.10":  # Those versions have no autograd fallback for a device plugin.
    _c10d = torch.library.Library("c10d", "IMPL")
    for _name in _COLLECTIVES.split():
        _c10d.impl(_name, torch.library.fallthrough_kernel, "AutogradPrivateUse1")
