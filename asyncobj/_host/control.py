"""The host transport's `Control`: notices, what is known of peers, and the group's store.

Who may touch what: any thread may call `run` and `lost`. The rest is for the I/O thread.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

import torch.distributed as dist

from asyncobj._call.control import Explain, Reach
from asyncobj._errors import ClosedError
from asyncobj._host.connect import listener
from asyncobj._host.connect.connector import Connector
from asyncobj._protocol.agreement import Loss
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.engine import Engine
from asyncobj._runtime.io_thread import RETRY_AFTER, IoThread
from asyncobj._runtime.process import shared


class Owner(Protocol):
    rank: int
    size: int
    engine: Engine

    def apply_soon(self) -> None: ...

    def when_open(self, event: Callable[[], object], if_closed: Callable[[], object]) -> None: ...

    def is_usable(self) -> bool: ...


class HostControl:
    def __init__(self, owner: Owner, connector: Connector | None) -> None:
        """A group of one rank has no connector."""
        self.rank, self.size = owner.rank, owner.size
        self.listeners: dict[int, Callable[[int, bytes], None]] = {}
        self.closers: dict[object, Callable[[], object]] = {}
        self.explain: Explain = _explain_nothing
        self.closed_error: Callable[[str], Exception] = _closed_error
        self.moved: frozenset[int] = frozenset()
        self.run = owner.when_open
        self._owner = owner
        self._connector = connector
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def wait_until_open(self, timeout: float = math.inf) -> bool:
        give_up_at = time.monotonic() + timeout
        while not self._owner.is_usable():
            if time.monotonic() >= give_up_at:
                return False
            await asyncio.sleep(RETRY_AFTER)
        return True

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = shared(IoThread).spawn(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._is_closed:
            task.cancel()
        return task

    def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        for close in self.closers.copy().values():
            close()

    async def wait_until_closed(self) -> None:
        """The loop may stop once the transport has closed, and would strand a task in mid-exit."""
        await listener.cancel(list(self._tasks))

    def notify(self, peer: int, topic: int, data: bytes) -> None:
        if self._owner.is_usable():
            self._owner.engine.notify(peer, topic, data)
            # A task's step is no event of the I/O thread's, so nothing follows it by itself. To
            # apply the effects here instead would reorder them when a listener is the caller.
            shared(IoThread).post(self._owner.apply_soon)

    def reach(self, peer: int) -> Reach:
        if peer in self.lost():
            return Reach.LOST
        if not self._connector or peer == self.rank:
            return Reach.LINKED
        if self._owner.is_usable() and peer in self._owner.engine.losses.linked:
            return Reach.LINKED
        return Reach.NOT_OPENED if peer in self._connector.absent else Reach.NOT_LINKED

    def lost(self) -> Mapping[int, Loss]:
        if not self._owner.is_usable():
            return {}
        # Copying a dict is one step, whereas iterating fails if the I/O thread adds a loss.
        known = self._owner.engine.losses.known.copy()
        return {rank: loss for rank, loss in known.items() if rank not in self.moved}

    async def append(self, name: str, lines: Sequence[str]) -> list[str]:
        if not self._connector:
            return list(lines)
        return await self._connector.directory.append(name, self._connector.endpoint.nonce, lines)

    def subgroup(self, name: str, members: Sequence[int]) -> dist.ProcessGroup:
        if self._connector:
            return self._connector.subgroup(name, members)
        return dist.ProcessGroup(dist.HashStore(), 0, 1)


def _closed_error(name: str) -> Exception:
    return ClosedError(f"{name} was unfinished when its group closed")


def _explain_nothing(_: Lateness, done: Callable[[str], object]) -> None:
    done("")
