"""One rank's side of a job: it asks for indices, and reports what the program has done with them.

The program takes from `todo` and adds to `done`, and may then be busy for any length of time. So
the runner sends the results that wait, returns the rest of a grant that has become slow, and times
the calls of the user's function.

Who may touch what: the program takes from `todo`, adds to `done` and `bytes_made`, enters and
removes its `calls`, and reads the other public attributes. The methods are for the thread that runs
the loop. The scheduler ignores whatever a rank says of an index that it no longer holds, so a
result that races with a timeout or a cancellation does no harm.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Protocol

from asyncobj._atomic import drain
from asyncobj._protocol.requests import Encoded
from asyncobj._services import records, tasks
from asyncobj._services.jobs import messages, pings
from asyncobj._services.jobs.messages import Ask, Batch, Made, Result, Says, Start, Terms
from asyncobj._services.jobs.problems import Kind, Problem
from asyncobj._services.jobs.scheduler import Scheduler
from asyncobj._services.records import Arrived, Header, Port

GRANT_TIME = 0.04  # A grant should take this long, which is many times the time to ask for one.
REPORT_EVERY = 0.015
# The first batch of a grant stays this long for the program to come back. That keeps a share's
# indices rising while the program polls, and a large item from travelling again and again.
RETURN_AFTER = 1.0
_MAX_GRANT = 4096
_MAX_GROWTH = 16  # A grant is at most so many times as large as the one before.


class Call(Protocol):
    """A call of the user's function that is under way."""

    indices: Batch
    # The rest of a failed batch, whose items are being run singly. The program runs an index that
    # it takes from here, and the runner returns one that it takes, so none runs twice.
    waiting: deque[int]
    started: float

    def stop(self) -> None:
        """Have its result dropped, and cancel it if it can be."""

    async def where(self) -> str:
        """Return its stack."""


