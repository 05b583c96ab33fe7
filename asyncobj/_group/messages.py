"""Sends and receives on the group's backend. A message is a header and then its buffer in pieces.

A backend's receive cannot be cancelled. So it only fetches a message into the inbox, which matches
messages with the user's receives, and those can be withdrawn.
"""

import bisect
import contextlib
import itertools
import math
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist

from asyncobj._call.transport import Work
from asyncobj._codec import flat
from asyncobj._compat.devices import CPU
from asyncobj._errors import DeadlineError
from asyncobj._group.chain import payload_device
from asyncobj._group.comms import Comm, TaggedComm
from asyncobj._group.header import Header, Packed, header_of, objects_of, read_header
from asyncobj._protocol import agreement
from asyncobj._protocol.effects import Message
from asyncobj._protocol.frames import decode_text, encode_text
from asyncobj._protocol.requests import Content, Contribution, Failure, Receive, Refusal
from asyncobj._runtime import gloo, workers

PIECE_BYTES = 2**26  # A receiver that refuses a message drains it in pieces of this size.


def post_message(comm: Comm, work: Work, dst: int, contribution: Contribution) -> list[dist.Work]:
    header = header_of(work.request, work.request.weights_only, contribution, False)
    if isinstance(contribution, Failure):
        text = bytearray(encode_text(contribution.text))
        data = torch.frombuffer(text, dtype=torch.uint8).to(comm.device)
        header = header._replace(length=len(data))
    else:
        data = objects_of(contribution)[dst].buffer
    pieces = [torch.tensor(header, device=comm.device), *data.split(PIECE_BYTES)]
    return [comm.group.send([piece], dst, _tag(comm)) for piece in pieces]


class Fetch(NamedTuple):
    """A message whose buffer is on its way."""

    works: Sequence[dist.Work]
    device: torch.device
    header: Header
    content: Content


def fetch_message(comm: Comm, work: Work, src: int) -> Fetch:
    """Wait for a header, and post the receives for its buffer."""

    def receive(tensor: torch.Tensor) -> dist.Work:
        return comm.group.recv([tensor], src, _tag(comm))

    row = torch.zeros(len(Header._fields), dtype=torch.int64, device=comm.device)
    # A timeout would close the user's backend, even if the receive had long been withdrawn.
    receive(row).wait(*[gloo.FOREVER] if isinstance(comm, TaggedComm) else [])
    header = read_header(work.request, src, row.tolist())
    device = payload_device(work) if header.wants_device else comm.device
    refusal = agreement.check_size(header.nbytes, work.request.context.max_bytes)
    try:
        buffer = flat.empty(0 if refusal else header.length, device)
    except (RuntimeError, MemoryError):
        refusal = Refusal(header.length, out_of_memory=True)
    if refusal:
        scratch = flat.empty(min(header.length, PIECE_BYTES), device)
        for start in range(0, header.length, PIECE_BYTES):
            receive(scratch[: header.length - start]).wait()
        return Fetch([], CPU, header, refusal)
    if header.has_failed:
        receive(buffer).wait()
        return Fetch([], CPU, header, Failure(src, decode_text(bytes(buffer.tolist()))))
    works = [receive(piece) for piece in buffer.split(PIECE_BYTES)]
    return Fetch(works, device, header, Packed(header.nbytes, buffer))


def _tag(comm: Comm) -> int:
    return gloo.MESSAGE_TAG if isinstance(comm, TaggedComm) else 0


class _Queue:
    """The receives and the messages of one source."""

    def __init__(self) -> None:
        self.receives: deque[tuple[Work, Callable[[int], None] | None]] = deque()
        self.messages: deque[Message] = deque()
        self.numbers = itertools.count()  # This numbers the fetches.
        self.next_number = 0  # Fetches on an accelerator can be seen to end out of order.
        self.ended: dict[int, Fetch | Exception] = {}
        self.is_fetching = False


class Inbox:
    """Other threads only queue events. A worker handles them, and stays while a receive waits."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, _Queue] = defaultdict(_Queue)
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._serving = threading.Lock()

    def next_number(self, src: int) -> int:
        return next(self._queues[src].numbers)

    def post(self, work: Work, start_fetch: Callable[[int], None] | None) -> None:
        """Queue a receive. It calls `start_fetch` with a number whenever it needs a message."""
        self._put(partial(self._add, work, start_fetch))

    def withdraw(self, work: Work) -> None:
        self._put(partial(self._withdraw, work))

    def fetched(self, src: int, number: int, fetch: Fetch | Exception) -> None:
        self._put(lambda: self._queues[src].ended.update({number: fetch}))

    def _put(self, event: Callable[[], object]) -> None:
        self._events.put(event)
        if not self._serving.locked():
            workers.submit_blocking(self._serve)

    def _serve(self) -> None:
        # Looking again after the release catches an event that saw the lock still held.
        while not self._events.empty() and self._serving.acquire(blocking=False):
            pause: float | None = 0
            while pause is not None or not self._events.empty():
                with contextlib.suppress(queue.Empty):
                    self._events.get(timeout=min(pause or 0, threading.TIMEOUT_MAX))()
                for src, waiting in list(self._queues.items()):
                    self._match(src, waiting)
                pause = self._expire()
            self._serving.release()

    def _add(self, work: Work, start_fetch: Callable[[int], None] | None) -> None:
        if not work.is_finished:  # An interrupted call may have been withdrawn already.
            self._queues[source_of(work)].receives.append((work, start_fetch))

    def _withdraw(self, work: Work) -> None:
        waiting = self._queues[source_of(work)]
        waiting.receives = deque(pair for pair in waiting.receives if pair[0] is not work)
        if work.message:
            bisect.insort(waiting.messages, work.message, key=attrgetter("number"))
            work.message = None

    def _match(self, src: int, waiting: _Queue) -> None:
        while (fetch := waiting.ended.pop(number := waiting.next_number, None)) is not None:
            waiting.next_number, waiting.is_fetching = number + 1, False
            if isinstance(fetch, Fetch):
                header, content = fetch.header, fetch.content
                message = Message(number, src, number, bool(header.signature), 0, content, True)
                waiting.messages.append(message)
            elif waiting.receives:
                waiting.receives.popleft()[0].finish(fetch)
        while waiting.receives and waiting.messages:
            work, message = waiting.receives.popleft()[0], waiting.messages.popleft()
            assert message.content is not None
            work.message = message
            error = agreement.message_error(
                work.request, src, message.content, message.weights_only
            )
            work.finish(error or {src: message.content})
        if waiting.receives and not waiting.is_fetching and (start := waiting.receives[0][1]):
            waiting.is_fetching = True
            start(self.next_number(src))

    def _expire(self) -> float | None:
        """Fail overdue receives. Return the time to the next, or None if none waits."""
        pauses = []
        for src, waiting in list(self._queues.items()):
            for work, start_fetch in list(waiting.receives):
                request = work.request
                left = request.started + request.timeout - time.monotonic()
                if not start_fetch or left > 0:
                    pauses.append(left if start_fetch else math.inf)
                    continue
                self._withdraw(work)
                text = f"{request} timed out after {request.timeout:g} s waiting for rank {src}."
                work.finish(DeadlineError(f"{text} The receive is withdrawn.", ranks=[src]))
        return min(pauses, default=None)


def source_of(work: Work) -> int:
    action = work.request.action
    assert isinstance(action, Receive) and action.peers
    return min(action.peers)
