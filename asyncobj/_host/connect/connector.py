"""Makes one socket per pair of ranks, on first need, from whichever end can reach the other.

When both ends dial at once, the lower rank's connection wins. A peer that cannot be reached may
only be late, so a dial goes on until there is evidence that it is hopeless.

Who may touch what: any thread may construct a connector, let its directory go and look whether
`known` is empty. A worker runs `_probe`, which only adds to a set. The rest is for the I/O thread.
"""

import asyncio
import contextlib
import dataclasses
import math
import os
import socket
import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist

from asyncobj._compat import system, torch_private
from asyncobj._host.connect import addresses, jobs, listener
from asyncobj._host.connect.addresses import Endpoint
from asyncobj._host.connect.directory import Directory
from asyncobj._host.connect.listener import Hello, Listener
from asyncobj._protocol import wire
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.link_frames import Goodbye
from asyncobj._runtime import gloo, workers
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

_DIAL_TIMEOUT = 5.0
_GRACE = 1.0  # How long the other end's own dial gets, once this end's is hopeless.
_GRACE_AFTER_DEATH = 0.1  # A link of another group has ended, so this only covers a broken one.
_FIRST_PAUSE = 0.002
_MAX_PAUSE = 0.5
_MAX_PAUSE_IN_GRACE = 0.05
_PROBE_EVERY = 1.0


class _NoSuchGroupError(ConnectionRefusedError):
    """The peer's process answers, but it does not have this group open."""


