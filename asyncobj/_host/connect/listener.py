"""The process's listening sockets, which all its groups share, and the hello that opens a link.

A nonce has three parts: the listener's token, the group's address, and a generation, which is new
each time that the group connects. The first two keep strangers out. A dialler that has worked the
address out for itself, without the store, gives ANY_GENERATION for the third.

Who may touch what: the listeners and the coroutines are for the I/O thread. The rest has no state.
"""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from asyncobj._host.connect import addresses
from asyncobj._protocol import wire
from asyncobj._protocol.requests import digest
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

ANY_GENERATION = "*" * 8
NO_SUCH_GROUP = "0" * 32  # The answer's nonce when the listener is right but the group is not open.

_TOKEN_LENGTH = 12
_ADDRESS_LENGTH = 12
_HELLO = struct.Struct("<4sHI32s32s?")  # Every wire version keeps this layout.
_ONLY_ASKS = 2**31  # This bit travels with the rank.
_HELLO_TIMEOUT = 60.0
_MAX_UNGREETED = 64  # Past this the oldest silent connection is dropped. A real rank dials again.
_ACCEPT_PAUSE = 0.5


class Hello(NamedTuple):
    version: int
    rank: int
    nonce: str
    quoted: str  # The other end's nonce.
    is_replaced: bool  # Whether a new default group has replaced the sender's.
    only_asks: bool = False  # Whether the sender wants no link, but only to hear an answer.

    def pack(self) -> bytes:
        nonces = self.nonce.encode("latin-1"), self.quoted.encode("latin-1")
        rank = self.rank | _ONLY_ASKS if self.only_asks else self.rank
        return _HELLO.pack(wire.MAGIC, self.version, rank, *nonces, self.is_replaced)


async def read_hello(sock: socket.socket) -> Hello | None:
    data = b""
    while len(data) < _HELLO.size:
        more = await asyncio.get_running_loop().sock_recv(sock, _HELLO.size - len(data))
        if not more:
            return None
        data += more
    magic, version, rank, nonce, quoted, is_replaced = _HELLO.unpack(data)
    if magic != wire.MAGIC:
        return None
    nonces = nonce.decode("latin-1"), quoted.decode("latin-1")
    return Hello(version, rank & ~_ONLY_ASKS, *nonces, is_replaced, bool(rank & _ONLY_ASKS))


def make_nonce(like: str, world_token: str, group_name: str, generation: str) -> str:
    """Return a group's nonce at the listener whose token begins `like`."""
    address = f"{digest(world_token, group_name):016x}"[-_ADDRESS_LENGTH:]
    return like[:_TOKEN_LENGTH] + address + generation


def names(quoted: str, nonce: str) -> bool:
    """Return whether what a dialler has quoted stands for this nonce."""
    return quoted in (nonce, nonce[: -len(ANY_GENERATION)] + ANY_GENERATION)


class _Listeners:
    def __init__(self) -> None:
        self.by_host: dict[str, Listener] = {}


def listener_on(host: str) -> "Listener":
    listeners = shared(_Listeners).by_host
    if host not in listeners:
        listeners[host] = Listener(host)
    return listeners[host]


class Listener:
    """It closes when its last group leaves."""

    def __init__(self, host: str) -> None:
        self.token = os.urandom(_TOKEN_LENGTH // 2).hex()
        self.hosts = addresses.public_hosts(host)
        # By nonce. Each takes a connection with its hello, and returns whether it keeps it.
        self.groups: dict[str, Callable[[socket.socket, Hello], bool]] = {}
        self._host = host
        self._ungreeted: dict[asyncio.Task[None], socket.socket] = {}
        family = addresses.family_of(host)
        self._sockets = [socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)]
        self.port: int = self._sockets[0].getsockname()[1]
        name = addresses.local_address(self.hosts[0], self.port)
        if name:
            try:
                local = socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
                self._sockets.append(local)
            except OSError as error:
                # Without it, ranks of this machine come by TCP for good. A shortage may pass.
                if is_shortage(error):
                    self._sockets[0].close()
                    raise
        self._pause: asyncio.TimerHandle | None = None
        for sock in self._sockets:
            addresses.adopt(sock)
        self._listen()

    async def leave(self, nonce: str) -> None:
        del self.groups[nonce]
        if self.groups:
            return
        del shared(_Listeners).by_host[self._host]
        sockets = [*self._sockets, *self._ungreeted.values()]
        self._stop_listening()
        await cancel([*self._ungreeted])
        for sock in sockets:
            sock.close()

    def _listen(self) -> None:
        # Asyncio's own `sock_accept` raises in the loop if it is cancelled as a connection comes.
        for sock in self._sockets:
            asyncio.get_running_loop().add_reader(sock, self._accept, sock)

    def _stop_listening(self) -> None:
        if self._pause:
            self._pause.cancel()
        for sock in self._sockets:
            asyncio.get_running_loop().remove_reader(sock)

    def _accept(self, listening: socket.socket) -> None:
        try:
            sock, _ = listening.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # The process may be out of descriptors. The dialler waits meanwhile.
            self._stop_listening()
            self._pause = asyncio.get_running_loop().call_later(_ACCEPT_PAUSE, self._listen)
            return
        if len(self._ungreeted) >= _MAX_UNGREETED:
            oldest = next(iter(self._ungreeted))
            del self._ungreeted[oldest]
            oldest.cancel()
        task = shared(IoThread).spawn(self._answer(addresses.adopt(sock)))
        self._ungreeted[task] = sock

    async def _answer(self, sock: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        is_kept = False
        timer = asyncio.get_running_loop().call_later(_HELLO_TIMEOUT, task.cancel)
        try:
            with contextlib.suppress(OSError):
                hello = await read_hello(sock)
                self._ungreeted.pop(task, None)
                is_kept = hello is not None and self._route(sock, hello)
        finally:
            timer.cancel()
            self._ungreeted.pop(task, None)
            if not is_kept:
                sock.close()

    def _route(self, sock: socket.socket, hello: Hello) -> bool:
        for nonce, welcome in reversed(self.groups.items()):
            if names(hello.quoted, nonce):
                return welcome(sock, hello)
        if hello.quoted.startswith(self.token):
            sock.send(Hello(wire.VERSION, 0, NO_SUCH_GROUP, hello.nonce, False).pack())
        return False


async def cancel(tasks: list["asyncio.Task[None]"]) -> None:
    """Cancel the tasks and wait until they have ended."""
    # This cancels again and again, since before Python 3.12 `wait_for` can swallow a cancellation.
    while not all(task.done() for task in tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.1)
