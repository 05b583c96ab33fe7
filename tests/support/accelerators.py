"""What a rank does to its accelerator in a test, whether that is a GPU or the simulated device."""

import contextlib
import importlib

import torch

_CYCLES_PER_SECOND = 2 * 10**9


def accelerator():
    """Return `torch.cuda` or `torch.sim`."""
    return torch.get_device_module(torch.accelerator.current_accelerator())


def simulator():
    """Return the simulated device's controls. The first call installs the device."""
    return importlib.import_module("tests.support.simdev.plugin")


def contexts():
    kind = torch.accelerator.current_accelerator().type
    has_context = getattr(torch._C, f"_{kind}_hasPrimaryContext")
    return [index for index in range(accelerator().device_count()) if has_context(index)]


def keep_busy(seconds=1):
    """Delay the current stream, so that whatever fails to wait for it reads the wrong data."""
    accelerator()._sleep(int(seconds * _CYCLES_PER_SECOND))


@contextlib.contextmanager
def new_stream():
    with accelerator().stream(stream := accelerator().Stream()):
        yield stream


@contextlib.contextmanager
def stream_held():
    """Stop the current stream during a block, which must end without waiting for that stream."""
    with contextlib.ExitStack() as stack:
        if torch.accelerator.current_accelerator().type == "sim":
            stack.callback(simulator().native.Gate().open)
        else:
            keep_busy(5)  # CUDA has no gate, so the stream is kept busy for longer than any block.
        end = torch.accelerator.current_stream().record_event()
        yield
        assert not end.query(), "the block waited for the stream"