class Runner:
    def __init__(self, port: Port, terms: Terms, on_change: Callable[[], object]) -> None:
        """`on_change` is called when the program may have something to do."""
        self.todo: deque[Batch] = deque()
        self.done: deque[Made] = deque()
        # The program is to run only these indices. Each has its item, if items travel.
        self.held: dict[int, Arrived | None] = {}
        self.calls: set[Call] = set()
        self.bytes_made = 0
        self.bytes_allowed = math.inf  # Once it has made more, the program takes no more batches.
        self.grants = 0
        self.is_asking = False
        self.is_dismissed = False
        self.forwarded: deque[Result] = deque()  # The results of a map that every rank gets.
        self.has_ended = False
        self.problem: Problem | Exception | None = None  # Why the job has ended, if it has failed.
        self.scheduler_rank = terms.root
        self.item_timeout = terms.item_timeout  # A grant brings the root's, which may be lower.

        self._port = port
        self._terms = terms
        self._on_change = on_change
        self._has_sent_ask = False
        self._quit_record: Header | None = None  # The LEAVE or STOP that is to be sent.
        self._granted_count = 0  # How many batches the last grant had, without those returned.
        self._granted_at = 0.0
        self._is_report_due = False
        self._expiry: str | None = None  # The reason in an EXPIRE that it has yet to answer.
        self._changed = tasks.Condition()
        self._calls_changed = tasks.Condition()

    async def run(self, scheduler: Scheduler, start: Start) -> None:
        """Take part in the job to its end. `scheduler` is run if this rank is to schedule."""
        terms, is_over = self._terms, asyncio.Event()
        work = [self._follow_schedulers(scheduler, start, is_over)]
        if not terms.is_share and terms.root != self._port.rank:
            work.append(
                pings.exchange(self._port, terms.root, terms.timeout, is_over, self._on_silence)
            )
        await tasks.run_all(*work)

    def ask(self, grants_seen: int) -> None:
        """The program has found nothing to take. If a grant has come since, that is the answer."""
        if grants_seen == self.grants and (not self.todo or self.is_out_of_room()):
            self.is_asking = True
        self.report()

    def report(self) -> None:
        """Send the results that wait now, and not after `REPORT_EVERY`."""
        self._is_report_due = True
        self._changed.notify()

    def leave(self) -> None:
        """Take no more items, and leave the rest to the others."""
        self._quit([Says.LEAVE])

    def stop(self, problem: Problem) -> None:
        """End the job for every rank."""
        self._quit([Says.STOP, problem])

    def is_out_of_room(self) -> bool:
        """Any thread may call this."""
        return self.bytes_made > self.bytes_allowed

    def _quit(self, header: Header) -> None:
        if not self._quit_record:
            self._quit_record = header
            self.held.clear()
            self.report()

    async def _follow_schedulers(
        self, scheduler: Scheduler, first: Start, is_over: asyncio.Event
    ) -> None:
        start: Start | None = first
        while start and self.scheduler_rank != self._port.rank:
            start = await self._serve()
        is_over.set()
        # A scheduler moves only after its own rank has left, so this is the last for this rank.
        if start:
            await tasks.run_all(scheduler.run(start), self._serve())

    async def _serve(self) -> Start | None:
        """Work for one scheduler. If it moves to another rank, return what it begins with there."""
        self._has_sent_ask = False  # The earlier scheduler would have answered before it moved.
        self._is_report_due = True
        last = await tasks.run_first(self._listen(), self._send_reports(), self._time_calls())
        if isinstance(last, Exception):
            self._end(last)
            return None
        assert last
        self._say([Says.BYE])
        match last:
            case [Says.MOVE, state]:
                start = Start(*state)
                self.scheduler_rank = start.members[0]
                return start
            case [Says.END, None]:
                self._end(None)
            case [Says.END, problem]:
                self._end(Problem(*problem))
        return None

    def _end(self, problem: Problem | Exception | None) -> None:
        if self.has_ended:
            return
        # A share's program may have given back an index that it had called done, and still gets it.
        if problem or not self._terms.is_share:
            self.todo.clear()
        self.held.clear()
        self.problem, self.has_ended = problem, True
        self._on_change()

    async def _on_silence(self) -> None:
        rank, root = self._port.rank, self._terms.root
        text = f"The root, rank {root}, had stopped answering for {self._terms.timeout:g} s."
        self.stop(Problem(Kind.RAISED, [rank], f"Rank {rank} has timed out: {text}"))
        self._end(Problem(Kind.LATE, [root], text))

    # Listening

    async def _listen(self) -> Header | Exception:
        """Return the scheduler's last record, or the reason that it cannot come."""
        while True:
            try:
                header, objects = await records.receive(
                    self._port, self.scheduler_rank, messages.TO_RUNNER
                )
            except Exception as error:
                return error.with_traceback(None)
            match header:
                case [Says.END | Says.MOVE, _]:
                    return header
                case [Says.GRANT, indices, batch_size, allowance, item_timeout] if (
                    not self._quit_record
                ):
                    self.item_timeout = min(self._terms.item_timeout, item_timeout)
                    self._on_grant(tuple(indices), batch_size, objects, allowance)
                case [Says.CANCEL, index]:
                    self._on_cancel(index)
                case [Says.EXPIRE, reason]:
                    self._expiry = reason
                    self._calls_changed.notify()
                case [Says.DISMISS]:
                    self.is_dismissed = True
                case [Says.RESULTS, indices, failed]:
                    self.forwarded.extend(messages.unpack(indices, failed, objects))
            self._on_change()
            del objects  # They would stay alive until the next record.

    def _on_grant(
        self, indices: tuple[int, ...], batch_size: int, items: list[Arrived], allowance: float
    ) -> None:
        # The cyclic collector soon ignores a tuple of numbers. Lists would set off full passes.
        batches = [indices[at : at + batch_size] for at in range(0, len(indices), batch_size)]
        self.held.update(zip(indices, items, strict=True) if items else dict.fromkeys(indices))
        self.bytes_allowed = self.bytes_made + allowance
        self._granted_count, self._granted_at = len(batches), tasks.now()
        self.is_asking = self._has_sent_ask = False
        # The program reads `grants` before it looks at `todo`. So if it has seen the new number,
        # it has seen these batches too, and its next `ask` is for more.
        self.todo.extend(batches)
        self.grants += 1
        self._changed.notify()
        if self.item_timeout < math.inf:
            self._calls_changed.notify()

    def _on_cancel(self, index: int) -> None:
        # The program enters a call and then looks at `held`. So either it sees that the index has
        # gone, or this sees the call.
        self.held.pop(index, None)
        for call in self.calls.copy():
            if not any(other in self.held for other in call.indices):
                call.stop()

    # Reporting

    async def _send_reports(self) -> None:
        while not self._quit_record:
            if self._is_report_due:
                self._send_report(self._take_todo() if self.is_out_of_room() else [])
            # The program adds to `done` before it takes more, so `todo` is looked at first.
            await self._changed.until(lambda: self._is_report_due or self.todo or self.done)
            left_before = len(self.todo)
            if not await self._changed.until(lambda: self._is_report_due, REPORT_EVERY):
                self._send_report(self._take_slow_batches(len(self.todo) == left_before))
        self._send_report(self._take_todo())
        self._say(self._quit_record)
        await tasks.forever()  # The scheduler's last record ends this.

    def _send_report(self, returned: list[int]) -> None:
        self._is_report_due = False
        *parcels, last = messages.pack(drain(self.done))
        for parcel in parcels:
            self._send_parcel(parcel, [], None)
        ask = None
        if self.is_asking and not self._has_sent_ask and not self._quit_record:
            self._has_sent_ask = True
            ask = self._next_ask()
        if last.indices or returned or ask:
            self._send_parcel(last, returned, ask)

    def _send_parcel(self, parcel: messages.Parcel, returned: list[int], ask: Ask | None) -> None:
        for index in chain(parcel.indices, returned):
            self.held.pop(index, None)
        self._say([Says.REPORT, parcel.indices, parcel.failed, returned, ask], parcel.objects)

    def _next_ask(self) -> Ask:
        batch_size = self._terms.batch_size or 1
        if self._terms.chunksize:
            return Ask(self._terms.chunksize, batch_size)
        # Ask for what fits in GRANT_TIME at the last grant's pace, which a few items may overrate.
        took = max(tasks.now() - self._granted_at, 1e-6)
        batches = int(self._granted_count * min(GRANT_TIME / took, _MAX_GROWTH))
        return Ask(max(1, min(batches * batch_size, _MAX_GRANT)), batch_size)

    def _take_slow_batches(self, has_stalled: bool) -> list[int]:
        """Take the indices that other ranks could run sooner, if this grant has become slow."""
        terms, waited = self._terms, tasks.now() - self._granted_at
        if not has_stalled and waited <= 2 * GRANT_TIME:
            return []
        is_fresh = waited < min(RETURN_AFTER, terms.timeout / 2)
        # A chunk stays whole, unless the program may be away from the job for any length of time.
        may_be_away = terms.is_share or (terms.is_imap and self._port.rank == terms.root)
        if terms.chunksize and (is_fresh or not may_be_away):
            return []
        has_begun = len(self.todo) < self._granted_count
        return self._take_todo(kept=1 if is_fresh and not has_begun else 0)

    def _take_todo(self, kept: int = 0) -> list[int]:
        """Take back all but the first `kept` batches, and return their indices."""
        indices: list[int] = []
        with contextlib.suppress(IndexError):  # The program has just taken the last.
            while len(self.todo) > kept:
                indices += self.todo.pop()
                self._granted_count -= 1
        return indices

    # Timing the calls

    async def _time_calls(self) -> None:
        """One task does both kinds of timeout, so that no TIMED_OUT can come after EXPIRED."""
        while True:
            await self._calls_changed.until(lambda: self._expiry or self._has_calls_to_time())
            # A call that begins during this wait is due later than the wait ends.
            limit, now = self.item_timeout, tasks.now()
            oldest = min((call.started for call in self.calls.copy()), default=now)
            await self._calls_changed.until(lambda: self._expiry, oldest + limit - now)
            reason, self._expiry = self._expiry, None
            if reason:
                await self._time_out(list(self.calls.copy()), reason)
                self._say([Says.EXPIRED])
                continue
            latest_start = max(oldest, tasks.now() - limit)
            late = [call for call in self.calls.copy() if call.started <= latest_start]
            if late:
                await self._time_out(late, f"fn had not returned after item_timeout={limit:g} s")

    def _has_calls_to_time(self) -> bool:
        return self.item_timeout < math.inf and bool(self.held or self.calls)

    async def _time_out(self, calls: list[Call], reason: str) -> None:
        """Give up on some calls. The program may be stuck, so return the items that wait for it."""
        self.calls.difference_update(calls)
        self._send_report(self._take_todo())
        for call in calls:
            self._send_report(list(drain(call.waiting)))
        calls.sort(key=lambda call: list(call.indices))  # A simulation must not see a set's order.
        await tasks.run_all(*[self._report_timeout(call, reason) for call in calls])

    async def _report_timeout(self, call: Call, reason: str) -> None:
        where = await call.where()
        call.stop()
        for index in call.indices:
            self.held.pop(index, None)
        self._say([Says.TIMED_OUT, call.indices, f"{reason}. It was here:\n{where}"])
        # That withdraws any ask, since a plain function also holds up the tasks beside it.
        self.is_asking = self._has_sent_ask = False
        self._on_change()

    def _say(self, header: Header, objects: Sequence[Encoded] = ()) -> None:
        records.send(self._port, self.scheduler_rank, messages.TO_SCHEDULER, header, objects)
