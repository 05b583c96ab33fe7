"""Makes exactly one message of each envelope, however many threads read it.

A sender numbers its envelopes to each peer. They are read in that order, but any of them may be
read again: by a second thread, or because both the sender's caller and its engine have written it.

Who may touch what: any thread may call `file_frame`. Only the engine's thread calls `take`.
"""

from asyncobj._protocol.frames import Envelope, Kind, decode_text
from asyncobj._protocol.matching import Matcher, Message, Place
from asyncobj._protocol.outbox import MESSAGE_OVERHEAD
from asyncobj._protocol.requests import Failure


class Arrivals:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._untaken: dict[tuple[int, int], Place] = {}  # By source and number.
        self._taken: dict[int, int] = {}  # How many the engine has taken, by source.
        self._sources_with_news: set[int] = set()

    def file_frame(self, src: int, envelope: Envelope) -> None:
        key = src, envelope.number
        place = self._untaken.setdefault(key, Place(self._message_of(src, envelope)))
        # `take` counts a message before it removes the entry. So if the line above has just made a
        # second place for an old message, this check sees that. Checking first would not.
        if envelope.number < self._taken.get(src, 0):
            self._untaken.pop(key, None)
            return
        self._matcher.add(place)
        self._sources_with_news.add(src)

    def take(self) -> list[Place]:
        """Return the messages that have been filed since the last time."""
        places = []
        while self._sources_with_news:
            src = self._sources_with_news.pop()
            number = self._taken.get(src, 0)
            place = self._untaken.get((src, number))
            while place is not None:
                self._matcher.add(place)  # The thread that filed it may have stopped before this.
                places.append(place)
                self._taken[src] = number + 1
                self._untaken.pop((src, number), None)
                number += 1
                place = self._untaken.get((src, number))
        return places

    def _message_of(self, src: int, envelope: Envelope) -> Message:
        channel, tag, number, weights_only, kind, nbytes, data = envelope
        message = Message(self._matcher.now(), (channel, tag), src, None, bool(weights_only))
        message.number, message.nbytes = number, nbytes
        if kind == Kind.INLINE:
            message.content, message.credit_owed = data, nbytes + MESSAGE_OVERHEAD
        elif kind == Kind.FAILED:
            message.content = Failure(src, decode_text(data))
        else:
            message.is_accepted, message.is_small = False, kind == Kind.SMALL_OFFER
        return message
