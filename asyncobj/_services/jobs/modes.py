"""Torch's grad, inference and autocast modes belong to a thread. This takes them somewhere else."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from asyncobj._compat import devices


class Modes(NamedTuple):
    is_inference: bool
    is_grad_enabled: bool
    # Each is a device type, its dtype, and whether it is on.
    autocasts: list[tuple[str, torch.dtype, bool]]
    caches_casts: bool

    @classmethod
    def current(cls) -> "Modes":
        autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", devices.accelerator())
            if kind and torch.amp.is_autocast_available(kind)
        ]
        is_inference, is_grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        return cls(is_inference, is_grad_enabled, autocasts, torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Change only what differs, so that modes which the block itself sets can outlast it."""
        outer = Modes.current()
        with contextlib.ExitStack() as stack:
            if self.is_inference != outer.is_inference:
                stack.enter_context(torch.inference_mode(self.is_inference))
            if self.is_grad_enabled != torch.is_grad_enabled():  # Inference mode changes this too.
                stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for kind, dtype, is_on in self.autocasts:
                if (kind, dtype, is_on) not in outer.autocasts:
                    stack.enter_context(torch.autocast(kind, dtype, is_on, self.caches_casts))
            yield
