"""Deadlines and warnings about slow calls, with one timer for all and none when there are no calls.

A rank knows only which neighbour it waits for, and that neighbour may itself be waiting. So a rank
with a slow collective publishes its turns in the group's store, and a rank that must name the late
ones reads everyone's.

Only the engine's thread may touch anything here.
"""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._protocol.collectives import Collectives, CollectiveState, State
from asyncobj._protocol.effects import (
    Effect,
    Finish,
    Lateness,
    PublishTurns,
    ReadTurns,
    SetTimer,
    Turns,
    Warn,
)
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.mailbox import Mailbox
from asyncobj._protocol.requests import Collective, Receive, Request, Send

PUBLISH_AFTER = 0.05
MIN_COLLECTIVE_TIMEOUT = 0.2  # Ranks that came with this one need the time to publish their turns.
WARN_AFTER = 60.0
FETCH_TIMEOUT = 30.0  # How long a receive with timeout=0 waits for a message that it has found.
_TICK = 0.01  # Calls that expire this close together are handled together.

_FATES = {
    Collective: "The call still stands and keeps its turn: it finishes when they come, and its "
    "result is dropped. A retry is a new call, which pairs with their next one. To wait in steps, "
    "pass timeout=math.inf and repeat the future's wait(timeout).",
    Send: "The send still stands and may yet arrive, so a retry would send the object twice.",
    Receive: "The receive is withdrawn and the channel still works.",
}


class _Blame(NamedTuple):
    ranks: set[int]
    words: str
    punctual: Sequence[int] = ()


