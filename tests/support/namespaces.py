"""Ranks in network namespaces, joined by a cable or by a relay that can delay or cut their links.

Needs root and iproute2. The namespaces have no route to anything but each other.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time

from tests.support.launch import environment

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001


class Network(contextlib.ExitStack):
    """`delay` is one way, in seconds. Packets to or from a rank in `cut` are dropped."""

    def __init__(self, size, delay=0.0):
        super().__init__()
        self.size, self.delay, self.cut = size, delay, set()
        self._names = [f"ao{os.getpid()}r{rank}" for rank in range(size)]
        self._stopped = False

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.push(self.__exit__)
            self._devices = [self._add_host(rank) for rank in range(self.size)]
            on_error.pop_all()
        relay = threading.Thread(target=self._relay)
        relay.start()
        self.callback(relay.join)
        self.callback(setattr, self, "_stopped", True)
        return self

    def start(self, *args, **env):
        return _start(self, self._names, args, env)

    def _add_host(self, rank):
        name = self._names[rank]
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
        device = os.open("/dev/net/tun", os.O_RDWR)
        self.callback(os.close, device)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN_NO_PI))
        _ip("link", "set", name, "netns", name)
        _bring_up(name, rank, "mtu", "60000")
        return device

    def _relay(self):
        in_flight = collections.deque()
        while not self._stopped:
            pause = max(0, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
            for device in select.select(self._devices, [], [], pause)[0]:
                packet = os.read(device, 2**16)
                ends = (packet[15] - 1, packet[19] - 1)
                if packet[0] >> 4 == 4 and 0 <= ends[1] < self.size and self.cut.isdisjoint(ends):
                    in_flight.append((time.monotonic() + self.delay, ends[1], packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                _, rank, packet = in_flight.popleft()
                os.write(self._devices[rank], packet)


class Cable(contextlib.ExitStack):
    """Two machines on one veth pair, limited to `rate` each way. `machines` has each rank's."""

    def __init__(self, machines, rate=None):
        super().__init__()
        self._machines, self._rate = machines, rate
        self._names = [f"ao{os.getpid()}m{machine}" for machine in range(2)]

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.push(self.__exit__)
            for name in self._names:
                _ip("netns", "add", name)
                self.callback(_ip, "netns", "delete", name)
            one, two = self._names
            _ip("link", "add", one, "netns", one, "type", "veth", "peer", two, "netns", two)
            for machine, name in enumerate(self._names):
                _bring_up(name, machine)
                if self._rate:
                    limit = ["tbf", "rate", self._rate, "burst", "1mb", "limit", "32mb"]
                    subprocess.run(
                        ["tc", "-n", name, "qdisc", "add", "dev", name, "root", *limit], check=True
                    )
            on_error.pop_all()
        return self

    def start(self, *args, **env):
        return _start(self, [self._names[machine] for machine in self._machines], args, env)


def _start(stack, names, args, env):
    """Start `python ARGS` in each rank's namespace, with torchrun's variables set."""
    shared = {"MASTER_ADDR": _host(0), "MASTER_PORT": 29500, "WORLD_SIZE": len(names)}
    processes = []
    for rank, name in enumerate(names):
        command = ["ip", "netns", "exec", name, sys.executable, *args]
        variables = environment(RANK=rank, GLOO_SOCKET_IFNAME=name, **shared, **env)
        processes.append(subprocess.Popen(command, env=variables))
        stack.callback(processes[-1].kill)
    return processes


def _bring_up(name, number, *settings):
    _ip("-n", name, "address", "add", f"{_host(number)}/24", "dev", name)
    _ip("-n", name, "link", "set", name, *settings, "up")
    _ip("-n", name, "link", "set", "lo", "up")


def _host(rank):
    return f"10.213.0.{rank + 1}"


def _ip(*args):
    subprocess.run(["ip", *args], check=True)
