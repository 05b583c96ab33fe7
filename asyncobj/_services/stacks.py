"""Asks other ranks where they are. Their I/O threads answer, so their programs need not.

When every rank times out at once, each asks a relay among the ranks that made the call. The relays
form a tree and share an answer among all who wait for it, so a late rank is asked only by the top.

Who may touch what: any thread may construct `Stacks`. The rest is for the one that runs the loop.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from asyncobj._call.control import Control, Reach
from asyncobj._errors import name_ranks
from asyncobj._protocol.effects import Lateness
from asyncobj._services import tasks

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


class _Sighting(NamedTuple):
    place: Place
    when: float


class _Inquiry:
    """One call of `collect`."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.texts: dict[int, str | None] = dict.fromkeys(ranks)
        self.unheard = set(self.texts)
        self.changed = tasks.Condition()

    def on_answer(self, rank: int, text: str) -> None:
        self.texts[rank] = text
        self.unheard.discard(rank)
        self.changed.notify()


class Stacks:
    def __init__(self, control: Control, brief: Callable[[], str], full: Callable[[], str]) -> None:
        """`brief` and `full` describe this rank."""
        self._control = control
        self._brief = brief
        self._full = full
        self._sightings: dict[int, _Sighting] = {}  # The last of each rank.
        self._sighted = tasks.Condition()
        self._asked: set[int] = set()  # The ranks whose place is on its way.
        self._inquiries: dict[int, _Inquiry] = {}  # By number.
        self._numbers = itertools.count()

    async def collect(self, ranks: Iterable[int], timeout: float) -> dict[int, str | None]:
        """Ask each rank itself for all of its stacks."""
        give_up_at = tasks.now() + timeout
        number = next(self._numbers)
        inquiry = self._inquiries[number] = _Inquiry(ranks)
        for rank in inquiry.texts:
            self._say(rank, "stacks?", number)
        # Nothing announces a loss here, so this looks for those at intervals.
        while inquiry.unheard - self._control.lost().keys() and tasks.now() < give_up_at:
            pause = min(_CHECK_EVERY, give_up_at - tasks.now())
            await inquiry.changed.until(lambda: not inquiry.unheard, pause)
        del self._inquiries[number]
        return inquiry.texts

    async def explain(self, lateness: Lateness) -> str:
        """Return some lines on where the late ranks are."""
        if not is_worth_asking(lateness):
            return ""
        ranks = sorted(lateness.ranks)[:_MAX_ASKED]
        relays = _relays(self._control.rank, lateness.punctual)
        wait = ANSWER_TIME if relays else min(ANSWER_TIME, lateness.timeout)
        return _describe(ranks, await self._locate(ranks, relays, wait))

    def on_notice(self, peer: int, data: bytes) -> None:
        match json.loads(data):
            case ["stacks?", number]:
                self._say(peer, "stacks", number, self._full())
            case ["stacks", number, text] if number in self._inquiries:
                self._inquiries[number].on_answer(peer, text)
            case ["place?"]:
                self._say(peer, "places", [[self._control.rank, self._brief()]])
            case ["places?", ranks, relays]:
                self._control.spawn(self._relay(peer, ranks, relays))
            case ["places", places]:
                self._learn(dict(places))

    async def _relay(self, peer: int, ranks: list[int], relays: list[int]) -> None:
        places = await self._locate(ranks, relays, ANSWER_TIME)
        self._say(peer, "places", list(places.items()))

    async def _locate(self, ranks: list[int], relays: list[int], wait: float) -> dict[int, Place]:
        """Return the places that can be had in time. No rank is asked about twice at once."""
        oldest = tasks.now() - _FRESH_FOR

        def is_known(rank: int) -> bool:
            return rank in self._sightings and self._sightings[rank].when >= oldest

        asked = [rank for rank in ranks if not is_known(rank) and rank not in self._asked]
        self._ask(asked, relays)
        limit = wait + _RELAY_TIME if relays else wait
        await self._sighted.until(lambda: all(map(is_known, ranks)), limit)

        silent = [rank for rank in asked if not is_known(rank)]
        self._asked.difference_update(silent)
        if silent and not relays:  # A relay's silence says nothing about the late rank.
            self._learn({rank: self._control.reach(rank) for rank in silent})
        return {rank: self._sightings[rank].place for rank in ranks if is_known(rank)}

    def _ask(self, ranks: list[int], relays: list[int]) -> None:
        self._asked.update(ranks)
        if not relays:
            for rank in ranks:
                self._say(rank, "place?")
        elif ranks:
            self._say(relays[0], "places?", ranks, relays[1:])

    def _learn(self, places: dict[int, Place]) -> None:
        for rank, place in places.items():
            self._sightings[rank] = _Sighting(place, tasks.now())
            self._asked.discard(rank)
        self._sighted.notify()

    def _say(self, peer: int, *fields: Any) -> None:
        self._control.notify(peer, TOPIC, json.dumps(fields).encode())


def is_worth_asking(lateness: Lateness) -> bool:
    return bool(lateness.ranks) and lateness.timeout >= MIN_TIMEOUT


def _relays(rank: int, punctual: Sequence[int]) -> list[int]:
    """Return the ranks above this one in the tree, nearest first."""
    position = punctual.index(rank) if rank in punctual else 0
    relays = []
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
    others = [rank for _, group in ordered[_MAX_PLACES - 1 :] for rank in group]
    if others:
        lines.append(f"{name_ranks(others)}: elsewhere; Channel.stacks() shows where")
    return "".join(f"\n{line}" for line in lines)
