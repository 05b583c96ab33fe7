"""Where a rank listens, and the ways to reach it there.

Who may touch what: any thread may call the functions. A connector's own `Endpoint` changes only on
the I/O thread.
"""

import hashlib
import ipaddress
import json
import os
import socket
import weakref
from dataclasses import asdict, dataclass, field, fields

import psutil
from torch.distributed import HashStore, PrefixStore, Store, TCPStore

from asyncobj._compat import system
from asyncobj._protocol.collectives import MACHINE_ID_BYTES
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

EVERY_INTERFACE = "0.0.0.0"

SocketAddress = tuple[socket.AddressFamily, str | tuple[str, int]]


@dataclass
class Endpoint:
    """What a rank tells the others about itself. Every wire version keeps the first five fields."""

    nonce: str  # A dialler must quote this, so a stale endpoint or a stranger gets no link.
    host: str = ""  # This is empty if the rank cannot listen.
    port: int = 0
    turns: dict[str, int] = field(default_factory=dict)  # The calls made, if some are slow.
    unreachable: list[str] = field(default_factory=list)  # The nonces that it has failed to dial.
    other_hosts: list[str] = field(default_factory=list)
    machine: str = ""
    world_token: str = ""  # The nonces of its other groups follow from this.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Endpoint":
        # Fields of other versions are dropped, so that the hello gets to report the difference.
        known = {f.name for f in fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in known})


class _Sockets:
    def __init__(self) -> None:
        self.open: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def after_fork(self) -> None:
        # While a forked child holds them open, peers cannot see its parent die.
        for sock in list(self.open):
            sock.close()


def adopt(sock: socket.socket) -> socket.socket:
    """Make a socket ready for the I/O thread."""
    sock.setblocking(False)
    shared(_Sockets).open.add(sock)
    return sock


def machine_id() -> str:
    name = system.machine_name().encode()
    return hashlib.blake2b(name, digest_size=MACHINE_ID_BYTES).hexdigest()


def innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def choose_host(store: Store) -> str:
    """Return the address of GLOO_SOCKET_IFNAME, or else the one that leads to the store's host."""
    names = os.environ.get("GLOO_SOCKET_IFNAME")
    if names:
        name = names.split(",")[0]
        hosts = _addresses_of(name)
        if hosts:
            return hosts[0]
        raise OSError(f"GLOO_SOCKET_IFNAME={name} is not an interface with an address")
    store = innermost(store)
    if isinstance(store, TCPStore):
        return _address_towards(store.host)
    if isinstance(store, HashStore):  # Only the threads of one process can share this store.
        return "127.0.0.1"
    # Nothing says where the other ranks are, and a host's own name often resolves to loopback.
    host = _address_towards(socket.gethostname())
    return EVERY_INTERFACE if is_loopback(host) else host


def public_hosts(host: str) -> list[str]:
    """Return the addresses at which others may find a listener on `host`, likeliest first."""
    if host != EVERY_INTERFACE:
        return [host]
    hosts = [found for interface in psutil.net_if_addrs() for found in _addresses_of(interface)]
    ipv4_hosts = [found for found in hosts if family_of(found) == socket.AF_INET]
    return sorted(ipv4_hosts, key=is_loopback) or ["127.0.0.1"]


def local_address(host: str, port: int) -> str | None:
    return system.local_address(f"asyncobj/{host}/{port}")


def routes(endpoint: Endpoint, own_machine: str) -> list[SocketAddress]:
    """Return the ways to reach a rank, best first."""
    found: list[SocketAddress] = []
    name = local_address(endpoint.host, endpoint.port)
    if name and endpoint.machine == own_machine:
        found.append((socket.AF_UNIX, name))
    for host in (endpoint.host, *endpoint.other_hosts):
        found.append((family_of(host), (host, endpoint.port)))
    return found


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _addresses_of(interface: str) -> list[str]:
    entries = psutil.net_if_addrs().get(interface, [])
    hosts = [e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)]
    return [host for host in hosts if "%" not in host]  # Link-local ones mean nothing elsewhere.


def _address_towards(name: str) -> str:
    try:
        candidates = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        # With no free descriptor, glibc may say that the name is unknown. This raises in that case.
        socket.socket().close()
        candidates = []
    for family, kind, _, _, address in sorted(candidates):  # This puts IPv4 first.
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This picks a route and sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            if is_shortage(error):  # Otherwise this rank would listen on loopback for good.
                raise
    return "127.0.0.1"  # Gloo does the same.
