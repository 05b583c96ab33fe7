"""A job on real ranks. Its runner and scheduler live on the I/O thread, and this is the way there.

The program's threads only use the runner's deques and post events, so Ctrl-C harms neither.
"""

import contextlib
from collections.abc import Iterable
from functools import partial

from asyncobj._call.call import Call
from asyncobj._call.promise import Promise
from asyncobj._errors import DeadlineError, MismatchError, PeerLostError, RemoteError
from asyncobj._protocol import agreement
from asyncobj._protocol.deadlines import MIN_COLLECTIVE_TIMEOUT
from asyncobj._protocol.requests import Failure
from asyncobj._runtime.failures import clone, describe
from asyncobj._services.coding import Coder
from asyncobj._services.jobs.messages import Problem, Terms
from asyncobj._services.jobs.runner import Runner
from asyncobj._services.jobs.scheduler import Scheduler, describe_lateness
from asyncobj._services.mail import Arrived, Event
from asyncobj._services.port import ChannelPort
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.waiting import Changes, on_io_thread


class Job:
    def __init__(self, opening: Call, terms: Terms) -> None:
        self.opening, self.channel = opening, Subchannel(opening)
        self.coder = Coder(opening)
        if not terms.is_share:
            terms = terms._replace(timeout=max(self.channel.timeout, MIN_COLLECTIVE_TIMEOUT))
        self.terms = terms
        self.is_root = opening.session.rank == terms.root
        self.changes = Changes()
        self.ended = Promise()
        self.own_error: BaseException | None = None  # Why this rank has stopped the job.
        port = ChannelPort(self.channel)
        self.scheduler = Scheduler(port, terms, self._on_change, self._on_late)
        self.runner = Runner(port, terms, self._on_change, self.scheduler.start)
        self._has_started = False

    def open(self, at_exit: Event) -> None:
        """Start once the opening has ended. An exit calls `at_exit` and waits for the job's end."""
        self.opening.session.exit_callbacks[self] = at_exit
        self.after_opening(self._on_change)

    def post(self, event: Event) -> None:
        """Run an event of the runner's or the scheduler's. The opening must have ended."""
        on_io_thread(partial(self._run, event))

    def after_opening(self, event: Event) -> None:
        if not self.opening.is_inherited():
            self.opening.listen(partial(self.post, event))

    def ask(self, grants_seen: int) -> None:
        if self.runner.done or not self.runner.wanted:
            self.post(partial(self.runner.ask, grants_seen))

    def leave(self) -> None:
        self.after_opening(self.runner.leave)

    def stop(self, error: BaseException, context: str = "") -> None:
        """End the job on every rank, where it fails with `RemoteError`."""
        self.own_error = self.own_error or error
        self.after_opening(partial(self.runner.stop, self.problem(error, context)))

    def problem(self, error: BaseException, context: str = "") -> Problem:
        return Problem(False, [self.opening.session.rank], context + describe(error))

    def error(self) -> BaseException | None:
        """Return why a job that has ended has failed on this rank."""
        if self.own_error or not self.runner.ending:
            return self.own_error
        problem = self.runner.ending.problem
        if type(problem) is TimeoutError:
            text = f"{self.opening.request} timed out after {self.terms.timeout:g} s: {problem}"
            return DeadlineError(text, ranks=[self.terms.root])
        return self._error_for(problem) if isinstance(problem, Problem) else problem

    def value_of(self, index: int, result: Arrived | Problem) -> object:
        """Return what the root's program gets for an item."""
        if isinstance(result, Problem):
            return self._error_for(result)
        try:
            return self.coder.decode(result)
        except Exception as error:
            context = f"The result of item {index} could not be received:\n"
            if self.terms.return_exceptions:
                return self._error_for(self.problem(error, context))
            add_note(error, context)
            raise

    def _error_for(self, problem: Problem) -> Exception:
        request, (is_loss, ranks, text) = self.opening.request, problem
        if is_loss:
            return PeerLostError(f"{request} has lost a rank: {text}", ranks=ranks)
        error = agreement.content_error(request, {ranks[0]: Failure(ranks[0], text)})
        assert error
        return error

    # The rest runs on the I/O thread.

    def _run(self, event: Event) -> None:
        if not self._has_started:
            self._has_started = True
            self._start()
        if not self.ended.outcome:
            event()
        self._release_exit()

    def _start(self) -> None:
        assert self.opening.outcome
        failed, everyone = self.opening.outcome.failed, range(self.opening.session.size)
        error = clone(failed.copy) if failed else None
        self.opening.ignore()  # The job reports its error.
        # After these the job exists on no rank. After another error it may exist on some.
        if not self.opening.is_started or isinstance(error, (MismatchError, RemoteError)):
            self.own_error = self.own_error or error
            self.ended.succeed()
            return self._on_change()
        runners: Iterable[int] = everyone
        if isinstance(has_function := self.opening.outcome.value, list):
            runners = [rank for rank in everyone if has_function[rank]]
        if self.is_root:
            self.scheduler.start(everyone, runners)
        self.runner.start()
        if not runners:
            error = ValueError(f"{self.opening.request}: every rank has passed fn=None")
        if error:
            self._fail(error, is_final=True)

    def _fail(self, error: BaseException, is_final: bool = False) -> None:
        self.own_error = self.own_error or error
        problem = self.problem(error)
        if isinstance(error, PeerLostError):
            problem = Problem(True, error.ranks, str(error))
        self.runner.leave() if self.terms.is_share else self.runner.stop(problem)
        if is_final:
            self.ended.succeed()
            self._on_change()

    def _on_late(self, ranks: set[int]) -> None:
        text = f"{self.opening.request} {describe_lateness(ranks, self.terms.timeout)}"
        explained = self.channel.explained(DeadlineError(text, ranks=ranks))
        explained.listen(partial(self.post, partial(self._fail_like, explained)))

    def _fail_like(self, promise: Promise) -> None:
        assert promise.outcome and promise.outcome.failed
        self._fail(promise.outcome.failed.take())

    def _release_exit(self) -> None:
        if self.ended.outcome:
            self.opening.session.exit_callbacks.pop(self, None)

    def _on_change(self) -> None:
        if self.runner.ending:
            self.ended.succeed()
        self._release_exit()
        self.changes.announce()


def add_note(error: BaseException, text: str) -> None:
    with contextlib.suppress(AttributeError):  # Python 3.10 has no notes, nor a frozen dataclass.
        error.add_note(text.rstrip(":\n"))  # type: ignore[attr-defined, unused-ignore]
