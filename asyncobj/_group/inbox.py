"""Keeps the messages that the backend has fetched until a receive takes them.

A backend's receive cannot be cancelled. So it only fetches a message to here, where the user's
receives are matched with the messages, and those receives can be withdrawn.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from functools import partial

from asyncobj._call.transport import Work
from asyncobj._errors import AsyncObjError, DeadlineError
from asyncobj._group.messages import Fetch
from asyncobj._protocol import agreement
from asyncobj._protocol.matching import Matcher, Message
from asyncobj._protocol.requests import Receive, Request
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared


class Inbox:
    """Any thread may call the public methods, which queue their work for the I/O thread."""

    def __init__(self) -> None:
        self._io = shared(IoThread)
        self._matcher = Matcher(lambda _, __: None, self._deliver)
        self._arrivals = itertools.count()
        self._waiting: dict[Request, Work] = {}
        self._timers: dict[Request, asyncio.TimerHandle] = {}

    def post(self, work: Work, fetch: Callable[[Message], None] | None) -> None:
        """Post a receive. With `fetch` it has a deadline, and calls that if it finds no message."""
        self._io.post(partial(self._post, work, fetch))

    def withdraw(self, work: Work) -> None:
        self._io.post(partial(self._withdraw, work))

    def expect(self, src: int) -> Message:
        """Keep the place of a message that the caller has begun to fetch."""
        message = Message(next(self._arrivals), src)
        self._io.post(partial(self._matcher.add, message))
        return message

    def fill(self, message: Message, fetch: Fetch | Exception) -> None:
        # A fetch may end during exit, when Python 3.12 starts no thread and nobody wants it.
        with contextlib.suppress(RuntimeError):
            self._io.post(partial(self._fill, message, fetch))

    def close(self) -> None:
        if self in self._io.users:
            self._io.leave(self)

    def crash(self, error: BaseException | None) -> None:
        for work in list(self._waiting.values()):
            self._withdraw(work)
            work.finish(AsyncObjError(f"{work.request} met an internal error: {error!r}"))

    def _post(self, work: Work, fetch: Callable[[Message], None] | None) -> None:
        request = work.request
        if work.is_finished:  # An interrupted call may have been withdrawn already.
            return
        self._io.users.add(self)
        self._waiting[request] = work
        if fetch and request.timeout != math.inf:
            deadline = request.started + request.timeout
            self._timers[request] = self._io.loop.call_at(deadline, self._expire, work)
        self._matcher.post(request)
        if fetch and self._matcher.is_posted(request):
            message = Message(next(self._arrivals), source_of(request))
            self._matcher.add(message)
            fetch(message)

    def _fill(self, message: Message, fetch: Fetch | Exception) -> None:
        if isinstance(fetch, Fetch):
            message.content, message.weights_only = fetch.content, bool(fetch.header.signature)
        else:
            message.content = fetch
        self._matcher.advance(message.src)

    def _deliver(self, request: Request, message: Message) -> None:
        work = self._waiting[request]
        self._forget(request)
        work.message = message
        work.finish(agreement.received(request, message))

    def _withdraw(self, work: Work) -> None:
        self._forget(work.request)
        self._matcher.withdraw(work.request)
        if message := work.message:
            work.message = None
            self._matcher.add(message)

    def _expire(self, work: Work) -> None:
        request, src = work.request, source_of(work.request)
        self._withdraw(work)
        text = f"{request} timed out after {request.timeout:g} s waiting for rank {src}."
        work.finish(DeadlineError(f"{text} The receive is withdrawn.", ranks=[src]))

    def _forget(self, request: Request) -> None:
        self._waiting.pop(request, None)
        if timer := self._timers.pop(request, None):
            timer.cancel()


def source_of(request: Request) -> int:
    assert isinstance(request.action, Receive) and request.action.src is not None
    return request.action.src
