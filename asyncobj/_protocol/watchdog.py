"""Deadlines and slow-call warnings, with one timer for all calls and none when there are none.

A rank only knows which neighbour it waits for, and that neighbour may itself be waiting. So a slow
call announces itself, and whoever must name the late ranks reads everyone's announcements.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._protocol import wire
from asyncobj._protocol.call import Call, Op
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.streams import Streams
from asyncobj._protocol.world import Turns, World

ANNOUNCE_AFTER = 0.05
EARLIEST_VERDICT = 0.2  # gives ranks that came with this one the time to announce themselves
WARN_AFTER = 60.0
_TICK = 0.01


class Watchdog:
    def __init__(self, world: World, collectives: Collectives, streams: Streams) -> None:
        self._world = world
        self._collectives = collectives
        self._streams = streams
        self._due = math.inf
        self._cancel: Callable[[], None] = lambda: None
        self._announced: Turns = {}

    def watch(self, call: Call) -> None:
        self._wake_by(call.started + min(call.timeout, ANNOUNCE_AFTER))

    def _wake_by(self, when: float) -> None:
        if when < self._due:
            self._cancel()
            self._due = when
            self._cancel = self._world.call_at(when, self._sweep)

    def _sweep(self) -> None:
        now = self._world.now()
        self._due = soonest = math.inf
        self._announce()
        overdue = []
        for call in [*self._collectives.calls.values(), *self._streams.calls]:
            if call.expired or (call.opener and call.op is Op.RECV):
                continue
            patience = 0 if call.op >= Op.SEND else EARLIEST_VERDICT
            deadline = call.started + max(call.timeout, patience)
            warning = math.inf if call.warned else call.started + WARN_AFTER
            if now >= deadline:
                call.expired = True
                overdue.append((call, True))
            elif now >= warning:
                call.warned = True
                overdue.append((call, False))
                soonest = min(soonest, deadline)
            else:
                soonest = min(soonest, deadline, warning)
        self._wake_by(max(soonest, now + _TICK))
        self._report([(call, due) for call, due in overdue if call.op >= Op.SEND], None)
        if collectives := [(call, due) for call, due in overdue if call.op < Op.SEND]:
            self._world.survey(partial(self._report, collectives))

    def _announce(self) -> None:
        made = self._collectives.made
        turns = {channel: made[channel] for channel, _ in self._collectives.calls}
        if turns and turns != self._announced:
            self._announced = turns
            self._world.announce(turns)

    def _report(self, overdue: list[tuple[Call, bool]], made: Mapping[int, Turns] | None) -> None:
        for call, past_deadline in overdue:
            if call.op is Op.RECV and past_deadline:
                if call not in self._streams.calls:  # an earlier withdrawal let a message reach it
                    continue
                self._streams.withdraw(call)
            elif call.op < Op.SEND and (call.channel, call.seq) not in self._collectives.calls:
                continue
            ranks, state = _awaited(call, made)
            if past_deadline:
                call.fail(_deadline_error(call, ranks, state))
            else:
                call.warn(f"{call} has waited {WARN_AFTER:g} s for {state}")


def _awaited(call: Call, made: Mapping[int, Turns] | None) -> tuple[list[int], str]:
    """Return the ranks that a call waits for, and words for them."""
    if call.op >= Op.SEND:
        return [call.root], f"rank {call.root}"
    work = call.work
    if made is not None and (not work or work.kind == wire.SIZES):
        others = (rank for rank in range(call.size) if rank != call.rank)
        if late := [rank for rank in others if made.get(rank, {}).get(call.channel, 0) <= call.seq]:
            return late, f"{name_ranks(late)}, which had not made the call"
    silent = sorted(work.unheard | work.unsent) if work else []
    if not silent:
        return [call.rank], "this rank's own device"
    return silent, f"{name_ranks(silent)}, which had stopped answering or could not be reached"


def _deadline_error(call: Call, ranks: list[int], state: str) -> DeadlineError:
    fate = "The receive is withdrawn" if call.op is Op.RECV else "The call keeps its turn"
    return DeadlineError(
        f"{call} timed out after {call.timeout:g} s waiting for {state}. {fate} and the channel "
        "still works: see what holds them up, or give a longer timeout. If no connection can be "
        'made, set GLOO_SOCKET_IFNAME or use Channel(transport="group").',
        ranks=ranks,
    )
