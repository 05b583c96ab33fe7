"""Where a rank listens: a TCP port, and a Unix socket for ranks on the same machine."""

import ctypes
import ipaddress
import os
import socket
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore


class _Interface(ctypes.Structure):
    """The leading fields of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def listen(store: Store) -> list[socket.socket]:
    """Listen on GLOO_SOCKET_IFNAME, else on the interface that leads to the store's host."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        host = _address_of(names.split(",")[0])
    else:
        host = _address_towards(store.host if isinstance(store, TCPStore) else socket.gethostname())
    tcp = socket.create_server((host, 0), family=_family_of(host), backlog=socket.SOMAXCONN)
    family, name = route(host, tcp.getsockname()[1], host)
    return [tcp, socket.create_server(name, family=family, backlog=socket.SOMAXCONN)]


def route(host: str, port: int, own_host: str) -> tuple[socket.AddressFamily, Any]:
    """Return the family and address by which to reach a listener from `own_host`."""
    if host == own_host:
        return socket.AF_UNIX, f"\0asyncobj/{host}/{port}"  # abstract: no file to clean up
    return _family_of(host), (host, port)


def tune(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)  # fits the CPU's cache
    else:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def means_the_same(host: str, own_host: str) -> bool:
    """Return whether `host` leads from here to the machine that gave it out."""
    return not ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(own_host).is_loopback


def _address_towards(name: str) -> str:
    try:
        candidates = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        candidates = []
    for family, kind, _, _, address in sorted(candidates):  # IPv4 first
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # picks a route and sends nothing
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return "127.0.0.1"  # as Gloo does


def _address_of(interface: str) -> str:
    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    libc.getifaddrs(ctypes.byref(first))
    hosts = []
    at = first.value
    while at:
        entry = _Interface.from_address(at)
        at = entry.next
        if entry.name.decode() == interface and entry.address:
            text = ctypes.create_string_buffer(128)
            address = ctypes.c_void_p(entry.address)
            libc.getnameinfo(address, 128, text, len(text), None, 0, socket.NI_NUMERICHOST)
            hosts.append(text.value.decode())
    libc.freeifaddrs(first)
    for host in hosts:
        if host and "%" not in host:  # a link-local address means nothing to other hosts
            return host
    raise OSError(f"GLOO_SOCKET_IFNAME={interface} is not an interface with an address")
