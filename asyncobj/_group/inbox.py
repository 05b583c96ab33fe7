"""Keeps the messages that the backend has fetched until a receive takes them.

A backend's receive cannot be cancelled. So it only fetches a message to here, where the user's
receives are matched with the messages, and those receives can be withdrawn.

Who may touch what: any thread may call the public methods, which only queue events. One worker at a
time handles those, and stays for as long as a receive waits.
"""

import contextlib
import heapq
import itertools
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from asyncobj._call.receive import ReceiveCall
from asyncobj._errors import DeadlineError
from asyncobj._group.messages import Fetch
from asyncobj._protocol import agreement
from asyncobj._protocol.matching import Address, Matcher, Message, Place, Posted
from asyncobj._protocol.requests import Receive, Request
from asyncobj._runtime import workers


class Inbox:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._serving = threading.Lock()
        self._matcher = Matcher()
        self._numbers = itertools.count()
        self._waiting: dict[Request, Posted] = {}
        self._deadlines: list[tuple[float, int, Request]] = []  # This is a heap.

    def post(self, call: ReceiveCall, fetch: Callable[[Message], None] | None) -> None:
        """Post a receive. With `fetch` it has a deadline, and calls that if it finds no message."""
        self._put(partial(self._post, call, fetch))

    def withdraw(self, call: ReceiveCall) -> None:
        self._put(partial(self._withdraw, call))

    def expect(self, call: ReceiveCall) -> Message:
        """Keep the place of a message that the caller has begun to fetch."""
        message = self._new_message(call.request)
        self._put(partial(self._matcher.add, Place(message)))
        return message

    def fill(self, message: Message, fetch: Fetch | Exception) -> None:
        self._put(partial(self._fill, message, fetch))

    def _put(self, event: Callable[[], object]) -> None:
        self._events.put(event)
        if not self._serving.locked():
            workers.submit_blocking(self._serve)

    def _serve(self) -> None:
        # Looking again after the release catches an event that saw the lock still held.
        while not self._events.empty() and self._serving.acquire(blocking=False):
            while self._waiting or not self._events.empty():
                with contextlib.suppress(queue.Empty):
                    workers.run_logged(self._events.get(timeout=self._seconds_to_deadline()))
                if self._events.empty():
                    self._expire()
            self._deadlines.clear()
            self._serving.release()

    def _new_message(self, request: Request) -> Message:
        return Message(self._matcher.now(), (request.context.number, 0), source_of(request))

    def _post(self, call: ReceiveCall, fetch: Callable[[Message], None] | None) -> None:
        # A call is decided before its withdrawal is queued. If `close` has queued that ahead of
        # this event, nothing would take the receive out, and it would use up a message.
        if call.decided():
            return
        request, src = call.request, source_of(call.request)
        posted = call.ticket = self._waiting[request] = Posted(request, call)
        self._matcher.post(posted)
        if fetch:
            deadline = request.started + request.timeout
            heapq.heappush(self._deadlines, (deadline, next(self._numbers), request))
            if self._matcher.backlog(posted.address, src) < 0:
                message = self._new_message(request)
                self._matcher.add(Place(message))
                fetch(message)
        self._match(posted.address, src)

    def _fill(self, message: Message, fetch: Fetch | Exception) -> None:
        if isinstance(fetch, Fetch):
            message.content, message.weights_only = fetch.content, bool(fetch.header.signature)
        else:
            message.content = fetch
        self._match(message.address, message.src)

    def _match(self, address: Address, src: int) -> None:
        self._matcher.match(address, src)
        self._matcher.returned.clear()
        while self._matcher.paired:
            posted = self._matcher.paired.popleft()
            place, call = posted.result.value(), posted.call
            assert isinstance(place, Place)
            del self._waiting[posted.request]
            posted.clear()
            call.deliver(agreement.received(posted.request, place.message))

    def _withdraw(self, call: ReceiveCall) -> None:
        posted = call.ticket
        if isinstance(posted, Posted):
            self._waiting.pop(call.request, None)
            posted.clear()
            self._matcher.withdraw(posted)
            self._match(posted.address, source_of(call.request))

    def _seconds_to_deadline(self) -> float | None:
        if not self._deadlines:
            return None
        return min(max(0.0, self._deadlines[0][0] - time.monotonic()), threading.TIMEOUT_MAX)

    def _expire(self) -> None:
        while self._deadlines and (
            self._seconds_to_deadline() == 0 or self._deadlines[0][2] not in self._waiting
        ):
            request = heapq.heappop(self._deadlines)[2]
            if request in self._waiting:
                call = self._waiting[request].call
                self._withdraw(call)
                src = source_of(request)
                text = f"{request} timed out after {request.timeout:g} s waiting for rank {src}."
                call.deliver(DeadlineError(f"{text} The receive is withdrawn.", ranks=[src]))


def source_of(request: Request) -> int:
    assert isinstance(request.action, Receive) and request.action.src is not None
    return request.action.src
