"""One rank's side of a job: it asks for indices, and reports what the program has done with them.

The program takes from `todo` and adds to `done`, and may then be busy for any length of time. So a
timer sends the results that wait, and returns the rest of a batch that has become slow.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from asyncobj._protocol.requests import Encoded
from asyncobj._services import mail
from asyncobj._services.jobs.messages import TO_RUNNER, TO_SCHEDULER, Problem, Says, Terms
from asyncobj._services.mail import Arrived, Event, Header, Port

T = TypeVar("T")

BATCH_TIME = 0.04  # A batch should take this long, which is many times the time to ask for one.
REPORT_EVERY = 0.015
# The first item of a batch stays this long for the program to come back. That keeps a share's
# indices rising while the program polls, and a large item from travelling again and again.
RETURN_AFTER = 1.0
_MAX_BATCH = 2048


class Ending(NamedTuple):
    problem: Problem | Exception | None
    objects: Sequence[Arrived] = ()


class Runner:
    """Other threads may use both deques, and read the other public attributes."""

    def __init__(
        self, port: Port, terms: Terms, on_change: Event, schedule: Callable[..., None]
    ) -> None:
        """`schedule` starts a scheduler on this rank."""
        self.todo: deque[tuple[int, Arrived | None]] = deque()
        self.done: deque[tuple[int, Encoded | None, bool]] = deque()  # The last says "failed".
        self.scheduler_rank = terms.root
        self.grants = 0
        self.wanted = 0  # What it has asked for and not yet been answered.
        self.is_dismissed = False
        self.ending: Ending | None = None
        self._port = port
        self._terms = terms
        self._on_change = on_change
        self._schedule = schedule
        self._parting: Header | None = None  # The LEAVE or STOP that it has sent.
        self._batch_size = 0  # This leaves out what it has returned.
        self._granted_at = 0.0
        self._left_before = 0  # The length of `todo` when the timer was set.
        self._unanswered = 0
        self._report_timer: mail.Timer | None = None
        self._ping_timer: mail.Timer | None = None

    def start(self) -> None:
        mail.Listener(self._port, self.scheduler_rank, TO_RUNNER, self._on_record, self._end)
        if self.scheduler_rank != self._port.rank and self._terms.timeout < math.inf:
            self._ping_timer = self._port.call_later(self._terms.timeout / 2, self._ping)

    def ask(self, grants_seen: int) -> None:
        """The program has found `todo` empty. If a grant has come since, that is the answer."""
        is_needed = grants_seen == self.grants and not (self.todo or self.wanted)
        self.report(self._next_size() if is_needed else 0)

    def report(self, wanted: int = 0, returned: Sequence[int] = ()) -> None:
        if self.ending or self._parting:
            return
        if (done := list(drain(self.done))) or wanted or returned:
            self.wanted = wanted or self.wanted
            indices, failed = [entry[0] for entry in done], [entry[0] for entry in done if entry[2]]
            results = [entry[1] for entry in done if entry[1] is not None]
            self._say([Says.REPORT, indices, failed, returned, wanted], results)
        # The program adds to `done` before it takes the next item, so `todo` is looked at first.
        if (self.todo or self.done) and not self._report_timer:
            self._left_before = len(self.todo)
            self._report_timer = self._port.call_later(REPORT_EVERY, self._report_by_timer)

    def leave(self) -> None:
        """Take no more items, and leave the rest to the others."""
        self._part([Says.LEAVE], [index for index, _ in drain(self.todo)])

    def stop(self, problem: Problem) -> None:
        """End the job for every rank."""
        self.todo.clear()
        self._part([Says.STOP, problem], [])

    def _part(self, header: Header, returned: list[int]) -> None:
        if not (self.ending or self._parting):
            self.report(returned=returned)
            self._parting = header
            self._say(header)

    def _next_size(self) -> int:
        if self._terms.chunksize:
            return self._terms.chunksize
        took = max(self._port.now() - self._granted_at, 1e-6)
        return max(1, min(int(self._batch_size * min(BATCH_TIME / took, 4)), _MAX_BATCH))

    def _report_by_timer(self) -> None:
        self._report_timer = None
        terms, waited = self._terms, self._port.now() - self._granted_at
        is_fresh = waited < min(RETURN_AFTER, terms.timeout / 2)
        kept = int(is_fresh and len(self.todo) >= self._batch_size)
        is_slow = len(self.todo) == self._left_before or waited > 2 * BATCH_TIME
        # A chunk stays whole, unless the program may be away from the job for any length of time.
        may_be_away = terms.is_share or (terms.length is None and self._port.rank == terms.root)
        may_return = is_slow and (not terms.chunksize or (may_be_away and not is_fresh))
        returned = [index for index, _ in drain(self.todo, kept, deque.pop)] if may_return else []
        self._batch_size -= len(returned)
        self.report(returned=returned)

    def _ping(self) -> None:
        """A scheduler may have nothing to say for long, so only an unanswered ping is lateness."""
        if self._unanswered == 2:
            text = f"the root, rank {self.scheduler_rank}, had stopped answering"
            self.stop(Problem(False, [self._port.rank], text))
            return self._end(TimeoutError(text))
        if not self._unanswered:
            self._say([Says.PING])
        self._unanswered += 1
        self._ping_timer = self._port.call_later(self._terms.timeout / 2, self._ping)

    def _on_record(self, header: Header, objects: list[Arrived]) -> bool:
        self._unanswered = 0
        if is_last := header[0] in (Says.END, Says.MOVE):
            self._say([Says.BYE])
        match header:
            case [Says.GRANT, indices] if not self._parting:
                self._batch_size, self._granted_at = len(indices), self._port.now()
                self.todo.extend(list(zip(indices, objects or repeat(None), strict=False)))
                self.grants, self.wanted = self.grants + 1, 0
                self._left_before = 0
                self.report()
            case [Says.DISMISS]:
                self.is_dismissed = True
            case [Says.END, problem]:
                self._end(problem and Problem(*problem), objects)
            case [Says.MOVE, members, *state]:
                self._follow(members, state)
        self._on_change()
        return not is_last

    def _follow(self, members: list[int], state: list[Any]) -> None:
        self.scheduler_rank = members[0]
        if self.scheduler_rank == self._port.rank:
            self._schedule(members, members, *state)
        self.start()
        # The earlier scheduler would have answered before it moved, so it never will.
        if self._parting:
            self._say(self._parting)
        else:
            self.report(self.wanted)

    def _end(self, problem: Problem | Exception | None, objects: Sequence[Arrived] = ()) -> None:
        if problem or not self._terms.is_share:
            self.todo.clear()
        self.ending = self.ending or Ending(problem, objects)
        for timer in filter(None, (self._report_timer, self._ping_timer)):
            timer.cancel()
        self._on_change()

    def _say(self, header: Header, objects: Sequence[Encoded] = ()) -> None:
        mail.send(self._port, self.scheduler_rank, TO_SCHEDULER, header, objects)


def drain(
    queue: deque[T], kept: int = 0, pop: Callable[[deque[T]], T] = deque.popleft
) -> Iterator[T]:
    """Take all but `kept` entries from a deque that another thread may be using too."""
    try:
        for _ in range(len(queue) - kept):
            yield pop(queue)
    except IndexError:
        return
