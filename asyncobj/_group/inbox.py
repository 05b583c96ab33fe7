"""Keeps the messages that the backend has fetched until a receive takes them.

A backend's receive cannot be cancelled. So it only fetches a message to here, where the user's
receives are matched with the messages, and those receives can be withdrawn.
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
from asyncobj._protocol.matching import Matcher, Message
from asyncobj._protocol.requests import Receive, Request
from asyncobj._runtime import workers


class Inbox:
    """Other threads only queue events. A worker handles them, and stays while a receive waits."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._serving = threading.Lock()
        self._matcher = Matcher(lambda _, __: None, self._deliver)
        self._numbers = itertools.count()
        self._waiting: dict[Request, ReceiveCall] = {}
        self._deadlines: list[tuple[float, int, Request]] = []  # This is a heap.

    def post(self, call: ReceiveCall, fetch: Callable[[Message], None] | None) -> None:
        """Post a receive. With `fetch` it has a deadline, and calls that if it finds no message."""
        self._put(partial(self._post, call, fetch))

    def withdraw(self, call: ReceiveCall) -> None:
        self._put(partial(self._withdraw, call))

    def expect(self, src: int) -> Message:
        """Keep the place of a message that the caller has begun to fetch."""
        message = Message(next(self._numbers), src)
        self._put(partial(self._matcher.add, message))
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

    def _post(self, call: ReceiveCall, fetch: Callable[[Message], None] | None) -> None:
        request = call.request
        self._waiting[request] = call
        if fetch:
            deadline = request.started + request.timeout
            heapq.heappush(self._deadlines, (deadline, next(self._numbers), request))
        self._matcher.post(request)
        if fetch and self._matcher.is_posted(request):
            message = Message(next(self._numbers), source_of(request))
            self._matcher.add(message)
            fetch(message)

    def _fill(self, message: Message, fetch: Fetch | Exception) -> None:
        if isinstance(fetch, Fetch):
            message.content, message.weights_only = fetch.content, bool(fetch.header.signature)
        else:
            message.content = fetch
        self._matcher.advance(message.src)

    def _deliver(self, request: Request, message: Message) -> None:
        call = self._waiting.pop(request)
        call.message = message
        call.deliver(agreement.received(request, message))

    def _withdraw(self, call: ReceiveCall) -> None:
        self._waiting.pop(call.request, None)
        self._matcher.withdraw(call.request)
        if message := call.take_message():
            self._matcher.add(message)

    def _seconds_to_deadline(self) -> float | None:
        if not self._deadlines:
            return None
        return min(max(0.0, self._deadlines[0][0] - time.monotonic()), threading.TIMEOUT_MAX)

    def _expire(self) -> None:
        while self._deadlines and (
            self._seconds_to_deadline() == 0 or self._deadlines[0][2] not in self._waiting
        ):
            request = heapq.heappop(self._deadlines)[2]
            if call := self._waiting.get(request):
                self._withdraw(call)
                src = source_of(request)
                text = f"{request} timed out after {request.timeout:g} s waiting for rank {src}."
                call.deliver(DeadlineError(f"{text} The receive is withdrawn.", ranks=[src]))


def source_of(request: Request) -> int:
    assert isinstance(request.action, Receive) and request.action.src is not None
    return request.action.src
