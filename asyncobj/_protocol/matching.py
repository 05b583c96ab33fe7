"""Pairs receives with messages, as MPI does. Both transports use this.

Receives are served in the order posted, and each takes the earliest message that suits it. A large
message waits in its queue while its object is on its way, and is paired only once that has come. So
a receive that is withdrawn meanwhile has nothing to undo, and the next one moves up.

Who may touch what: any thread may call any method, except that one thread alone takes from `paired`
and `returned`. There is no lock, since a signal handler may have to receive while the thread that
it has stopped is in here. A pair is made by two decisions:

1. The message's place in its queue is *claimed* for one receive. So no message is given twice.
2. The receive's *result* is decided to be that place. So no receive gets two messages.

If the second fails, because the receive has another result by then, the message gets a new place at
the same point of the queue. The same happens when a receive gives its message back. A claimed place
stays first in its queue until all this is done, and any thread that finds it there finishes it.
"""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

from asyncobj import _atomic
from asyncobj._errors import ClosedError
from asyncobj._protocol.requests import Content, Receive, Request
from asyncobj._protocol.tickets import Ticket

Address = tuple[int, int]  # A channel and a tag.
Q = TypeVar("Q")

_ARRIVAL = attrgetter("message.arrival")


@dataclass(eq=False, slots=True)
class Message:
    """A send, as its receiver keeps it. Once `content` is set, any thread may deliver it."""

    arrival: int  # When it reached this rank, by `Matcher.now`.
    address: Address
    src: int
    content: Content | None = None  # This is None until the object has come.
    weights_only: bool = False
    # By their settings, what receives have made of it. One that is withdrawn leaves it to the next.
    unpickled: dict[object, Any] = field(default_factory=dict)
    # The rest belongs to the engine's thread.
    number: int = 0  # Its place among the messages from its source.
    nbytes: int = 0
    is_small: bool = True
    is_accepted: bool = True  # Whether its sender has sent the object or has been asked to.
    credit_owed: int = 0  # What its sender gets back once it has been received.


class Place:
    """A message's stay in its queue. A place is used once, so a late step cannot undo a return."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.is_queued = False  # Whether some thread has finished adding it.
        self.counted = 0  # What the engine has added to its channel's bytes for this place.
        # The receive that it is claimed for, and None in place of that once it has been dealt with.
        self.claim: _atomic.Once[Posted | None] = _atomic.Once()
        self.successor: _atomic.Once[Place] = _atomic.Once()


class Posted(Ticket):
    """A receive's stay in its queue."""

    def __init__(self, request: Request, call: Any) -> None:
        super().__init__(request, {}, call)
        action = request.action
        assert isinstance(action, Receive)
        self.address = request.context.number, action.tag
        self.src = action.src
        self.posted_at = 0  # By `Matcher.now`.
        self.result: _atomic.Once[Place | Exception] = _atomic.Once()


class _Queues(Generic[Q]):
    """A queue for each address and source. Empty ones are dropped, since tags may never recur."""

    def __init__(self, new_queue: Callable[[], Q]) -> None:
        self.by_address: dict[Address, dict[int | None, Q]] = {}
        self._new_queue = new_queue

    def get(self, address: Address, src: int | None) -> Q | None:
        by_source = self.by_address.get(address)
        return by_source.get(src) if by_source else None

    def open(self, address: Address, src: int | None) -> Q:
        """Return a queue to add to. It may be dropped until then, so check it afterwards."""
        by_source = self.by_address.setdefault(address, {})
        queue = by_source.get(src)
        return by_source.setdefault(src, self._new_queue()) if queue is None else queue

    def tidy(self, address: Address, src: int | None) -> None:
        by_source = self.by_address.get(address)
        if by_source is not None:
            _atomic.drop_if_empty(by_source, src)
            _atomic.drop_if_empty(self.by_address, address)


