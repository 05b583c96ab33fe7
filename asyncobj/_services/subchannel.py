"""The channel that a collective has opened, for the calls of one service."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from asyncobj._call.call import Call
from asyncobj._call.promise import Promise
from asyncobj._call.receive import ReceiveCall
from asyncobj._call.results import NOTHING, Builder
from asyncobj._errors import DeadlineError, with_more
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.requests import Action, Collective, Contribution, Receive
from asyncobj._runtime.failures import clone
from asyncobj._services import tasks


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

    def call(
        self, name: str, action: Action, builder: Builder = NOTHING, timeout: float | None = None
    ) -> Call:
        """Return a call that has yet to be submitted."""
        self.refuse_if_inherited()
        site, caller = self.opening.request.site, self.opening.caller
        kind = ReceiveCall if isinstance(action, Receive) else Call
        return kind(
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

    def start_encoded(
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

    async def where(self, late: set[int], timeout: float) -> str:
        """Return some lines on where late ranks are, each of which follows a newline."""
        answer = Promise()
        self.control.explain(Lateness(late, timeout), answer.succeed)
        await tasks.when_done(answer)
        return str(answer.read())

    def explained(self, error: DeadlineError) -> Promise:
        """Return a promise that soon fails with the error, and with where its ranks are."""
        promise = Promise()

        async def run() -> None:
            promise.fail(with_more(error, await self.where(set(error.ranks), self.timeout)))

        tasks.start(self.control, self.opening.request.name, run, lambda _: promise.fail(error))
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
