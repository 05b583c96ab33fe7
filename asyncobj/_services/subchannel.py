"""The channel that a collective has opened, for the calls of one service."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from asyncobj._call.call import Call
from asyncobj._call.loading import Unpickling, load_plain
from asyncobj._call.promise import Outcome, Promise
from asyncobj._call.results import NOTHING, Builder, Objects
from asyncobj._codec import inline
from asyncobj._compat import devices
from asyncobj._errors import DeadlineError, with_more
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.requests import Action, Collective, Contribution, Encoded, Receive, Send
from asyncobj._runtime.failures import clone


class Subchannel:
    """It has no state of its own, so any number of them can stand for one opening."""

    def __init__(self, opening: Call) -> None:
        action = opening.request.action
        assert isinstance(action, Collective) and action.opens
        self.opening, self.session, self.action = opening, opening.session, action
        assert self.session.transport.control
        self.control = self.session.transport.control
        self.context = action.opens
        self.root = max(action.root, 0)
        self.timeout = opening.request.timeout
        self._options = dataclasses.replace(
            opening.options, context=self.context, timeout=self.timeout
        )
        self._coding = dataclasses.replace(opening.options, copy=True)

    def call(
        self, name: str, action: Action, builder: Builder = NOTHING, timeout: float | None = None
    ) -> Call:
        """Return a call that has yet to be submitted."""
        self.refuse_if_inherited()
        site, caller = self.opening.request.site, self.opening.caller
        return Call(
            self.session, self._options, name, action, builder, timeout, False, site, caller
        )

    def start(
        self, name: str, action: Action, objects: Mapping[int, object], builder: Builder = NOTHING
    ) -> Call:
        call = self.call(name, action, builder)
        try:
            call.submit(objects)
        except BaseException as error:
            call.abandon(error)
            raise
        return call

    def notify(
        self, name: str, action: Action, encoded: Contribution, timeout: float | None = None
    ) -> Call:
        """Start a call that has nothing to pickle. Its failure is not logged."""
        call = self.call(name, action, timeout=timeout)
        try:
            call.ignore()
            call.commit(encoded)
        except BaseException:
            call.commit(encoded)
            raise
        return call

    def encode(self, obj: object) -> Encoded:
        """Capture an object on this thread. It may then be sent any number of times."""
        options = self._coding
        scalar = None if options.weights_only else inline.dump_scalar(obj)
        if scalar and len(scalar) <= options.context.max_bytes:
            return scalar
        return self._unsubmitted(Send(0), self.opening.caller).encode({0: obj})[0]

    def decode(self, arrived: Encoded | Exception) -> object:
        """Load an object on this thread, whose streams may then use it."""
        if isinstance(arrived, Exception):
            raise arrived
        if (plain := load_plain({0: arrived}, self._coding)) is not None:
            return plain[0]
        (loaded := Promise()).settle(self.load(arrived, self.opening.caller))
        return loaded.read()

    def load(self, encoded: Encoded, caller: devices.Caller, into: object = None) -> Outcome:
        """Load an object on this thread, under a caller's modes and on its stream."""
        unpickling = Unpickling(self._unsubmitted(Receive(0), caller), {0: encoded}, into=into)
        unpickling.run(may_import=True)
        outcome = unpickling.outcome
        assert outcome
        return (
            outcome if outcome.failed else outcome._replace(value=cast(Objects, outcome.value)[0])
        )

    def explained(self, error: DeadlineError, timeout: float | None = None) -> Promise:
        """Return a promise that soon fails with the error, and with where its ranks are."""
        promise = Promise()
        lateness = Lateness(set(error.ranks), self.timeout if timeout is None else timeout)

        def fail(text: str = "") -> None:
            self.control.closers.pop(promise, None)
            promise.fail(with_more(error, text))

        self.control.closers[promise] = fail
        self.control.run(lambda: self.control.explain(lateness, fail), fail)
        return promise

    def refuse_if_inherited(self) -> None:
        if self.opening.is_inherited():
            raise RuntimeError(f"a forked child cannot use its parent's {self.opening.request}")

    def error(self) -> Exception | None:
        """Return a copy of the opening's error, unless the late ranks may still come."""
        failed = self.opening.outcome and self.opening.outcome.failed
        if not failed or isinstance(failed.copy, DeadlineError):
            return None
        return cast(Exception, clone(failed.copy))

    def _unsubmitted(self, action: Action, caller: devices.Caller) -> Call:
        """Return a call that only holds the options, the site and the caller for the codec."""
        request = self.opening.request
        call = Call(
            self.session,
            self._coding,
            request.name,
            action,
            NOTHING,
            0,
            False,
            request.site,
            caller,
        )
        call.ignore()
        return call
