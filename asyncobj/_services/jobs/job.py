"""A job on real ranks. Its runner and scheduler live on the I/O thread, and this is the way there.

Who may touch what: the program's threads use the runner and the backlog as those say, and otherwise
only post events. So Ctrl-C harms neither. The methods at the end are for the I/O thread.
"""

from collections.abc import Callable
from functools import partial

from asyncobj._call.call import Call
from asyncobj._call.promise import Promise
from asyncobj._errors import (
    AsyncObjError,
    MismatchError,
    PeerLostError,
    RemoteError,
)
from asyncobj._protocol.deadlines import MIN_COLLECTIVE_TIMEOUT
from asyncobj._runtime.failures import clone
from asyncobj._runtime.process import logger
from asyncobj._services import tasks
from asyncobj._services.channel_port import ChannelPort
from asyncobj._services.coding import Coder
from asyncobj._services.jobs import problems
from asyncobj._services.jobs.messages import Start, Terms
from asyncobj._services.jobs.problems import Kind, Problem
from asyncobj._services.jobs.runner import Runner
from asyncobj._services.jobs.scheduler import Scheduler
from asyncobj._services.records import Arrived
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.waiting import Changes, on_io_thread

Event = Callable[[], object]


class Job:
    def __init__(self, opening: Call, terms: Terms) -> None:
        self.opening = opening
        self.channel = Subchannel(opening)
        self.coder = Coder(opening)
        if not terms.is_share:
            terms = terms._replace(timeout=max(self.channel.timeout, MIN_COLLECTIVE_TIMEOUT))
        self.terms = terms
        self.is_root = opening.session.rank == terms.root
        self.changes = Changes()
        self.ended = Promise()
        self.own_error: BaseException | None = None  # Why this rank has stopped the job.
        port = ChannelPort(self.channel)
        self.scheduler = Scheduler(port, terms, _Surroundings(self.channel), self.changes.announce)
        self.runner = Runner(port, terms, self._on_change)
        self._has_started = False

    def open(self, at_exit: Event) -> None:
        """Start once the opening has ended. An exit calls `at_exit` and waits for the job's end.

        A call that has been interrupted in here may call it again.
        """
        self.opening.session.exit_callbacks[self] = at_exit
        self.opening.listen(partial(self.post, self._start))

    def post(self, event: Event) -> None:
        """Call a method of the runner's or the scheduler's, which may be before they run."""
        if not self.opening.is_inherited():
            on_io_thread(event)

    def ask(self, grants_seen: int) -> None:
        """Have the runner send the results so far and ask for more, unless it has done both."""
        if self.runner.done or not self.runner.is_asking:
            self.post(partial(self.runner.ask, grants_seen))

    def leave(self) -> None:
        self.post(self.runner.leave)

    def stop(self, error: BaseException, problem: Problem | None = None) -> None:
        """End the job on every rank. The others fail with `problem`, or else with the error's."""
        if self.own_error is None:
            self.own_error = error
        self.post(partial(self.runner.stop, problem or self.problem(error, "The job failed")))

    def problem(self, error: BaseException, what: str, index: int | None = None) -> Problem:
        return problems.raised(self.opening.session.rank, error, what, index)

    def error_for(self, problem: Problem) -> AsyncObjError:
        return problem.to_error(self.opening.request)

    def value_or_error(self, loaded: object) -> object:
        """Return what the program gets for something that `load` has returned."""
        return self.error_for(loaded) if type(loaded) is Problem else loaded

    def error(self) -> BaseException | None:
        """Return why a job that has ended has failed on this rank."""
        if self.own_error is not None:
            return self.own_error
        problem = self.runner.problem
        return self.error_for(problem) if isinstance(problem, Problem) else problem

    def load(self, index: int, result: Arrived | Problem) -> object:
        """Return an item's result, or the `Problem` that `return_exceptions` makes its result."""
        if isinstance(result, Problem):
            return result
        try:
            return self.coder.decode(result)
        except Exception as error:
            what = f"The result of item {index} could not be received"
            if self.terms.return_exceptions:
                return self.problem(error, what, index)
            problems.annotate(error, what, index)
            self.stop(error, self.problem(error, what, index))
            raise

    # The rest runs on the I/O thread.

    def _start(self) -> None:
        """Run the job, which after some errors of the opening is only to tell the other ranks."""
        if self._has_started:
            self._on_change()  # The exit callback may have been added anew.
            return
        self._has_started = True
        assert self.opening.outcome
        failed = self.opening.outcome.failed
        error = clone(failed.copy) if failed else None
        self.opening.ignore()  # The job reports its error.
        # After these the job exists on no rank. After another error it may exist on some.
        if not self.opening.is_started or isinstance(error, (MismatchError, RemoteError)):
            self._end_here(error)
            return
        members = runners = list(range(self.opening.session.size))
        has_function = self.opening.outcome.value
        if isinstance(has_function, list):
            runners = [rank for rank in members if has_function[rank]]
        if not runners:
            error = ValueError(f"{self.opening.request}: every rank has passed fn=None")
        run = partial(self.runner.run, self.scheduler, Start(members, runners))
        tasks.start(self.channel.control, str(self.opening.request), run, self._on_failure)
        if error:
            self._tell_others(error)
            self._end_here(error)

    def _tell_others(self, error: BaseException) -> None:
        if self.terms.is_share:
            self.runner.leave()
        elif isinstance(error, PeerLostError):
            self.runner.stop(Problem(Kind.LOST, error.ranks, f"The job has lost a rank: {error}"))
        else:
            self.runner.stop(self.problem(error, "The job failed"))

    def _on_failure(self, error: BaseException) -> None:
        """The group has closed, or the job has a bug."""
        if not self.ended.outcome:
            self._end_here(error)
        elif not isinstance(error, AsyncObjError):
            logger.error("%s has failed after its end", self.opening.request, exc_info=error)

    def _end_here(self, error: BaseException | None) -> None:
        if self.own_error is None:
            self.own_error = error
        self.ended.succeed()
        self._on_change()

    def _on_change(self) -> None:
        if self.runner.has_ended:
            self.ended.succeed()
        if self.ended.outcome:
            self.opening.session.exit_callbacks.pop(self, None)
        self.changes.announce()


class _Surroundings:
    """The scheduler's `Surroundings` on real ranks."""

    def __init__(self, channel: Subchannel) -> None:
        self._channel = channel

    async def where(self, ranks: set[int]) -> str:
        return await self._channel.where(ranks, self._channel.timeout)

    def why_lost(self, rank: int) -> str:
        loss = self._channel.control.lost().get(rank)
        return loss.reason if loss else "its messages no longer arrive"