class Matcher:
    def __init__(self) -> None:
        # These two report what has happened, perhaps more than once.
        self.paired: deque[Posted] = deque()
        self.returned: deque[Place] = deque()  # Each has a successor.
        self.now = itertools.count(1).__next__
        self._receives: _Queues[OrderedDict[Posted, None]] = _Queues(OrderedDict)
        self._messages: _Queues[deque[Place]] = _Queues(deque)

    def post(self, posted: Posted) -> None:
        posted.posted_at = self.now()
        while not posted.result:
            queue = self._receives.open(posted.address, posted.src)
            queue[posted] = None
            if posted.result:  # Another thread has withdrawn it, and may have missed this entry.
                self._unpost_if_ended(posted)
                self.tidy(posted.address, posted.src)
            elif self._receives.get(posted.address, posted.src) is queue:
                return

    def add(self, place: Place, is_returned: bool = False) -> None:
        """Put a source's newest message last in its queue, or a returned one where it was before.

        Two threads may both do so. The place is then there twice, but can be claimed only once.
        """
        message = place.message
        while not place.is_queued and not place.claim:
            queue = self._messages.open(message.address, message.src)
            if is_returned:
                bisect.insort(queue, place, key=_ARRIVAL)  # On a deque this takes linear time.
            else:
                # The next message is added only once this one `is_queued`. So a slow thread cannot
                # add this one again behind that.
                _atomic.append_unless(queue, place, "is_queued")
            if place.claim:  # Another thread has added it too, and may have removed it since.
                self._finish_pair(place)
                self.tidy(message.address, message.src)
            elif self._messages.get(message.address, message.src) is queue:
                break
        place.is_queued = True

    def match(self, address: Address, src: int | None) -> None:
        """Make every pair that a change to the queues of `src` has made possible."""
        while True:
            for posted, place in self.candidates(address, src):
                if place.message.content is not None:
                    place.claim.decide(posted)
                    self._finish_pair(place)
                    break
            else:
                return

    def candidates(self, address: Address, src: int | None) -> list[tuple[Posted, Place]]:
        """Return each source's first message with the receive whose turn it is, earliest first."""
        # The queues are read one after another. Were a newer entry taken while an older one had
        # been missed, they would be served out of order. So this leaves out all that is newer than
        # its own start. Whoever adds such an entry sees to it that `match` runs afterwards.
        now = self.now()
        messages = self._messages.by_address.get(address)
        receives = self._receives.by_address.get(address)
        if not messages or not receives:
            return []
        from_anyone = receives.get(None, ())
        if not from_anyone and src is not None and not (messages.get(src) and receives.get(src)):
            return []
        sources: Iterable[int | None] = (src,)
        if from_anyone:
            sources = messages.copy()
        elif src is None:
            sources = receives.copy()
        places = []
        for source in sources:
            place = _atomic.first(messages.get(source, ()))
            if place is not None and place.message.arrival < now:
                places.append(place)
        places.sort(key=_ARRIVAL)

        pairs = []
        unused = _atomic.front(from_anyone, len(places)) if from_anyone else []
        for place in places:
            posted = _atomic.first(receives.get(place.message.src, ()))
            if unused and (posted is None or unused[0].posted_at < posted.posted_at):
                posted = unused.pop(0)
            if posted is not None and posted.posted_at < now:
                pairs.append((posted, place))
        return pairs

    def fail(self, posted: Posted, error: Exception) -> bool:
        """End a receive with an error, unless it has a result. Return whether this did."""
        has_failed = posted.result.decide(error) is error
        self._leave_queue(posted)
        return has_failed

    def withdraw(self, posted: Posted) -> None:
        """End a receive, and give back its message if it has one. This may be repeated."""
        result = posted.result.decide(ClosedError("the receive was withdrawn"))
        if isinstance(result, Place):
            self._put_back(result)
        self._leave_queue(posted)

    def discard(self, place: Place) -> None:
        """Drop a message, unless a receive has claimed it."""
        queue = self._messages.get(place.message.address, place.message.src)
        # A lost rank's offers go from the end, where a search would be slow. No other thread claims
        # or removes a message that has no object, so this one is still there to pop.
        if place.message.content is None and queue and queue[-1] is place:
            queue.pop()
            place.claim.decide(None)
        else:
            place.claim.decide(None)
            self._finish_pair(place)

    def remove_paired(self, place: Place) -> None:
        """A pair is reported before its place leaves the queue. Make sure that it has left."""
        queue = self._messages.get(place.message.address, place.message.src)
        if queue and _atomic.first(queue) is place:
            self._finish_pair(place)

    def receives(self, address: Address, src: int | None, count: int) -> list[Posted]:
        """Return the first receives that ask for exactly this source."""
        return _atomic.front(self._receives.get(address, src) or (), count)

    def messages(self, address: Address, src: int, count: int | None) -> list[Place]:
        """Return a source's first messages, or with None all of them."""
        return _atomic.front(self._messages.get(address, src) or (), count)

    def backlog(self, address: Address, src: int) -> int:
        """Return how many more messages than receives wait for each other. It may be negative."""
        messages, receives = self._messages.get(address, src), self._receives.get(address, src)
        return len(messages or ()) - len(receives or ())

    def has_message_for(self, posted: Posted) -> bool:
        """Return whether a message that suits a receive is waiting, or is on its way."""
        if posted.src is None:
            return bool(self.senders(posted.address))
        return bool(self._messages.get(posted.address, posted.src))

    def senders(self, address: Address) -> set[int]:
        """Return the sources that have a message waiting."""
        by_source = self._messages.by_address.get(address, {}).copy()
        return {src for src, queue in by_source.items() if src is not None and queue}

    def addresses_with_messages(self, count: int | None) -> list[Address]:
        return _atomic.front(self._messages.by_address, count)

    def addresses_with_receives(self) -> list[Address]:
        return list(self._receives.by_address.copy())

    def tidy(self, address: Address, src: int | None) -> None:
        self._messages.tidy(address, src)
        self._receives.tidy(address, src)

    def _finish_pair(self, place: Place) -> None:
        """Deal with a claimed place. Any number of threads may do so, at any time."""
        posted = place.claim.peek()
        if posted is not None:
            if posted.result.decide(place) is place:
                self.paired.append(posted)
            else:
                self._put_back(place)
            self._unpost_if_ended(posted)
            # The two refer to each other, which would keep the message until a garbage collection.
            # The place stays claimed, so no other receive can take it.
            place.claim[None] = None
        # The place leaves last, so that no later message is paired before this one is dealt with.
        # If two threads have added it, its copies are next to each other.
        queue = self._messages.get(place.message.address, place.message.src)
        try:
            while queue:
                queue.remove(place)
                if _atomic.first(queue) is not place:
                    break
        except ValueError:
            pass  # Another thread has removed it.

    def _leave_queue(self, posted: Posted) -> None:
        """Take out a receive that has its result, and finish any pair that was begun for it.

        The thread that began one may have been interrupted, and `match` finds a claimed place only
        while some receive is waiting for it.
        """
        result = posted.result.value()
        places = [result] if isinstance(result, Place) else []
        sources = self.senders(posted.address) if posted.src is None else {posted.src}
        for src in sources:
            places += self.messages(posted.address, src, 1)
        for place in places:
            if place.claim.peek() is posted:
                self._finish_pair(place)
        self._unpost_if_ended(posted)

    def _put_back(self, place: Place) -> None:
        self.add(place.successor.decide(Place(place.message)), is_returned=True)
        self.returned.append(place)

    def _unpost_if_ended(self, posted: Posted) -> None:
        queue = self._receives.get(posted.address, posted.src)
        if queue and posted.result:
            queue.pop(posted, None)
