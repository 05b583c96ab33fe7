"""The second half of a call: from what the transport brings to the promise's outcome.

Who unpickles depends on the call. A blocking collective does so on its caller's thread, as torch's
does. Small built-in data is loaded wherever it arrives, since that runs none of the user's code and
is quicker than a hand-over. All else goes to a worker.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

from asyncobj._api.sessions import Session
from asyncobj._call.loading import Contents, Loaded, load_fully, load_quickly, on_worker
from asyncobj._call.options import Options
from asyncobj._call.promise import Outcome, Promise
from asyncobj._call.receipt import Receipt
from asyncobj._call.results import Builder
from asyncobj._call.transport import Work
from asyncobj._codec.interpreter import with_quick_switches
from asyncobj._compat import devices, torch_private
from asyncobj._protocol import requests
from asyncobj._protocol.requests import Receive, Request
from asyncobj._runtime import trace
from asyncobj._runtime.failures import Failed, detach


class _Unpickled(NamedTuple):
    """Kept on a message, so that a later receive with the same options need not load it again."""

    options: tuple[object, ...]
    promise: Promise
    loading: threading.Lock  # Nobody waits for this. Whoever holds it does the work.


class Delivery:
    def __init__(
        self,
        session: Session,
        request: Request,
        caller: devices.Caller,
        options: Options,
        rule: Builder,
        is_blocking: bool,
    ) -> None:
        self.session = session
        self.options = options
        self.work = work = Work(session.transport, request, caller, self._on_finish)
        if type(request.action) is Receive:
            self.promise: Promise = Receipt(request, partial(_give_back, session, work))
        else:
            self.promise = Promise()
        self.promise.call = work
        work.is_blocking = is_blocking
        if trace.is_wanted():
            self.promise.trace = work.trace = trace.Trace(request.name, str(request))
        self._rule = rule
        self._thread = threading.get_ident()

    def wait(self) -> object:
        """Block for the result, as the blocking form of a call does."""
        if tracer := self.work.trace:
            tracer.follow(None, until=trace.PHASES.index("unpickle"))
            with tracer.span("unpickle"):
                return self._wait()
        return self._wait()

    def _wait(self) -> object:
        self.promise.wait(None)
        value = self.promise.read()
        if isinstance(self.promise, Receipt):
            return value
        contents = cast(Contents, value)
        loaded = load_quickly(self.work, self.options, contents)
        return self._build(loaded or self._load(contents, may_import=True)).value

    def fail(self, error: BaseException) -> None:
        self._settle(Outcome(failed=Failed(error, self.work.request)))

    def abandon(self) -> None:
        """The call has raised, so nobody will read its promise."""
        self.work.settle()
        if self.promise.outcome:
            self.promise.ignore()

    def take_back(self, error: BaseException) -> None:
        """A receive has raised. Unless that was its outcome, the message is for the next one."""
        assert isinstance(self.promise, Receipt)
        outcome = self.promise.outcome
        if not (outcome and outcome.failed and type(error) is type(outcome.failed.copy)):
            self.promise.withdraw(even_if_committed=True)

    def _on_finish(self, outcome: requests.Received) -> None:
        """Take the transport's outcome, on a library thread unless this call is a blocking one."""
        if isinstance(outcome, Exception):
            return self.fail(outcome)
        if isinstance(outcome, int):
            self._end_trace()
            return self._settle(Outcome(outcome))
        self.work.enter("unpickle")
        sources = self._rule.sources
        contents = {
            src: outcome[src] for src in sorted(outcome) if sources is None or src in sources
        }
        if isinstance(self.promise, Receipt):
            self._receive(contents, self.promise)
        elif self.work.is_blocking:
            self.work.settle()
            self.promise.succeed(contents)
        elif not self._rule.runs_user_code and (
            loaded := load_quickly(self.work, self.options, contents)
        ):
            self._settle(self._build_or_fail(loaded))
        else:
            on_worker(partial(self._finish, contents), self.promise, self._thread)

    def _finish(self, contents: Contents, may_import: bool) -> None:
        outcome = self._caught(lambda: self._build(self._load(contents, may_import)))
        self._settle(_unless_interrupted(outcome))

    def _caught(self, make_outcome: Callable[[], Outcome]) -> Outcome:
        try:
            return make_outcome()
        except BaseException as error:
            return Outcome(failed=Failed(detach(error), self.work.request))

    def _settle(self, outcome: Outcome) -> None:
        self.work.settle()
        self.promise.settle(outcome)

    def _receive(self, contents: Contents, receipt: Receipt) -> None:
        """Unpickle a message once, however many receives are withdrawn while that goes on."""
        # Loading built-in data twice would change nothing.
        if loaded := load_quickly(self.work, self.options, contents):
            return self._offer(receipt, Outcome(loaded))
        message, options = self.work.message, self.options
        assert message
        key = options.map_location, options.pickle_module, self.work.caller.device_index
        note = cast(_Unpickled | None, message.unpickled)
        if note is None or note.options != key:
            note = message.unpickled = _Unpickled(key, Promise(), threading.Lock())
        unpickled = note.promise
        # Each receive asks anew, since the one that made the note may have been interrupted here.
        if unpickled.outcome is None:
            on_worker(partial(self._unpickle, contents, note), receipt, self._thread)
        unpickled.listen(lambda: self._offer(receipt, cast(Outcome, unpickled.outcome)))

    def _unpickle(self, contents: Contents, note: _Unpickled, may_import: bool) -> None:
        if not note.loading.acquire(blocking=False):
            return
        try:
            if note.promise.outcome is None:
                outcome = self._caught(lambda: Outcome(self._load(contents, may_import)))
                if outcome.failed:
                    outcome.failed.mark_read()
                note.promise.settle(_unless_interrupted(outcome))
        finally:
            note.loading.release()

    def _offer(self, receipt: Receipt, unpickled: Outcome) -> None:
        def commit() -> Outcome:
            if unpickled.failed:
                return Outcome(failed=Failed(unpickled.failed.take(), self.work.request))
            return self._build_or_fail(cast(Loaded, unpickled.value))

        self.work.settle()
        receipt.offer(commit)

    def _load(self, contents: Contents, may_import: bool) -> Loaded:
        return load_fully(self.work, self.options, contents, may_import)

    def _build(self, loaded: Loaded) -> Outcome:
        request, caller = self.work.request, self.work.caller
        readiness = loaded.readiness
        if self._rule.runs_user_code:
            with (
                torch_private.real_tensors(caller.grad_enabled),
                caller.on_stream(),
            ):
                value = with_quick_switches(partial(self._rule.build, request, loaded.objects))
                readiness = devices.mark_result(
                    value, tensors=readiness.tensors if readiness else ()
                )
        else:
            value = self._rule.build(request, loaded.objects)
        self._end_trace()
        return Outcome(value, readiness=readiness)

    def _build_or_fail(self, loaded: Loaded) -> Outcome:
        """Apply a rule that only fills a list, on a thread that may be interrupted.

        A fault of the objects or of the list comes again at a second try, and is the outcome. An
        interruption does not, and is raised. The user's code must not run twice, so for that
        `_unless_interrupted` has to go by the exception's type.
        """
        try:
            return self._build(loaded)
        except BaseException:
            if (outcome := self._caught(partial(self._build, loaded))).failed:
                return outcome
            raise

    def _end_trace(self) -> None:
        """The call has succeeded. A promise that fails ends the trace by itself."""
        if self.work.trace:
            self.work.trace.end("done")


def _unless_interrupted(outcome: Outcome) -> Outcome:
    """Ctrl-C in a waiter that was unpickling is raised there, and is not the call's outcome."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and outcome.failed and isinstance(outcome.failed.copy, KeyboardInterrupt):
        raise outcome.failed.take()
    return outcome


def _give_back(session: Session, work: Work) -> None:
    work.settle()
    session.transport.withdraw(work)
    work.release()
