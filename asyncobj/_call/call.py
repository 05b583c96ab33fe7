"""One call on one rank: pickle, sizes, payload, unpickle.

The caller builds a `Call`, pickles its objects and commits it by `Transport.submit`. If anything is
raised before that, a failure is committed in their place, so the call takes its turn all the same.
The transport then moves the sizes and the payloads, and ends with `deliver`.

Small built-in data is loaded on the thread that delivers it, since that runs none of the user's
code. A blocking collective unpickles anything else on its caller's thread, as torch's does. Other
calls use a worker.

Who may touch what: only the caller runs `submit`, `commit` and `abandon`. A waiter and the
transport's thread may both `deliver`, at once or in turn. They have the same contents, and the
first outcome to be decided stands. The user's code runs inside an `Unpickling`, and so only once.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal, cast

from asyncobj import _atomic
from asyncobj._call.loading import Contents, Unpickling, load_plain
from asyncobj._call.options import Options
from asyncobj._call.promise import Outcome, Promise
from asyncobj._call.results import NOTHING, Builder, Objects
from asyncobj._call.session import Session
from asyncobj._codec import load
from asyncobj._codec.dump import Capture
from asyncobj._compat import devices, python_private
from asyncobj._errors import ClosedError, name_ranks
from asyncobj._protocol.requests import (
    Action,
    Contribution,
    Encoded,
    Failure,
    Received,
    Request,
)
from asyncobj._protocol.tickets import Ticket
from asyncobj._runtime import call_site, trace, workers
from asyncobj._runtime.failures import Failed, describe, detach

# What a call is waiting for. It reaches "unpickle" when all its contents have come.
Phase = Literal["sizes", "payload", "unpickle"]

_IMPORT_WAIT = 1.0  # How long a worker leaves unpickling to a caller that is importing.
_MAX_COMBINED_HERE = 2**14  # So many bytes of numbers are reduced in a millisecond or two.


class Call(Promise):
    is_owed = True  # Whether other ranks count on it, so that `close` waits for it.
    is_listed = True  # Whether `Channel.pending` shows it.

    _unpickles_on_waiter = False
    _is_awaited = False

    def __init__(
        self,
        session: Session,
        options: Options,
        name: str,
        action: Action,
        builder: Builder = NOTHING,
        timeout: float | None = None,
        is_blocking: bool = False,
        site: tuple[str, int] | None = None,
        caller: devices.Caller | None = None,
    ) -> None:
        """`site` and `caller` are this thread's, unless the library makes the call for another."""
        if timeout is None:
            timeout = session.group_timeout() if options.timeout is None else options.timeout
        site = site or call_site.find()
        self.request = Request(
            action, options.context, name, site, time.monotonic(), timeout, options.weights_only
        )
        super().__init__(self.request)
        self.session = session
        self.options = options
        self.caller = caller or devices.caller()
        self.is_blocking = is_blocking
        self.phase: Phase = "sizes"
        self.is_forfeit = False  # Whether it only tells other ranks that this one has failed.
        # These two are the transport's notes. It changes the rest only through methods.
        self.ticket: Ticket | None = None
        self.is_started = False  # An interrupted call submits again, and this tells the two apart.
        self._is_committed = False
        self._is_released = False  # Whether the transport has let go of it and of its memory.
        self._builder = builder
        self._unpickling: _atomic.Once[Unpickling] = _atomic.Once()
        self._thread = threading.get_ident()
        if trace.is_wanted():
            self.trace = trace.Trace(name, str(self.request))

    def submit(self, objects: Mapping[int, object]) -> None:
        """Pickle the objects, which are by destination, and commit the call."""
        try:
            contribution: Contribution
            if self.trace:
                with self.trace.span("capture"):
                    contribution = self.encode(objects)
                self.trace.enter("sizes")
            else:
                contribution = self.encode(objects)
        except Exception as error:
            if not objects:  # There was nothing to pickle, so a signal handler has raised this.
                raise
            # This call fails now, and the failure travels as data so that the others' calls fail.
            contribution = Failure(self.session.rank, describe(error))
            self._end(Outcome(failed=Failed(detach(error))))
        self.commit(contribution)

    def encode(self, objects: Mapping[int, object]) -> Mapping[int, Encoded]:
        options = self.options
        encoded = {}
        for dst, obj in objects.items():
            capture = Capture(options.context.max_bytes)
            capture.dump(obj, options.pickle_module, options.weights_only)
            encoded[dst] = self.session.transport.pack(self, capture)
            if self.trace:
                self.trace.bytes_out += capture.nbytes
        return encoded

    def commit(self, contribution: Contribution) -> None:
        """After an interruption this is called again, and the first ticket then stands."""
        self.is_forfeit = type(contribution) is Failure
        session = self.session
        if not (session.revoked and session.fail_if_revoked(self)):
            session.transport.submit(self, contribution)
        self._is_committed = True
        if session.revoked:  # That may have happened just before the call became pending.
            session.fail_if_revoked(self)

    def abandon(self, error: BaseException) -> None:
        """A collective or a send has raised. It takes its turn, and nobody wants its result."""
        self._builder, self.is_blocking = NOTHING, False
        self.ignore()
        if not self._is_committed:
            self.commit(Failure(self.session.rank, describe(error)))
        if self._unpickling.peek():  # It may have been left to this thread.
            self._end(Outcome())

    def status(self) -> str:
        transport = self.session.transport
        ranks = transport.waiting_for(self.request) if self.phase != "unpickle" else None
        whom = f" ({name_ranks(ranks)})" if ranks else ""
        return f"{self.request}, waiting for {self.phase}{whom}"

    def needs_this_thread(self) -> bool:
        """Return whether only unpickling remains, and a signal handler holds up its thread."""
        is_left = self._is_released and self._unpickles_on_waiter
        return is_left and self._thread == threading.get_ident() and self.is_blocking

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        if self.trace:
            self.trace.enter(phase)
            self._wake()  # A waiting thread draws the phases for the profiler.

    def deliver(self, received: Received, is_held: bool = False) -> None:
        """Take what the transport has brought. Only the first counts, so any thread may repeat it.

        With `is_held`, the transport still has a use for the call, and `release` will follow.
        """
        if not is_held:
            self._is_released = True
        decided = self._decision.peek()
        if decided:
            self._end(decided)
        elif self._unpickling:
            self._start_unpickling()
        elif isinstance(received, Exception):
            self._end(Outcome(failed=Failed(received)))
        else:
            self._load(received)

    def release(self) -> None:
        # `_end` decides first and then reads this flag, so one of the two removes the call.
        self._is_released = True
        if self.decided():
            self.session.transport.pending.pop(self.request, None)

    def withdraw(self, error: Exception) -> bool:
        """Fail a receive, and keep its message. Other ranks count on any other call."""
        return False

    def closed_error(self) -> ClosedError:
        text = f"{self.request} was unfinished when its group closed; wait for it first"
        return ClosedError(text)

    def note_await(self) -> None:
        self._is_awaited = True

    def recover(self) -> None:
        decided = self.decided()
        if decided:
            self._end(decided)
        elif self._unpickles_on_waiter and not self._may_unpickle_on_caller():
            workers.submit(self._unpickle_on_worker)

    def _load(self, received: Contents) -> None:
        self.enter("unpickle")
        builder = self._builder
        if builder.sources is None:
            contents = dict(sorted(received.items()))
        else:
            contents = {src: received[src] for src in builder.sources if src in received}
        if not contents or not builder.decodes:
            self._end(builder.build(self.request, contents))
            return
        outcome = self._load_here(builder, contents)
        if outcome:
            self._end(outcome)
            return
        unpickling = Unpickling(self, contents, builder.combine, builder.into)
        self._unpickling.decide(self._choose_unpickling(unpickling))
        self._start_unpickling()

    def _load_here(self, builder: Builder, contents: Contents) -> Outcome | None:
        """Return the outcome if it takes little time and none of the user's code, or else None."""
        if builder.into or (builder.combine and not builder.is_built_in):
            return None
        limit = _MAX_COMBINED_HERE if builder.combine else load.LARGE_PICKLE
        objects = load_plain(contents, self.options, limit)
        if objects is None:
            return None
        if self.trace:
            self.trace.bytes_in = sum(map(len, contents.values()))
        if builder.combine:
            try:
                objects = {0: builder.combine(objects)}
            except Exception as error:
                # A signal handler may have raised this, and then it is not the call's outcome.
                if workers.is_main_thread() and not _fails_again(builder.combine, objects, error):
                    raise
                return Outcome(failed=Failed(detach(error)))
        return builder.build(self.request, objects)

    def _choose_unpickling(self, fresh: Unpickling) -> Unpickling:
        return fresh

    def _may_unpickle_on_caller(self) -> bool:
        return self.is_blocking

    def _start_unpickling(self) -> None:
        if self._may_unpickle_on_caller():
            self._leave_to_waiter()
        else:
            workers.submit(self._unpickle_on_worker)

    def _leave_to_waiter(self) -> None:
        self._unpickles_on_waiter = True
        self._wake()

    def _unpickle_on_worker(self) -> None:
        # Unpickling may import a module that the caller is in the middle of, and only the caller's
        # own thread can do that without waiting for it.
        is_importing = python_private.is_importing(self._thread)
        if is_importing:
            self._leave_to_waiter()
            give_up_at = time.monotonic() + (0 if self._is_awaited else _IMPORT_WAIT)
            while is_importing and not self.decided() and time.monotonic() < give_up_at:
                time.sleep(0.001)
                is_importing = python_private.is_importing(self._thread)
        self._unpickle(may_import=not is_importing)

    def _work(self) -> None:
        if self.trace:
            self.trace.draw()
        if self._unpickles_on_waiter:
            self._unpickle(may_import=True)

    def _unpickle(self, may_import: bool) -> None:
        unpickling = self._unpickling.peek()
        if not unpickling or self.decided():
            return
        unpickling.run(may_import)
        if unpickling.outcome:
            self._build(unpickling)
        else:  # Another thread is at it.
            unpickling.listen(partial(self._build, unpickling))

    def _build(self, unpickling: Unpickling) -> None:
        loaded = unpickling.outcome
        assert loaded
        decided = self.decided()
        if decided:
            self._end(decided)
        elif loaded.failed:
            self._end(Outcome(failed=Failed(loaded.failed.take())))
        else:
            built = self._builder.build(self.request, cast(Objects, loaded.value))
            self._end(Outcome(built.value, built.failed, loaded.readiness, built.fill))

    def _end(self, outcome: Outcome) -> None:
        self._decision.decide(outcome)
        # The call leaves `pending` before its readers wake, so that none of them finds it there.
        if self._is_released:
            self.session.transport.pending.pop(self.request, None)
        if self._unpickling:
            self._forget_unpickling()
        self.settle(outcome)

    def _forget_unpickling(self) -> None:
        """Free the payloads. A thread that comes late and starts anew finds the call decided."""
        self._unpickling.clear()
        self._builder = NOTHING

    def _spin(self, give_up_at: float) -> Iterator[None]:
        return self.session.transport.spin(self, give_up_at)


def _fails_again(combine: Callable[[Objects], object], objects: Objects, error: Exception) -> bool:
    """A built-in reduction changes nothing, and always fails alike for the same objects."""
    try:
        combine(objects)
    except Exception as second:
        return type(second) is type(error)
    return False
