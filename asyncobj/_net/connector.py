"""Makes one socket per pair of ranks, on first need, from whichever end can reach the other.

A hello must quote the listener's nonce, which only the group's store gives out: stale cards and
strangers get no link. When both ends dial at once, the lower rank's connection wins.
"""

import asyncio
import contextlib
import math
import os
import socket
import struct
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from torch.distributed import Store

from asyncobj._net import address
from asyncobj._net.directory import Card, Directory
from asyncobj._protocol import wire

# Magic, wire version, rank, own nonce, the other's nonce, whether a re-init has replaced the group.
# Every wire version keeps this layout.
_HELLO = struct.Struct("<4sHI32s32s?")
_DIAL_TIMEOUT = 5.0
_HELLO_TIMEOUT = 60.0
_GRACE = 1.0  # for the other end's own dial, once this end's is hopeless
_MAX_PAUSE = 0.5

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # While a forked child holds them open, peers cannot see this process die.
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


class Connector:
    """Calls `attach` or `lose` at most once for each peer. Runs on `loop`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        store: Store,
        rank: int,
        size: int,
        replaced: Callable[[], bool],
        attach: Callable[[int, socket.socket], None],
        lose: Callable[[int, str], None],
    ) -> None:
        self.directory = Directory(store, rank, size)
        self.known: dict[int, bytes] = {}  # cards that came from the ranks themselves
        self._loop = loop
        self._rank = rank
        self._size = size
        self._replaced = replaced
        self._attach = attach
        self._lose = lose
        self._decided: set[int] = set()
        self._written_off: dict[int, str] = {}
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._greeting: dict[int, str] = {}  # the nonce that a hello is on its way to
        self._tasks: set[asyncio.Task[None]] = set()
        self._listeners: list[socket.socket] = []
        self._listen_error = ""

    def listen(self, store: Store) -> None:
        card = self.directory.card
        try:
            self._listeners = address.listen(store)
        except OSError as error:
            self._listen_error = f"this rank cannot listen: {error}"
        else:
            card.host, card.port = self._listeners[0].getsockname()[:2]
        for listener in self._listeners:
            self.spawn(self._accept(_track(listener)))
        self.directory.publish()

    def dial(self, peer: int) -> None:
        if peer not in self._decided and peer not in self._dials:
            self._dials[peer] = self.spawn(self._dial(peer))

    def give_up(self, peer: int, reason: str) -> None:
        self._written_off[peer] = reason
        if peer not in self._greeting:  # else its answer, and its last frames, may be unread
            self._loop.call_soon(self._decide, peer, reason)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.1)
        for listener in self._listeners:
            listener.close()

    def _decide(self, peer: int, outcome: socket.socket | str) -> None:
        if peer in self._decided:
            return
        self._decided.add(peer)
        if dial := self._dials.pop(peer, None):
            dial.cancel()
        if isinstance(outcome, str):
            self._lose(peer, outcome)
        else:
            self._attach(peer, outcome)

    async def _dial(self, peer: int) -> None:
        pause, give_up_at, trouble = 0.002, math.inf, ""
        while peer not in self._decided:
            if card := await self._find(peer):
                try:
                    await self._greet(peer, card)
                except (OSError, asyncio.TimeoutError) as error:
                    trouble = f"{card.host}:{card.port}: {str(error) or 'timed out'}"
                    if await self._is_hopeless(peer, card, error):
                        give_up_at = min(give_up_at, self._loop.time() + _GRACE)
            elif self.directory.error:
                trouble = f"the group's store is gone: {self.directory.error}"
                give_up_at = min(give_up_at, self._loop.time() + _GRACE)
            if peer in self._written_off:
                self._decide(peer, self._written_off[peer])
            elif self._loop.time() >= give_up_at:
                self._decide(peer, _cannot_connect(self._rank, peer, trouble))
            pause = min(2 * pause, _MAX_PAUSE if give_up_at == math.inf else 0.05)
            await asyncio.sleep(pause)

    async def _find(self, peer: int) -> Card | None:
        if peer in self.known:
            return Card.decode(self.known[peer])
        return (await self.directory.read([peer])).get(peer)

    async def _is_hopeless(self, peer: int, dialled: Card, error: Exception) -> bool:
        """Tell a peer that cannot be reached from one that has yet to replace its stale card."""
        own = self.directory.card
        refused = isinstance(error, ConnectionRefusedError)
        if refused and peer in self.known and address.means_the_same(dialled.host, own.host):
            return True
        if dialled.nonce not in own.unreachable:
            own.unreachable.append(dialled.nonce)
            self.directory.publish()
        card = (await self.directory.read([peer])).get(peer)
        if not card:
            return bool(self.directory.error)
        return card.nonce == dialled.nonce and own.nonce in card.unreachable

    async def _greet(self, peer: int, card: Card) -> None:
        if self._listen_error or not card.host:
            raise OSError(self._listen_error or "it cannot listen")
        with contextlib.ExitStack() as cleanup:
            family, target = address.route(card.host, card.port, self.directory.card.host)
            sock = cleanup.enter_context(_track(socket.socket(family)))
            await asyncio.wait_for(self._loop.sock_connect(sock, target), _DIAL_TIMEOUT)
            if peer in self._decided:
                return
            # No time limit from here: once the hello is out, the peer may count on this link.
            self._greeting[peer] = card.nonce
            cleanup.callback(self._greeting.pop, peer)
            sock.send(self._hello(card.nonce.encode()))
            hello = await self._read_hello(sock)
            if hello and hello[1] == peer and self._settle(sock, *hello[:2]):
                cleanup.pop_all()
                del self._greeting[peer]

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await self._loop.sock_accept(listener)
            except OSError:  # such as running out of descriptors; the dialler waits meanwhile
                await asyncio.sleep(_MAX_PAUSE)
            else:
                self.spawn(self._answer(sock))

    async def _answer(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError, asyncio.TimeoutError):
            cleanup.enter_context(_track(sock))
            if not (hello := await asyncio.wait_for(self._read_hello(sock), _HELLO_TIMEOUT)):
                return
            version, peer, nonce, replaced = hello
            outranked = self._rank < peer and self._greeting.get(peer, "").encode() == nonce
            # Such a peer has closed and come back, and must wait until this rank has closed too.
            met_before = peer in self._decided or (
                peer in self.known and Card.decode(self.known[peer]).nonce.encode() != nonce
            )
            # Hanging up means "not now".
            if met_before or outranked or replaced != self._replaced():
                return
            sock.send(self._hello(nonce))
            if self._settle(sock, version, peer):
                cleanup.pop_all()

    def _settle(self, sock: socket.socket, version: int, peer: int) -> bool:
        try:
            wire.check_version(version)
        except wire.WireError as error:
            self._decide(peer, str(error))
            return False
        address.tune(sock)
        self._decide(peer, sock)
        return True

    def _hello(self, their_nonce: bytes) -> bytes:
        nonce = self.directory.card.nonce.encode()
        return _HELLO.pack(
            wire.MAGIC, wire.VERSION, self._rank, nonce, their_nonce, self._replaced()
        )

    async def _read_hello(self, sock: socket.socket) -> tuple[int, int, bytes, bool] | None:
        data = b""
        while len(data) < _HELLO.size:
            if not (more := await self._loop.sock_recv(sock, _HELLO.size - len(data))):
                return None
            data += more
        magic, version, peer, nonce, quoted, replaced = _HELLO.unpack(data)
        if (
            magic != wire.MAGIC
            or quoted != self.directory.card.nonce.encode()
            or peer >= self._size
        ):
            return None
        return version, peer, nonce, replaced


def _track(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def _cannot_connect(rank: int, peer: int, trouble: str) -> str:
    return (
        f"rank {rank} cannot connect to rank {peer} ({trouble}); if it is alive, set "
        'GLOO_SOCKET_IFNAME to an interface that all hosts share, or use Channel(transport="group")'
    )
