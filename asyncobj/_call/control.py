"""What the default transport offers to services beside calls, all of it on the I/O thread."""

import asyncio
import enum
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

import torch.distributed as dist

from asyncobj._protocol.agreement import Loss
from asyncobj._protocol.effects import Lateness

Explain = Callable[[Lateness, Callable[[str], object]], None]


class Reach(enum.IntEnum):
    """What this rank knows of its connection to another."""

    LINKED = 1
    LOST = 2
    NOT_OPENED = 3  # The peer has made no call on this group.
    NOT_LINKED = 4


class Control(Protocol):
    rank: int
    size: int
    # By topic. Each takes the sender and the data of a notice.
    listeners: dict[int, Callable[[int, bytes], None]]
    closers: dict[object, Callable[[], object]]  # These are called when the transport closes.
    closed_error: Callable[[str], Exception]  # For a task, by its name, that closing has ended.
    explain: Explain  # This finds more text for a deadline's error or a warning.
    moved: frozenset[int]  # These ranks go on in another group, so they are not lost to this one.

    def run(self, event: Callable[[], object], if_closed: Callable[[], object]) -> None:
        """Try to open the transport, and run an event. Any thread may call this."""

    async def wait_until_open(self, timeout: float = math.inf) -> bool:
        """Return whether the transport has opened, as it cannot while descriptors are short."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Start a task. Closing the transport cancels it, and waits for it to end."""

    def notify(self, peer: int, topic: int, data: bytes) -> None:
        """Send a notice, which needs no receive and is not answered unless its listener does so."""

    def reach(self, peer: int) -> Reach: ...

    def lost(self) -> Mapping[int, Loss]:
        """Return the losses so far, as a copy. Any thread may call this."""

    async def append(self, name: str, lines: Sequence[str]) -> list[str]:
        """Add to a journal that all ranks see in one order, and return all of it.

        Raise OSError if the group's store has failed.
        """

    def subgroup(self, name: str, members: Sequence[int]) -> dist.ProcessGroup:
        """Return a group of these ranks that has no backend. Each of them makes the same."""
