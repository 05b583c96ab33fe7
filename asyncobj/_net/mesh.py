"""The protocols' World in production: an engine, its links and a clock, all on one event loop.

Frames are queued while an event is handled and written together after it, so a burst of calls
shares system calls.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from torch.distributed import Store

from asyncobj._codec import memory
from asyncobj._net.connector import Connector
from asyncobj._net.link import Link, Written
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.faults import (
    memory_error,
)
from asyncobj._protocol.tree import Tree
from asyncobj._protocol.wire import Frame
from asyncobj._protocol.world import Turns

_SURVEY_TIMEOUT = 2.0


class Mesh:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        store: Store,
        rank: int,
        size: int,
        replaced: Callable[[], bool],
    ) -> None:
        self.loop = loop
        self.size = size
        self.address = b""
        self.scratch = memoryview(bytearray(2**18))
        self.engine = Engine(Tree(rank, size), self)
        self.connector = Connector(loop, store, rank, size, replaced, self._attach, self.lose)
        self._rank = rank
        self._links: dict[int, Link] = {}
        self._linked: set[int] = set()
        self._lost: set[int] = set()
        self._unflushed: dict[Link, None] = {}
        self._closing = False

    def open(self, store: Store) -> None:
        if self.size > 1:
            self.connector.listen(store)
            self.address = self.connector.directory.card.encode()

    async def close(self, linger: float) -> None:
        """End every link, giving peers `linger` seconds to take what is queued for them."""
        await self.connector.close()
        self._closing = True
        for peer in self.peers():
            self._links[peer].end()
        give_up_at = self.now() + linger
        while self._linked and self.now() < give_up_at:
            await asyncio.sleep(0.001)
        for link in self._links.values():
            link.close()

    # What the engine calls.

    def send(self, peer: int, frame: Frame, written: Written | None = None) -> None:
        if peer == self._rank:
            self.loop.call_soon(self._loop_back, frame, written)
        elif peer not in self._lost and not self._closing:
            link = self._link(peer)
            link.writer.put(frame, written)
            self._unflushed[link] = None

    def connect(self, peer: int) -> None:
        if peer not in self._linked and peer != self._rank and not self._closing:
            self.connector.dial(peer)

    def peers(self) -> Iterable[int]:
        return list(self._linked)

    def learn(self, rank: int, address: bytes) -> None:
        self.connector.known[rank] = address

    def give_up(self, rank: int, reason: str) -> None:
        if rank != self._rank:
            self.connector.give_up(rank, reason)

    now = staticmethod(time.monotonic)

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self.loop.call_at(when, self.run, callback).cancel

    def announce(self, turns: Turns) -> None:
        directory = self.connector.directory
        directory.card.turns = {str(channel): turn for channel, turn in turns.items()}
        directory.publish()

    def survey(self, callback: Callable[[Mapping[int, Turns] | None], None]) -> None:
        async def read() -> None:
            turns = None
            with contextlib.suppress(asyncio.TimeoutError):
                turns = await asyncio.wait_for(self.connector.directory.turns(), _SURVEY_TIMEOUT)
            self.run(partial(callback, turns))

        self.connector.spawn(read())

    # What links call.

    def receive(self, peer: int, frame: Frame) -> None:
        self.engine.receive(peer, frame)

    def allocate(self, peer: int, frame: Frame, sizes: Sequence[int]) -> list[memoryview] | None:
        if call := self.engine.admit(peer, frame, sum(sizes)):
            try:
                return [memory.allocate(size) for size in sizes]
            except MemoryError:
                pass  # leave the handler first, which frees what was allocated
            raise memory_error(call, sum(sizes), frame.records[0].src)
        return None

    def lose(self, peer: int, reason: str) -> None:
        self._lost.add(peer)
        self._linked.discard(peer)
        if link := self._links.pop(peer, None):
            link.close()
        if not self._closing:
            self.run(partial(self.engine.lose, peer, reason))

    def run(self, event: Callable[[], None]) -> None:
        event()
        self.flush()

    def flush(self) -> None:
        while self._unflushed:
            links, self._unflushed = self._unflushed, {}
            for link in links:
                link.write()

    def is_linked(self, peer: int) -> bool:
        return peer in self._linked

    def _link(self, peer: int) -> Link:
        return self._links.get(peer) or self._links.setdefault(peer, Link(self, peer))

    def _attach(self, peer: int, sock: socket.socket) -> None:
        link = self._link(peer)
        link.attach(sock)
        self._linked.add(peer)
        self._unflushed[link] = None
        self.run(partial(self.engine.linked, peer))

    def _loop_back(self, frame: Frame, written: Written | None) -> None:
        self.engine.receive(self._rank, frame)
        if written:
            self.run(written)
