"""Grants a job's indices to whichever rank asks, takes in the results, and ends the job.

A rank is out only when the scheduler has sent it END, so it is then free to exit. The scheduler of
a share moves to another rank when its own rank leaves, once no index is held.

A runner times its own calls. The scheduler steps in when no rank has a result for `timeout`, or one
stops answering pings. It sends EXPIRE, and a runner that answers says exactly which calls were
under way. If none comes the rank is frozen, and a try has failed for every item that it holds.

Who may touch what: all of this is for the thread that runs the loop, except as `Backlog` and
`Ledger` say.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import chain
from typing import Protocol

from asyncobj._errors import name_ranks
from asyncobj._protocol.requests import Encoded
from asyncobj._services import records, tasks
from asyncobj._services.jobs import messages, pings
from asyncobj._services.jobs.backlog import Backlog
from asyncobj._services.jobs.ledger import Isolation, Ledger
from asyncobj._services.jobs.messages import Ask, Made, Result, Says, Start, Terms
from asyncobj._services.jobs.problems import Kind, Problem, name_items
from asyncobj._services.jobs.supply import Supply
from asyncobj._services.records import Header, Port

ANSWER_TIME = 0.5  # How long a runner gets to answer EXPIRE.
_MIN_PATIENCE = 1.0  # On a busy machine, a healthy rank can be silent for a good part of this.


class Surroundings(Protocol):
    """What the scheduler can learn about other ranks, for the texts of its errors."""

    async def where(self, ranks: set[int]) -> str:
        """Return some lines on where the ranks are, each of which follows a newline."""

    def why_lost(self, rank: int) -> str: ...


class Scheduler:
    def __init__(
        self, port: Port, terms: Terms, surroundings: Surroundings, on_change: Callable[[], object]
    ) -> None:
        """`on_change` is called when the program may have a result to take."""
        self.ledger = Ledger(terms.length or 0, terms.max_retries)
        self.backlog = Backlog(terms.max_buffered)
        self._supply = Supply(terms, self.ledger, self.backlog)
        self._port = port
        self._terms = terms
        self._surroundings = surroundings
        self._on_change = on_change
        self._survives_timeouts = bool(terms.max_retries or terms.return_exceptions)

        # The ranks that have yet to get their last record. Each one's event is set when it has.
        self._members: dict[int, asyncio.Event] = {}
        self._asks: dict[int, Ask] = {}  # The oldest comes first.
        self._silent: set[int] = set()  # These have yet to answer EXPIRE, and get no grant.
        self._stuck: set[int] = set()  # These have had a call time out, and not asked since.

        self._source_problem: Problem | None = None  # The job ends with this once all is done.

        self._progressed_at = 0.0
        self._is_moving = False
        self._last_record: Header | None = None  # Once this is set, nothing else counts.
        self._own_problem: Problem | None = None  # This rank's runner gets it with its END.
        self._is_woken = False
        self._changed = tasks.Condition()
        self._ended_or_answered = tasks.Condition()

    async def run(self, start: Start) -> None:
        """Return once every member has answered its last record, or is lost."""
        self._members = {rank: asyncio.Event() for rank in start.members}
        self.ledger.held = {rank: set() for rank in start.runners}
        if self._terms.is_share:
            self.ledger.first_fresh, self.ledger.returned = start.first_fresh, list(start.returned)
        self._progressed_at = tasks.now()
        work = [
            self._grant_until_the_end(),
            self._watch_progress(),
            *map(self._listen, start.members),
        ]
        if not self._terms.is_share:
            for rank, is_out in self._members.items():
                if rank != self._port.rank:
                    work.append(self._watch_rank(rank, is_out))
        await tasks.run_all(*work)

    # The root's program calls these.

    def add(
        self, items: list[Encoded | Problem | None], fill_time: float, needed: int | None = None
    ) -> None:
        """Add the next items of an imap. None stands for one that has been cancelled.

        The other arguments are those of `Supply.expect_more`.
        """
        if self._last_record:
            return
        self._supply.expect_more(fill_time, needed)
        for index, item in zip(self._supply.add_indices(len(items)), items, strict=True):
            if item is None:
                self.ledger.cancel(index)
            elif isinstance(item, Problem):
                self.ledger.cancel(index)
                self._fail_item(index, item)
            else:
                self._supply.items[index] = item
        self.wake()

    def add_no_more(self, problem: Problem | None) -> None:
        self._supply.has_all = True
        self._source_problem = problem
        self.wake()

    def cancel(self, index: int) -> None:
        self._supply.items.pop(index, None)
        self.backlog.discard(index)
        holder = self.ledger.cancel(index)
        if holder is not None and not self._last_record:
            self._say(holder, [Says.CANCEL, index])
        self.wake()
        self._on_change()

    def forward(self, results: list[Made]) -> None:
        """Send results to every other rank."""
        if self._last_record:
            return
        for indices, failed, objects in messages.pack(results):
            for rank in self._others():
                self._say(rank, [Says.RESULTS, indices, failed], objects)

    def end(self, problem: Problem | None) -> None:
        self._conclude([Says.END, problem], problem)

    def wake(self) -> None:
        """Something has changed that may allow a grant, or end the job."""
        self._is_woken = True
        self._changed.notify()

    # Granting

    async def _grant_until_the_end(self) -> None:
        while not self._last_record:
            self._is_woken = False
            self.backlog.update_is_full()
            # This is read first. If it ran out just after the asks were looked at, a batch that
            # had been held back would have nothing to wake it.
            was_filling = self._supply.time_left_to_fill() > 0
            self._answer_asks()
            self._end_if_over()
            was_idle = not self._supply.has_indices() and self.ledger.is_settled()
            fill_wait = self._supply.time_left_to_fill()
            is_filling = self._asks and (was_filling or fill_wait)
            await self._changed.until(lambda: self._is_woken, fill_wait if is_filling else math.inf)
            if was_idle:  # Waiting for the root's items or for its loop is no rank's lateness.
                self._progressed_at = tasks.now()
        await self._send_last_records()

    def _answer_asks(self) -> None:
        for rank, ask in list(self._asks.items()):
            if self._is_moving or self._last_record or not self._supply.has_indices():
                return
            grant = None if rank in self._silent else self._supply.grant(rank, ask)
            if grant:
                del self._asks[rank]
                self._progressed_at = tasks.now()
                fields = grant.indices, grant.batch_size, grant.allowance, self._terms.item_timeout
                self._say(rank, [Says.GRANT, *fields], grant.items)

    # Listening

    async def _listen(self, rank: int) -> None:
        while True:
            try:
                header, objects = await records.receive(self._port, rank, messages.TO_SCHEDULER)
            except Exception as error:
                self._on_lost(rank, error)
                self.wake()
                return
            if header[0] == Says.BYE:
                return
            if rank in self._members and not self._last_record:
                self._on_record(rank, header, objects)
                self.wake()
            del objects  # They would stay alive until the next record.

    def _on_record(self, rank: int, header: Header, objects: list[records.Arrived]) -> None:
        match header:
            case [Says.REPORT, done, failed, returned, ask]:
                self._on_results(rank, messages.unpack(done, failed, objects))
                # A share's program that is interrupted returns an index that it had called done.
                if not self._terms.is_share:
                    returned = self.ledger.held_among(rank, returned)
                self.ledger.take_back(rank, returned)
                if ask and rank in self.ledger.held:
                    self._asks[rank] = Ask(*ask)
                    self._stuck.discard(rank)
            case [Says.TIMED_OUT, indices, text]:
                self._on_timed_out(rank, indices, text)
            case [Says.EXPIRED]:
                self._silent.discard(rank)
                self._ended_or_answered.notify()
            case [Says.LEAVE]:
                self._on_leave(rank)
            case [Says.STOP, problem]:
                self.end(Problem(*problem))

    def _on_results(self, rank: int, results: Iterable[Result]) -> None:
        accepted = [result for result in results if self.ledger.finish(rank, result[0])]
        if not accepted or self._terms.is_share:
            return
        self._progressed_at = tasks.now()
        for place, (index, result) in enumerate(accepted):
            self._supply.items.pop(index, None)
            # The rank has passed `return_exceptions`, but the root has not.
            if isinstance(result, Problem) and not self._terms.return_exceptions:
                self.end(result)
                del accepted[place:]
                break
        self.backlog.add(rank, accepted)
        self._on_change()

    def _on_timed_out(self, rank: int, indices: list[int], text: str) -> None:
        self._stuck.add(rank)
        self._asks.pop(rank, None)  # Its program asks anew as soon as it is free.
        self._progressed_at = tasks.now()
        held = self.ledger.held_among(rank, indices)
        is_final = self._may_fail_for_good(indices)
        for index in self.ledger.count_failure(rank, held, Isolation.OWN_CALL, is_final):
            what = f"Item {index} timed out on rank {rank}{self._tries()}"
            if len(indices) > 1:
                what += f", in a batch of {name_items(indices)}"
            self._fail_item(index, Problem(Kind.LATE, [rank], f"{what}: {text}", index))

    def _may_fail_for_good(self, late: list[int]) -> bool:
        """Any one of several late items may be at fault, so none gets an error as its result."""
        return len(late) == 1 or not self._terms.return_exceptions

    def _on_leave(self, rank: int) -> None:
        self.ledger.take_back(rank, list(self.ledger.held.get(rank, ())))
        self._remove_runner(rank)
        if rank != self._port.rank:
            self._members.pop(rank).set()
            self._say(rank, [Says.END, None])
        elif self._terms.is_share and self._others():
            self._is_moving = True
        else:
            self.end(None)

    def _on_lost(self, rank: int, error: Exception) -> None:
        if rank not in self._members or self._last_record:
            return
        self._members.pop(rank).set()
        if rank == self._port.rank or (rank in self.ledger.held and not self._terms.max_retries):
            self.end(Problem(Kind.LOST, [rank], f"The job has lost a rank: {error}"))
            return
        held = sorted(self.ledger.held.get(rank, ()))
        for index in self.ledger.count_failure(rank, held, Isolation.OWN_RANK):
            text = (
                f"Rank {rank} was lost while it held item {index}{self._tries()} "
                f"({self._surroundings.why_lost(rank)}). The item may be what ends its process; "
                "see that rank's log."
            )
            self._fail_item(index, Problem(Kind.LOST, [rank], text, index))
        self._remove_runner(rank)

    def _remove_runner(self, rank: int) -> None:
        self._asks.pop(rank, None)
        self.ledger.held.pop(rank, None)

    def _tries(self) -> str:
        retries = self._terms.max_retries
        return f", on its last try with max_retries={retries}" if retries else ""

    def _fail_item(self, index: int, problem: Problem) -> None:
        self._supply.items.pop(index, None)
        if self._terms.return_exceptions:
            self.backlog.add(problem.ranks[0], [(index, problem)])
            self._on_change()
        else:
            self.end(problem)

    # Lateness

    async def _watch_progress(self) -> None:
        while True:
            progressed_at = self._progressed_at
            time_left = progressed_at + self._terms.timeout - tasks.now()
            if await self._ended_or_answered.until(lambda: self._last_record, time_left):
                return
            if self._progressed_at == progressed_at:
                await self._on_no_progress()
                self._progressed_at = tasks.now()

    async def _on_no_progress(self) -> None:
        holders = self.ledger.holders()
        reason = f"no result had come for timeout={self._terms.timeout:g} s"
        if holders and self._survives_timeouts:
            await tasks.run_all(*[self._expire(rank, reason) for rank in sorted(holders)])
        elif holders:
            held = sorted(chain.from_iterable(self.ledger.held.values()))
            text = (
                f"{reason}, and {name_ranks(holders)} had not finished {name_items(held)}. The "
                "timeout must cover the slowest item."
            )
            await self._give_up(holders, text, held[0])
        elif self._supply.has_indices() and self.ledger.held and not self._has_able_rank():
            late = set(self.ledger.held)
            text = f"{reason}, and no rank could take items: {name_ranks(late)} had asked for none."
            await self._give_up(late, text, None)

    def _has_able_rank(self) -> bool:
        """The root counts while it is away in its loop, since that time is not bounded."""
        root = self._port.rank
        is_root_able = root in self.ledger.held and root not in self._stuck
        return is_root_able or bool(self._asks.keys() - self._silent)

    async def _give_up(self, late: set[int], text: str, index: int | None) -> None:
        text += await self._surroundings.where(late)
        root = self._port.rank
        theirs = Problem(Kind.RAISED, [root], f"The root, rank {root}, has timed out: {text}")
        self._conclude([Says.END, theirs], Problem(Kind.LATE, sorted(late), text, index))

    async def _watch_rank(self, rank: int, is_out: asyncio.Event) -> None:
        """Notice a frozen rank, which `_watch_progress` does not while others have results."""
        terms = self._terms
        limit = min(terms.item_timeout, terms.timeout if self._survives_timeouts else math.inf)
        patience = max(limit, _MIN_PATIENCE)
        reason = f"the rank had not answered for {patience:g} s"
        await pings.exchange(
            self._port, rank, patience, is_out, partial(self._expire, rank, reason)
        )

    async def _expire(self, rank: int, reason: str) -> None:
        """Take from a rank all that it holds."""
        if self._last_record or rank not in self._members:
            return
        # Until it has answered, it may still report on its old grants. If it had been granted the
        # same indices anew, that would count against their new tries.
        if rank not in self._silent:
            self._silent.add(rank)
            self._say(rank, [Says.EXPIRE, reason])
        has_answered = await self._ended_or_answered.until(
            lambda: rank not in self._silent, ANSWER_TIME
        )
        if has_answered or not self.ledger.held.get(rank):
            return
        where = await self._surroundings.where({rank})
        if self._last_record or rank not in self._silent:
            return
        held = sorted(self.ledger.held.get(rank, ()))
        is_final = self._may_fail_for_good(held)
        for index in self.ledger.count_failure(rank, held, Isolation.OWN_RANK, is_final):
            text = f"Item {index} timed out on rank {rank}{self._tries()}: {reason}.{where}"
            self._fail_item(index, Problem(Kind.LATE, [rank], text, index))
        self._progressed_at = tasks.now()
        self.wake()

    # Ending

    def _end_if_over(self) -> None:
        terms, ledger = self._terms, self.ledger
        has_granted_all = self._supply.has_granted_all()
        if self._last_record:
            return
        # The root's program ends a map, once it has loaded the results and sent them on.
        if has_granted_all and ledger.is_settled() and not terms.is_map:
            self.end(self._source_problem)
        elif self._is_moving and ledger.is_settled():
            others = self._others()
            start = Start(others, others, ledger.first_fresh, ledger.returned)
            self._conclude([Says.MOVE, start] if others else [Says.END, None], None)
        elif not ledger.held and self._supply.has_indices() and not terms.is_share:
            gone = sorted(set(range(self._port.size)) - self._members.keys())
            self.end(Problem(Kind.LOST, gone, "Every rank that runs items has left or is lost."))
        elif has_granted_all and terms.is_map and not self._may_get_indices_back():
            for rank in list(self._asks):
                self._remove_runner(rank)
                self._say(rank, [Says.DISMISS])

    def _may_get_indices_back(self) -> bool:
        """A retry or the rest of a slow grant would need an idle rank, so none is dismissed."""
        held = self.ledger.held.values()
        return bool(self._terms.max_retries) or any(len(indices) > 1 for indices in held)

    def _conclude(self, last_record: Header, own_problem: Problem | None) -> None:
        """Decide what the other members hear last, and what this rank does. The first call wins."""
        if not self._last_record:
            self._last_record, self._own_problem = last_record, own_problem
            self._ended_or_answered.notify()
            self.wake()

    async def _send_last_records(self) -> None:
        assert self._last_record
        self._supply.items.clear()
        for is_out in self._members.values():
            is_out.set()
        sends = {rank: self._say(rank, self._last_record) for rank in self._others()}
        # After a success this rank hears last, so that the others no longer need it by then. But a
        # send to a frozen rank may never end.
        if not self._own_problem:
            for rank, sent in sends.items():
                if rank not in self._silent:
                    await sent
        self._say(self._port.rank, [Says.END, self._own_problem])

    def _others(self) -> list[int]:
        return sorted(self._members.keys() - {self._port.rank})

    def _say(
        self, rank: int, header: Header, objects: list[Encoded] | None = None
    ) -> Awaitable[object]:
        return records.send(self._port, rank, messages.TO_RUNNER, header, objects or ())
