"""Records between the ranks of a service: a header of plain data, and any encoded objects.

A service's state machine knows only a `Port`, so the simulator can run it. Small objects share the
header's message, and each of the others follows in a message of its own.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from asyncobj._errors import ClosedError, PeerLostError
from asyncobj._protocol.requests import Encoded

Event = Callable[[], object]
Header = Sequence[Any]
Arrived = Encoded | Exception  # An object, or the reason that it could not be received.

BATCH_BYTES = 2**17  # So much of the objects may share the header's message.
_APART = -1


class Timer(Protocol):
    def cancel(self) -> None: ...


class Port(Protocol):
    """A channel's messages and a clock. One thread makes all its calls and gets its callbacks."""

    rank: int
    size: int

    def send(self, peer: int, tag: int, content: Encoded, done: Event) -> None:
        """Call `done` once the message has been sent or has failed."""

    def receive(self, peer: int, tag: int, done: Callable[[Arrived], None]) -> None: ...

    def now(self) -> float: ...

    def call_later(self, seconds: float, event: Event) -> Timer: ...


def size_of(content: object) -> int:
    return len(content) if type(content) is bytes else getattr(content, "nbytes", 0)


def after(count: int, event: Event) -> Event:
    """Return a function whose `count`th call runs `event`."""

    def count_down() -> None:
        nonlocal count
        count -= 1
        if not count:
            event()

    return count_down


def send(
    port: Port,
    peer: int,
    tag: int,
    header: Header,
    objects: Sequence[Encoded] = (),
    done: Event = lambda: None,
) -> None:
    lengths, together, apart, room = [], [], [], BATCH_BYTES
    for obj in objects:
        if type(obj) is bytes and (length := len(obj)) <= room:
            room -= length
            lengths.append(length)
            together.append(obj)
        else:
            lengths.append(_APART)
            apart.append(obj)
    first = b"".join([json.dumps([header, lengths]).encode(), b"\n", *together])
    one_done = after(1 + len(apart), done)
    for content in (first, *apart):
        port.send(peer, tag, content, one_done)


class Listener:
    """Passes one peer's records to `on_record` until that returns False, or the peer is lost.

    Every service marks its last record, so that no receive or message is left behind.
    """

    def __init__(
        self,
        port: Port,
        peer: int,
        tag: int,
        on_record: Callable[[Header, list[Arrived]], bool],
        on_lost: Callable[[Exception], None],
    ) -> None:
        self._port, self._peer, self._tag = port, peer, tag
        self._on_record = on_record
        self._on_lost = on_lost
        self._header: Header = ()
        self._objects: list[Arrived] = []
        self._missing: list[int] = []  # The places of the objects to come, last first.
        port.receive(peer, tag, self._on_message)

    def _on_message(self, content: Arrived) -> None:
        if self._missing and not isinstance(content, (PeerLostError, ClosedError)):
            self._objects[self._missing.pop()] = content
        elif isinstance(content, Exception):
            return self._on_lost(content)
        else:
            assert isinstance(content, bytes)
            self._unpack(content)
        if not self._missing:
            objects, self._objects = self._objects, []
            if not self._on_record(self._header, objects):
                return
        self._port.receive(self._peer, self._tag, self._on_message)

    def _unpack(self, first: bytes) -> None:
        at = first.index(b"\n") + 1
        self._header, lengths = json.loads(first[:at])
        for place, length in enumerate(lengths):
            if length == _APART:
                self._missing.append(place)
            self._objects.append(b"" if length == _APART else first[at : (at := at + length)])
        self._missing.reverse()
