"""Gloo's sends and receives, and the rules for using them safely.

- A message that is longer than its receive buffer aborts the process.
- A wait that times out closes every connection of the backend, and nothing else cancels a wait.
- Each Work must be waited on exactly once, and kept until then.
"""

import contextlib
import datetime
from collections.abc import Iterable

import torch

from asyncobj._compat.devices import CPU
from asyncobj._compat.torch_private import Backend
from asyncobj._protocol.requests import MAX_TAG
from asyncobj._runtime.completion import BRIEFLY

FOREVER = datetime.timedelta(days=100 * 365)  # Ten times this would overflow Gloo's clock.

# The library's tags on the user's group are at the top of the range, away from the user's own.
PAYLOAD_TAG = MAX_TAG - 101
MESSAGE_TAG = MAX_TAG - 102
_UNUSED_TAG = MAX_TAG - 103


def disconnect(backend: Backend, peers: Iterable[int]) -> None:
    """Close a backend's connections, which wakes the threads that wait on it."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG).wait(BRIEFLY)


def has_hung_up(backend: Backend, peer: int) -> bool:
    """Return whether a peer has closed its connection. Posting a receive then raises at once."""
    try:
        backend.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG)
    except RuntimeError as error:
        return "by peer" in str(error) or "Broken pipe" in str(error)
    return False
