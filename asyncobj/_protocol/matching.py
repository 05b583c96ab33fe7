"""Matches receives with messages, as MPI does. Both transports use this.

Receives are served in the order posted, and each takes the earliest message that suits it. A
message may be matched before its object has come. It is delivered only once that has, and after
every earlier message from its source.

A source's k-th matched receive belongs to its k-th message, and nothing else records the pairing.
So when a receive is withdrawn or a message is put back, the later ones move up with no work.
"""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from asyncobj._protocol.requests import Content, Receive, Request


@dataclass(eq=False)
class Message:
    """A send, as its receiver keeps it."""

    arrival: int  # Its place among all the messages that have reached this rank.
    src: int
    content: Content | None = None  # This is None until the object has come.
    weights_only: bool = False
    number: int = 0  # Its place among the messages from its source.
    nbytes: int = 0
    is_accepted: bool = True  # Whether its sender has sent the object or has been asked to.
    credit_owed: int = 0  # What its sender gets back once it has been received.
    unpickled: object = None  # What a withdrawn receive made of it, for the next one to reuse.


class _Source:
    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.matched: OrderedDict[Request, None] = OrderedDict()

    def first_unexpected(self) -> Message | None:
        return self.messages[len(self.matched)] if len(self.messages) > len(self.matched) else None


class Matcher:
    """The receives and the messages of one channel and tag."""

    def __init__(
        self,
        on_match: Callable[[Request, Message], None],
        on_deliver: Callable[[Request, Message], None],
    ) -> None:
        self._on_match = on_match
        self._on_deliver = on_deliver
        self._numbers = itertools.count()
        self._sources: dict[int, _Source] = {}  # Only those that have messages.
        # The unmatched receives by the source that they want, with their places in the order.
        self._posted: dict[int | None, OrderedDict[Request, int]] = {}
        self._matched: dict[Request, int] = {}  # With the source of the message.

    def is_empty(self) -> bool:
        return not self._sources and not self._posted

    def is_posted(self, request: Request) -> bool:
        """Return whether a receive is waiting, with no message yet."""
        return request in self._posted.get(_wanted_by(request), ())

    def is_matched(self, request: Request) -> bool:
        """Return whether a receive has found its message, whose object is still on its way."""
        return request in self._matched

    def is_next(self, request: Request) -> bool:
        """Return whether a receive is the first of those that wait for its source's messages."""
        src = _wanted_by(request)
        return src not in self._sources and next(iter(self._posted.get(src, ())), None) is request

    def count(self, src: int | None) -> int:
        """Return how many receives wait for messages from `src`, or are matched with them."""
        source = None if src is None else self._sources.get(src)
        return len(self._posted.get(src, ())) + (len(source.matched) if source else 0)

    def unmatched(self) -> list[Request]:
        return [request for receives in self._posted.values() for request in receives]

    def unexpected_sources(self) -> set[int]:
        return {src for src, source in self._sources.items() if source.first_unexpected()}

    def messages_from(self, src: int) -> Sequence[Message]:
        source = self._sources.get(src)
        return source.messages if source else ()

    def post(self, request: Request) -> None:
        src = _wanted_by(request)
        self._posted.setdefault(src, OrderedDict())[request] = next(self._numbers)
        if src is None:
            waiting = filter(None, map(_Source.first_unexpected, self._sources.values()))
            earliest = min(waiting, key=attrgetter("arrival"), default=None)
            src = earliest.src if earliest else None
        if src is not None:
            self.advance(src)

    def withdraw(self, request: Request) -> None:
        if self.is_posted(request):
            self._unpost(request)
        elif (src := self._matched.pop(request, None)) is not None:
            del self._sources[src].matched[request]
            self.advance(src)

    def add(self, message: Message) -> None:
        """Take a new message, or one that was delivered to a receive which is now withdrawn."""
        if message.src not in self._sources:
            self._sources[message.src] = _Source()
        messages = self._sources[message.src].messages
        if messages and message.arrival < messages[-1].arrival:
            bisect.insort(messages, message, key=attrgetter("arrival"))
        else:
            messages.append(message)
        self.advance(message.src)

    def drop_last(self, src: int) -> Request | None:
        """Forget a source's last message. Return the receive that had matched it, to post anew."""
        source = self._sources[src]
        request = None if source.first_unexpected() else source.matched.popitem()[0]
        if request:
            del self._matched[request]
        source.messages.pop()
        if not source.messages:
            del self._sources[src]
        return request

    def advance(self, src: int) -> None:
        """Match and deliver all that can be. Call this when a message from `src` has its object."""
        if not (source := self._sources.get(src)):
            return
        while (message := source.first_unexpected()) and (request := self._take_posted(src)):
            source.matched[request], self._matched[request] = None, src
            self._on_match(request, message)
        while source.matched and source.messages[0].content is not None:
            request = source.matched.popitem(last=False)[0]
            del self._matched[request]
            self._on_deliver(request, source.messages.popleft())
        if not source.messages:
            del self._sources[src]

    def _take_posted(self, src: int) -> Request | None:
        """Remove and return the earliest receive that would take a message from `src`."""
        if not (keys := [key for key in (src, None) if key in self._posted]):
            return None
        key = min(keys, key=lambda key: next(iter(self._posted[key].values())))
        request = next(iter(self._posted[key]))
        self._unpost(request)
        return request

    def _unpost(self, request: Request) -> None:
        src = _wanted_by(request)
        del self._posted[src][request]
        if not self._posted[src]:
            del self._posted[src]


def _wanted_by(request: Request) -> int | None:
    assert isinstance(request.action, Receive)
    return request.action.src