class Connector:
    """Calls `decided` at most once for each peer, with a socket or a loss."""

    def __init__(
        self, group: dist.ProcessGroup, decided: Callable[[int, socket.socket | Loss], None]
    ) -> None:
        self._rank, self._size = group.rank(), group.size()
        self.directory = Directory(group.get_group_store(), self._rank, self._size)
        self.job, self._global_ranks, self._group_name = jobs.place_of(group)
        self.endpoint = Endpoint(os.urandom(16).hex(), world_token=self.job.token)
        self.known: dict[int, bytes] = {}  # The endpoints that came from the ranks themselves.
        self.nonces: dict[int, str] = {}  # Those that came in the join, or with a link.
        self.absent: set[int] = set()  # The peers that had not opened the group when last dialled.
        self._group = weakref.ref(group)
        self._on_decided = decided
        self._decided: set[int] = set()
        self._written_off: dict[int, Loss] = {}
        self._hung_up: set[int] = set()  # The peers that have left the group's Gloo backend.
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._greeting: dict[int, str] = {}  # The nonce to which a hello is on its way, by peer.
        self._listener: Listener | None = None
        self._listen_error = ""

    def open(self) -> None:
        """Begin to listen. Out of descriptors, this raises OSError and may be tried again."""
        endpoint, store = self.endpoint, self.directory.store
        endpoint.machine = addresses.machine_id()
        try:
            if store is None:
                raise OSError("its group has been destroyed")
            self._listener = listener.listener_on(addresses.choose_host(store))
        except OSError as error:
            if is_shortage(error):
                raise
            self._listen_error = f"this rank cannot listen: {error}"
        else:
            endpoint.host, *endpoint.other_hosts = self._listener.hosts
            endpoint.port = self._listener.port
            generation = endpoint.nonce[: len(listener.ANY_GENERATION)]
            token = self._listener.token
            endpoint.nonce = listener.make_nonce(
                token, self.job.token, self._group_name, generation
            )
            self._listener.groups[endpoint.nonce] = self._welcome
        self.directory.publish(endpoint)

    async def close(self) -> None:
        self._decided.update(range(self._size))
        await listener.cancel(list(self._dials.values()))
        if self._listener:
            await self._listener.leave(self.endpoint.nonce)

    def learn(self, endpoints: list[bytes]) -> None:
        self.known = dict(enumerate(endpoints))
        self.nonces = {rank: Endpoint.decode(text).nonce for rank, text in self.known.items()}
        self.job.endpoints.update(zip(self._global_ranks, endpoints, strict=True))

    def note_loss(self, peer: int, loss: Loss) -> None:
        if loss.cause in (Cause.EXITED, Cause.DIED):
            self.job.deaths.setdefault(self._global_ranks[peer], loss)

    def dead_members(self) -> list[int]:
        if not self.job.deaths:
            return []
        return [peer for peer in range(self._size) if self._death_of(peer)]

    def subgroup(self, name: str, members: Sequence[int]) -> dist.ProcessGroup:
        """`name` is that of a journal which all members have read."""
        key, store = self.directory.journal_keys[name], self.directory.store
        assert store
        group = dist.ProcessGroup(
            dist.PrefixStore(key, store), members.index(self._rank), len(members)
        )
        ranks = [self._global_ranks[member] for member in members]
        jobs.note_subgroup(group, jobs.Place(self.job, ranks, f"{self._group_name}/{key}"))
        return group

    def question(self, quoted: str) -> bytes:
        """Return a hello that asks for no link. Only a rank of this connection answers it."""
        return self._hello(quoted, only_asks=True)

    def dial(self, peer: int) -> None:
        if peer not in self._decided and peer not in self._dials:
            self._dials[peer] = shared(IoThread).spawn(self._dial(peer))

    def give_up(self, peer: int, loss: Loss) -> None:
        self._written_off[peer] = loss
        # Let a handshake that is under way finish: the peer may have sent data before it died.
        if peer not in self._greeting:
            asyncio.get_running_loop().call_soon(self._decide, peer, loss)

    def _decide(self, peer: int, outcome: socket.socket | Loss) -> None:
        if peer not in self._decided:
            self._decided.add(peer)
            dial = self._dials.get(peer)
            if dial and dial is not asyncio.current_task():
                dial.cancel()
            if isinstance(outcome, socket.socket):
                self.job.deaths.pop(self._global_ranks[peer], None)
            self._on_decided(peer, outcome)

    def _death_of(self, peer: int) -> Loss | None:
        if peer in self._hung_up:
            return Loss(Cause.DIED, "its connection to this rank in the group's backend has ended")
        return self.job.deaths.get(self._global_ranks[peer])

    async def _dial(self, peer: int) -> None:
        now = asyncio.get_running_loop().time
        pause = _FIRST_PAUSE
        probe_at = now() + _PROBE_EVERY / 4
        loss = None  # This is the evidence so far that dialling is hopeless.
        give_up_at = math.inf
        had_no_store = False
        while True:
            trouble = await self._try_every_endpoint(peer)
            if had_no_store and not self.directory.error:  # The evidence may have been only that.
                loss, give_up_at = None, math.inf
            had_no_store = bool(self.directory.error)
            loss = self._death_of(peer) or trouble or loss
            if loss:
                is_dead = loss.cause is Cause.DIED and self._global_ranks[peer] in self.job.deaths
                grace = _GRACE_AFTER_DEATH if is_dead else _GRACE
                give_up_at = min(give_up_at, now() + grace)
            if peer in self._written_off:
                self._decide(peer, self._written_off[peer])
            elif loss and now() >= give_up_at:
                self._decide(peer, loss)
            if peer in self._decided:
                return
            if now() >= probe_at:
                probe_at = now() + _PROBE_EVERY
                workers.submit_blocking(lambda: self._probe(peer))
            pause = min(2 * pause, _MAX_PAUSE_IN_GRACE if loss else _MAX_PAUSE)
            await asyncio.sleep(pause)

    def _probe(self, peer: int) -> None:
        """Ask Gloo, which can tell of a death before the peer has ever called this library."""
        group = self._group()
        backend = None if group is None else torch_private.backends(group).get("cpu")
        if torch_private.is_gloo(backend) and gloo.has_hung_up(backend, peer):
            self._hung_up.add(peer)

    async def _try_every_endpoint(self, peer: int) -> Loss | None:
        """Try to connect once. Return a loss if there is evidence that this can never work."""
        derived = None if peer in self.known else self._derived_endpoint(peer)
        if derived:
            try:
                await self._greet(peer, derived)
                return None
            except _NoSuchGroupError:
                self.absent.add(peer)
                return None
            except (OSError, asyncio.TimeoutError):
                pass  # It may have moved to another port, which only the store can tell.
        if peer in self.known:
            endpoint: Endpoint | None = Endpoint.decode(self.known[peer])
        else:
            endpoint = await self._published_endpoint(peer)
        if endpoint is None:
            self.absent.add(peer)
            return self._why_unfound(peer)
        self.absent.discard(peer)
        try:
            await self._greet(peer, endpoint)
        except (OSError, asyncio.TimeoutError) as error:
            if not is_shortage(error) and await self._is_hopeless(peer, endpoint, error):
                return _unreachable(self._rank, peer, endpoint, error)
        return None

    async def _published_endpoint(self, peer: int) -> Endpoint | None:
        try:
            endpoints = await self.directory.read([peer])
        except OSError:  # What counts for a dial is whether `directory.error` lasts.
            return None
        return endpoints.get(peer)

    def _why_unfound(self, peer: int) -> Loss | None:
        """Return None if the peer may only be late."""
        error = self.directory.error
        if error:
            return Loss(Cause.UNUSABLE, f"it cannot be found, as the group's store failed: {error}")
        garbled = self.directory.garbled.get(peer)
        if garbled:
            return Loss(Cause.UNUSABLE, f"it cannot be found, as {garbled}")
        return None

    def _derived_endpoint(self, peer: int) -> Endpoint | None:
        """Work out the peer's endpoint in this group from the one that it has in another."""
        text = self.job.endpoints.get(self._global_ranks[peer])
        if not text:
            return None
        endpoint = Endpoint.decode(text)
        nonce = listener.make_nonce(
            endpoint.nonce, endpoint.world_token, self._group_name, listener.ANY_GENERATION
        )
        return dataclasses.replace(endpoint, nonce=nonce)

    async def _is_hopeless(self, peer: int, dialled: Endpoint, error: Exception) -> bool:
        """Tell an unreachable peer from one that has yet to replace its stale endpoint."""
        own = self.endpoint
        is_refused = isinstance(error, ConnectionRefusedError) and peer in self.known
        # A refusal at a loopback address of another machine says nothing about that machine.
        if is_refused and (
            addresses.is_loopback(own.host) or not addresses.is_loopback(dialled.host)
        ):
            return True
        if dialled.nonce not in own.unreachable:
            own.unreachable.append(dialled.nonce)
            self.directory.publish(own)
        endpoint = await self._published_endpoint(peer)
        if not endpoint:
            return bool(self.directory.error)
        return endpoint.nonce == dialled.nonce and own.nonce in endpoint.unreachable

    async def _greet(self, peer: int, endpoint: Endpoint) -> None:
        if self._listen_error or not endpoint.host:
            raise OSError(self._listen_error or "it cannot listen")
        *routes, last = addresses.routes(endpoint, self.endpoint.machine)
        for route in routes:
            try:
                if await self._greet_by(route, peer, endpoint):
                    return
            except _NoSuchGroupError:
                raise
            except (OSError, asyncio.TimeoutError) as error:
                if is_shortage(error):  # A worse route would stay after the shortage has passed.
                    raise
        await self._greet_by(last, peer, endpoint)

    async def _greet_by(
        self, route: addresses.SocketAddress, peer: int, endpoint: Endpoint
    ) -> bool:
        """Return whether the peer's own listener was reached, whatever it then said."""
        family, address = route
        with contextlib.ExitStack() as cleanup:
            sock = cleanup.enter_context(addresses.adopt(socket.socket(family)))
            connecting = asyncio.get_running_loop().sock_connect(sock, address)
            await asyncio.wait_for(connecting, _DIAL_TIMEOUT)
            if peer in self._decided:
                return True
            # There is no time limit from here: once the hello is out, the peer may count on it.
            self._greeting[peer] = endpoint.nonce
            cleanup.callback(self._greeting.pop, peer, None)
            sock.send(self._hello(endpoint.nonce))
            cleanup.callback(_say_goodbye, sock)
            hello = await listener.read_hello(sock)
            if hello and hello.nonce == listener.NO_SUCH_GROUP:
                raise _NoSuchGroupError("it does not have this group open")
            if hello and (hello.rank, hello.quoted) == (peer, self.endpoint.nonce):
                del self._greeting[peer]
                if self._settle(sock, hello):
                    cleanup.pop_all()
            # A listener that hangs up on the local socket means "not now". By TCP, it may also be
            # some other program that has the same port at another of the endpoint's addresses.
            return hello is not None or isinstance(address, str)

    def _welcome(self, sock: socket.socket, hello: Hello) -> bool:
        """Take a connection that the peer has made. Hanging up means "not now"."""
        peer = hello.rank
        # Such a peer has closed and come back, and must wait until this rank has closed too.
        has_come_back = self.nonces.get(peer, hello.nonce) != hello.nonce
        if peer >= self._size or has_come_back or hello.is_replaced != self.job.is_replaced():
            return False
        if hello.only_asks:
            sock.send(self._hello(hello.nonce))
            return False
        is_dialling = listener.names(self._greeting.get(peer, ""), hello.nonce)
        is_outranked = self._rank < peer and is_dialling
        if peer in self._decided or is_outranked:
            return False
        sock.send(self._hello(hello.nonce))
        return self._settle(sock, hello)

    def _settle(self, sock: socket.socket, hello: Hello) -> bool:
        if hello.rank in self._decided:
            return False
        try:
            wire.check_version(hello.version)
        except wire.WireError as error:
            self._decide(hello.rank, Loss(Cause.UNUSABLE, str(error)))
            return False
        self.nonces[hello.rank] = hello.nonce
        self._decide(hello.rank, sock)
        return True

    def _hello(self, quoted: str, only_asks: bool = False) -> bytes:
        nonce, is_replaced = self.endpoint.nonce, self.job.is_replaced()
        return Hello(wire.VERSION, self._rank, nonce, quoted, is_replaced, only_asks).pack()


def _say_goodbye(sock: socket.socket) -> None:
    """The peer may have taken this connection, and must not think that this rank has died."""
    with contextlib.suppress(OSError):
        system.send(sock, wire.pack(Goodbye(exits=False)), None)


def _unreachable(rank: int, peer: int, endpoint: Endpoint, error: Exception) -> Loss:
    if isinstance(error, _NoSuchGroupError):
        return Loss(Cause.CLOSED, "it has closed this group")
    return Loss(
        Cause.UNUSABLE,
        f"rank {rank} cannot connect to rank {peer} ({endpoint.host}:{endpoint.port}: "
        f"{str(error) or 'timed out'}); if it is alive, set GLOO_SOCKET_IFNAME to an interface "
        'that all hosts share, or use Channel(transport="group")',
    )
