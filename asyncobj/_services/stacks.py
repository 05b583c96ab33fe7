"""Asks other ranks where they are. Their I/O threads answer, so their programs need not.

When every rank times out at once, each asks a relay among the ranks that made the call. The relays
form a tree and share an answer among all who wait for it, so a late rank is asked only by the top.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from asyncobj._call.control import Reach
from asyncobj._errors import name_ranks
from asyncobj._protocol.effects import Lateness
from asyncobj._services.mail import Event, Timer

TOPIC = 1
ANSWER_TIME = 0.3  # How long a late rank gets. With the relays' time this stays under 0.5 s.
MIN_TIMEOUT = 0.1  # A shorter timeout is a program that polls, and not a stall.
_RELAY_TIME = 0.15
_FRESH_FOR = 0.15
_MAX_ASKED, _MAX_PLACES = 64, 4
_WIDTH = 16
_CHECK_EVERY = 0.05

Place = str | int  # The last frames of a rank's main thread, or else its `Reach`.

_SILENCES = {
    Reach.LINKED: "no answer; stopped, or holding the GIL in C code, or its network is down",
    Reach.LOST: "lost",
    Reach.NOT_OPENED: "has never used asyncobj on this group; it may be stuck before its first "
    "call, or be unpatched and in torch's own call",
    Reach.NOT_LINKED: "no answer and no connection yet; stopped, holding the GIL in C code, or out "
    'of reach, in which case set GLOO_SOCKET_IFNAME or use Channel(transport="group")',
}


class Port(Protocol):
    rank: int

    def notify(self, peer: int, topic: int, data: bytes) -> None: ...

    def reach(self, peer: int) -> Reach: ...

    def now(self) -> float: ...

    def call_later(self, seconds: float, event: Event) -> Timer: ...


class Stacks:
    def __init__(self, port: Port, brief: Callable[[], str], full: Callable[[], str]) -> None:
        """`brief` and `full` describe this rank."""
        self._port = port
        self._brief, self._full = brief, full
        self._places: dict[int, tuple[float, Place]] = {}  # With when each was learnt.
        # The ranks whose place is on its way, and by which ask.
        self._asked: dict[int, object] = {}
        self._waiters: dict[Event, set[int]] = {}  # With the ranks that each still lacks.
        self._requests: dict[int, Callable[[int, str], None]] = {}
        self._request_count = 0

    def collect(
        self, ranks: Iterable[int], timeout: float, done: Callable[[dict[int, str | None]], object]
    ) -> None:
        """Ask each rank itself for all of its stacks."""
        port, number, give_up_at = self._port, self._request_count, self._port.now() + timeout
        texts: dict[int, str | None] = dict.fromkeys(ranks)
        unheard = set(texts)
        self._request_count += 1

        def finish() -> None:
            if self._requests.pop(number, None):
                done(texts)

        def on_answer(rank: int, text: str) -> None:
            texts[rank] = text
            unheard.discard(rank)
            if not unheard:
                finish()

        def check() -> None:
            unheard.difference_update([rank for rank in unheard if port.reach(rank) is Reach.LOST])
            if unheard and (left := give_up_at - port.now()) > 0:
                port.call_later(min(left, _CHECK_EVERY), check)
            else:
                finish()

        self._requests[number] = on_answer
        for rank in texts:
            self._say(rank, "stacks?", number)
        check()

    def explain(self, lateness: Lateness, done: Callable[[str], object]) -> None:
        """Give `done` some lines on where the late ranks are."""
        ranks = sorted(lateness.ranks)[:_MAX_ASKED]
        if lateness.timeout < MIN_TIMEOUT or not ranks:
            done("")
            return
        relays = _relays(self._port.rank, lateness.punctual)
        wait = ANSWER_TIME if relays else min(ANSWER_TIME, lateness.timeout)
        self._locate(ranks, relays, wait, lambda places: done(_describe(ranks, places)))

    def on_notice(self, peer: int, data: bytes) -> None:
        match json.loads(data):
            case ["stacks?", number]:
                self._say(peer, "stacks", number, self._full())
            case ["stacks", number, text] if number in self._requests:
                self._requests[number](peer, text)
            case ["place?"]:
                self._say(peer, "places", [[self._port.rank, self._brief()]])
            case ["places?", ranks, relays]:
                self._locate(ranks, relays, ANSWER_TIME, partial(self._relay, peer))
            case ["places", places]:
                self._learn(dict(places))

    def _relay(self, peer: int, places: dict[int, Place]) -> None:
        self._say(peer, "places", list(places.items()))

    def _locate(
        self,
        ranks: list[int],
        relays: Sequence[int],
        wait: float,
        done: Callable[[dict[int, Place]], object],
    ) -> None:
        port, oldest = self._port, self._port.now() - _FRESH_FOR
        for rank in ranks:
            if rank in self._places and self._places[rank][0] < oldest:
                del self._places[rank]
        missing = {rank for rank in ranks if rank not in self._places}

        def finish() -> None:
            if self._waiters.pop(finish, None) is not None:
                done({rank: self._places[rank][1] for rank in ranks if rank in self._places})

        self._waiters[finish] = missing
        if not missing:
            return finish()
        limit = wait + _RELAY_TIME * bool(relays)
        if unasked := sorted(missing - self._asked.keys()):
            self._asked.update(dict.fromkeys(unasked, finish))
            port.call_later(limit, partial(self._give_up, unasked, finish, bool(relays)))
            if relays:
                self._say(relays[0], "places?", unasked, relays[1:])
            for rank in () if relays else unasked:
                self._say(rank, "place?")
        port.call_later(limit + 0.001, finish)

    def _give_up(self, ranks: list[int], ask: object, was_relayed: bool) -> None:
        silent = [rank for rank in ranks if self._asked.get(rank) is ask]
        for rank in silent:
            del self._asked[rank]
        if not was_relayed:  # A relay's silence says nothing about the late rank.
            self._learn({rank: self._port.reach(rank) for rank in silent})

    def _learn(self, places: dict[int, Place]) -> None:
        for rank, place in places.items():
            self._places[rank] = self._port.now(), place
            self._asked.pop(rank, None)
        for finish, missing in list(self._waiters.items()):
            missing.difference_update(places)
            if not missing:
                finish()

    def _say(self, peer: int, *fields: Any) -> None:
        self._port.notify(peer, TOPIC, json.dumps(fields).encode())


def _relays(rank: int, punctual: Sequence[int]) -> list[int]:
    """Return the ranks above this one in the tree, nearest first."""
    position, relays = punctual.index(rank) if rank in punctual else 0, []
    while position:
        position = (position - 1) // _WIDTH
        relays.append(punctual[position])
    return relays


def _describe(ranks: list[int], places: dict[int, Place]) -> str:
    groups: dict[Place | None, list[int]] = {}
    for rank in ranks:
        groups.setdefault(places.get(rank), []).append(rank)
    # The few that are elsewhere are likelier to be the cause than the many at one place.
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    largest = ordered.pop()
    lines = []
    for place, group in [*ordered[: _MAX_PLACES - 1], largest]:
        if isinstance(place, str):
            lines.append(f"{name_ranks(group)}, in the main thread:\n{place}")
        else:
            why = "could not be asked in time" if place is None else _SILENCES[Reach(place)]
            lines.append(f"{name_ranks(group)}: {why}")
    if others := [rank for _, group in ordered[_MAX_PLACES - 1 :] for rank in group]:
        lines.append(f"{name_ranks(others)}: elsewhere; Channel.stacks() shows where")
    return "".join(f"\n{line}" for line in lines)