class Deadlines:
    def __init__(
        self,
        rank: int,
        size: int,
        effects: list[Effect],
        collectives: Collectives,
        mailbox: Mailbox,
        losses: Losses,
    ) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._collectives = collectives
        self._mailbox = mailbox
        self._losses = losses
        self._timer = math.inf
        self._published: Turns = {}
        self._watched: dict[Request, bool] = {}  # With whether it has had its warning.
        # When to look at each request next. Entries of finished ones stay until they are half.
        self._heap: list[tuple[float, int, Request]] = []
        self._numbers = itertools.count()
        self._to_report: dict[Request, bool] = {}  # With whether it has expired.
        self._awaiting_turns: dict[Request, bool] = {}  # Those for which a read is under way.

    def watch(self, request: Request) -> None:
        # To wait without limit for a message is a server's normal state, and no stall.
        if request.timeout != math.inf or isinstance(request.action, (Collective, Send)):
            self._watched[request] = False
            self._look_at(request, request.started + min(request.timeout, PUBLISH_AFTER))

    def forget(self, request: Request) -> None:
        self._watched.pop(request, None)
        if len(self._heap) > 2 * len(self._watched):
            self._heap = [entry for entry in self._heap if entry[2] in self._watched]
            heapq.heapify(self._heap)

    def tick(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            _, _, request = heapq.heappop(self._heap)
            if request in self._watched:
                self._check(request, now)
        self._read_turns()
        turns = self._collectives.unfinished_turns()
        if turns and turns != self._published:
            self._published = turns
            self._effects.append(PublishTurns(turns))
        self._timer = math.inf
        if self._heap:
            self._set_timer(max(self._heap[0][0], now + _TICK))

    def on_turns(self, made: Mapping[int, Turns] | None) -> None:
        """Report the slow collectives. `made` is None if the store could not be read."""
        requests, self._awaiting_turns = self._awaiting_turns, {}
        for request, has_expired in requests.items():
            call = self._collectives.by_request.get(request)
            if call:
                self._report(request, has_expired, self._blame(call, made))
        self._read_turns()

    def _read_turns(self) -> None:
        """A call never shares a read that is under way, which may be older than the call itself."""
        if self._to_report and not self._awaiting_turns:
            self._awaiting_turns, self._to_report = self._to_report, {}
            self._effects.append(ReadTurns())

    def _check(self, request: Request, now: float) -> None:
        if isinstance(request.action, Receive) and not self._mailbox.is_waiting(request):
            return  # It has just ended.
        if self._is_fetching_poll(request, now):
            self._look_at(request, now + _TICK)
            return
        deadline, warn_at = request.started + _limit(request), request.started + WARN_AFTER
        has_expired = now >= deadline
        is_slow = now >= warn_at and not self._watched[request]
        if not has_expired:
            self._watched[request] |= is_slow
            self._look_at(request, deadline if self._watched[request] else min(deadline, warn_at))
        if not has_expired and not is_slow:
            return
        if isinstance(request.action, Collective):
            self._to_report[request] = has_expired
        else:
            self._report(request, has_expired, self._blame_for_message(request))

    def _is_fetching_poll(self, request: Request, now: float) -> bool:
        """Return whether this is a receive with timeout=0 that has found a large message."""
        is_poll = isinstance(request.action, Receive) and request.timeout == 0
        has_time = now < request.started + FETCH_TIMEOUT
        return is_poll and has_time and self._mailbox.has_message_for(request)

    def _blame_for_message(self, request: Request) -> _Blame:
        action, peers = request.action, peers_of(request, self._rank, self._size)
        assert not isinstance(action, Collective)
        lost = peers & self._losses.known.keys()
        ranks = peers - lost or peers
        words = name_ranks(ranks)
        others = self._mailbox.other_tags(request, peers) if isinstance(action, Receive) else []
        if action.tag or others:
            words += f", with tag {action.tag}"
        if others:
            listed = ", ".join(f"tag {tag} from rank {src}" for src, tag in others[:4])
            words += f". Messages with other tags are waiting: {listed}"
        if lost:
            reason = self._losses.known[min(lost)].reason
            words += f". Lost, and so not waited for: {name_ranks(lost)} (dead or gone: {reason})"
        return _Blame(ranks, words)

    def _blame(self, call: CollectiveState, made: Mapping[int, Turns] | None) -> _Blame:
        if made is not None and call.state in (State.JOINING, State.SIZES):
            others = (rank for rank in range(self._size) if rank != self._rank)
            late = {rank for rank in others if made.get(rank, {}).get(call.channel, 0) <= call.turn}
            if late:
                punctual = [rank for rank in range(self._size) if rank not in late]
                return _Blame(late, f"{name_ranks(late)}, which had not made the call", punctual)
        busy = call.payloads.busy_accelerators() if call.payloads else set()
        if busy:
            words = f"{name_ranks(busy)}, whose accelerator was busy when it made the call"
            return _Blame(busy, words)
        culprits = call.payloads.culprits() if call.payloads else set()
        silent = culprits or self._collectives.waiting_for(call) or {self._rank}
        words = f"{name_ranks(silent)}, which had stopped answering or could not be reached"
        return _Blame(silent, words)

    def _report(self, request: Request, has_expired: bool, blame: _Blame) -> None:
        ranks, words, punctual = blame
        lateness = Lateness(ranks, request.timeout, punctual)
        if not has_expired:
            text = f"{request} has waited {WARN_AFTER:g} s for {words}"
            self._effects.append(Warn(request, text, lateness))
            return
        fate = _FATES[type(request.action)]
        text = f"{request} timed out after {request.timeout:g} s waiting for {words}. {fate}"
        error = DeadlineError(text, ranks=ranks)
        if not isinstance(request.action, Receive):
            self._effects.append(Finish(request, error, is_held=True, lateness=lateness))
        elif self._mailbox.expire(request, error):  # A waiter may have given it a message just now.
            self._effects.append(Finish(request, error, lateness=lateness))

    def _look_at(self, request: Request, when: float) -> None:
        if when != math.inf:
            heapq.heappush(self._heap, (when, next(self._numbers), request))
            self._set_timer(when)

    def _set_timer(self, when: float) -> None:
        if when < self._timer:
            self._timer = when
            self._effects.append(SetTimer(when))


def _limit(request: Request) -> float:
    if isinstance(request.action, Collective):
        return max(request.timeout, MIN_COLLECTIVE_TIMEOUT)
    return request.timeout


def peers_of(request: Request, rank: int, size: int) -> set[int]:
    """Return the ranks that a send or a receive is with."""
    action = request.action
    if isinstance(action, Send):
        return {action.peer}
    assert isinstance(action, Receive)
    if action.src is not None:
        return {action.src}
    return set(action.needs or set(range(size)) - {rank} or {rank})
