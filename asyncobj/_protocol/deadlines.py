"""Deadlines and warnings about slow calls, with one timer for all and none when there are no calls.

A rank knows only which neighbour it waits for, and that neighbour may itself be waiting. So a slow
call announces itself in the group's store, and a rank that must name the late ones reads them all.
"""

import math
import weakref
from collections.abc import Mapping

from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._protocol.collectives import Collectives, CollectiveState, PayloadProgress
from asyncobj._protocol.effects import (
    Effect,
    Finish,
    PublishTurns,
    ReadTurns,
    SetTimer,
    Turns,
    Warn,
)
from asyncobj._protocol.frames import Kind
from asyncobj._protocol.mailbox import Mailbox
from asyncobj._protocol.outbox import Outbox
from asyncobj._protocol.requests import Receive, Request, Send

ANNOUNCE_AFTER = 0.05
EARLIEST_VERDICT = 0.2  # Ranks that came with this one need the time to announce themselves.
WARN_AFTER = 60.0
POLL_PATIENCE = 30.0  # How long a receive with timeout=0 waits for a message that it has found.
_TICK = 0.01  # Calls that expire this close together are handled together.


class Deadlines:
    def __init__(
        self,
        rank: int,
        size: int,
        effects: list[Effect],
        collectives: Collectives,
        outbox: Outbox,
        mailbox: Mailbox,
    ) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._collectives = collectives
        self._outbox = outbox
        self._mailbox = mailbox
        self._due = math.inf
        self._announced: Turns = {}
        self._expired: weakref.WeakSet[Request] = weakref.WeakSet()
        self._warned: weakref.WeakSet[Request] = weakref.WeakSet()
        self._surveying: set[CollectiveState] = set()

    def watch(self, request: Request) -> None:
        self._wake_by(request.started + min(request.timeout, ANNOUNCE_AFTER))

    def tick(self, now: float) -> None:
        self._due = soonest = math.inf
        self._announce()
        for call in self._collectives.users_calls():
            if not call.is_aborted:
                limit = max(call.request.timeout, EARLIEST_VERDICT)
                is_due, when = self._check(call.request, limit, now)
                soonest = min(soonest, when)
                if is_due:
                    self._survey_for(call)
        for request in self._outbox.requests():
            soonest = min(soonest, self._check_message(request, request.timeout, now))
        for request in self._mailbox.requests():
            # To wait without limit for a message is a server's normal state, and no stall.
            if request.timeout != math.inf and isinstance(request.action, Receive):
                soonest = min(soonest, self._check_receive(request, request.action, now))
        self._wake_by(max(soonest, now + _TICK))

    def on_turns(self, made: Mapping[int, Turns] | None) -> None:
        """Report the slow collectives. `made` is None if the store could not be read."""
        calls, self._surveying = self._surveying, set()
        for call in calls:
            if self._collectives.calls.get((call.channel, call.turn)) is call:
                self._report(call.request, *self._blame(call, made), is_held=True)

    def _check(self, request: Request, limit: float, now: float) -> tuple[bool, float]:
        """Return whether there is something to report now, and when to look again."""
        if request in self._expired:
            return False, math.inf
        deadline = request.started + limit
        if now >= deadline:
            self._expired.add(request)
            return True, math.inf
        if request in self._warned:
            return False, deadline
        if now >= request.started + WARN_AFTER:
            self._warned.add(request)
            return True, deadline
        return False, min(deadline, request.started + WARN_AFTER)

    def _check_receive(self, request: Request, action: Receive, now: float) -> float:
        if not self._mailbox.is_waiting(request, action):
            return math.inf  # An earlier withdrawal has just let a message reach it.
        is_fetching = request.timeout == 0 and self._mailbox.is_matched(request, action)
        when = self._check_message(request, POLL_PATIENCE if is_fetching else request.timeout, now)
        if request in self._expired:
            self._mailbox.withdraw(request, action, None)
        return when

    def _check_message(self, request: Request, limit: float, now: float) -> float:
        is_due, when = self._check(request, limit, now)
        if is_due:
            ranks = peers_of(request, self._rank, self._size)
            self._report(request, ranks, name_ranks(ranks), isinstance(request.action, Send))
        return when

    def _survey_for(self, call: CollectiveState) -> None:
        if not self._surveying:
            self._effects.append(ReadTurns())
        self._surveying.add(call)

    def _blame(
        self, call: CollectiveState, made: Mapping[int, Turns] | None
    ) -> tuple[set[int], str]:
        """Return the ranks that a collective waits for, and words for them."""
        if made is not None and not call.has_sizes and call.round == 0:
            others = (rank for rank in range(self._size) if rank != self._rank)
            late = {rank for rank in others if made.get(rank, {}).get(call.channel, 0) <= call.turn}
            if late:
                return late, f"{name_ranks(late)}, which had not made the call"
        payloads = call.payloads or PayloadProgress()
        busy = {part.src for part in call.parts if part.kind == Kind.STAGED} & set(payloads.awaited)
        if any(payload.is_staged for payload in payloads.own.values()):
            busy = {self._rank}
        if busy:
            return busy, f"{name_ranks(busy)}, whose accelerator was busy when it made the call"
        silent = payloads.culprits() or self._collectives.waiting_for(call) or {self._rank}
        return silent, f"{name_ranks(silent)}, which had stopped answering or could not be reached"

    def _report(self, request: Request, ranks: set[int], words: str, is_held: bool) -> None:
        if request not in self._expired:
            return self._effects.append(Warn(f"{request} has waited {WARN_AFTER:g} s for {words}"))
        fate = "The call keeps its turn" if is_held else "The receive is withdrawn"
        error = DeadlineError(
            f"{request} timed out after {request.timeout:g} s waiting for {words}. {fate} and the "
            "channel still works: see what holds them up, or give a longer timeout. If no "
            'connection can be made, set GLOO_SOCKET_IFNAME or use Channel(transport="group").',
            ranks=ranks,
        )
        self._effects.append(Finish(request, error, is_held))

    def _announce(self) -> None:
        made = self._collectives.made
        turns = {call.channel: made[call.channel] for call in self._collectives.users_calls()}
        if turns and turns != self._announced:
            self._announced = turns
            self._effects.append(PublishTurns(turns))

    def _wake_by(self, when: float) -> None:
        if when < self._due:
            self._due = when
            self._effects.append(SetTimer(when))


def peers_of(request: Request, rank: int, size: int) -> set[int]:
    """Return the ranks that a send or a receive is with."""
    action = request.action
    if isinstance(action, Send):
        return {action.peer}
    peers = action.peers if isinstance(action, Receive) else None
    return set(peers or set(range(size)) - {rank} or {rank})
