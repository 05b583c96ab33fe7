"""A rank's logs in one group: which it writes, which it reads, and how its peers get them.

A rank has one log of sizes, which all its local ranks read, and a log of messages for each peer on
its machine. A writer offers a log over their link, and counts on it only once the peer has
answered. While no log can be had, the same frames go by the link. A failed write may leave part of
a frame, so that log is given up and a new one is offered. Its readers may still be answering about
the old one, which the offers' numbers tell apart.

A reader that has stopped keeps a log from being freed, but not for more than a socket would have to
queue: the credit and the offers of messages, and a frame for each collective that waits for it.

Who may touch what: any thread may read the four public attributes, and use the logs as `log.py`
allows. Only the I/O thread calls the methods here, and it changes an attribute in a single step.
"""

import enum
import itertools
from typing import NamedTuple, Protocol

from asyncobj._host.link import Link
from asyncobj._host.log import LogReader, LogWriter
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol.frames import Envelope, Sizes
from asyncobj._protocol.link_frames import LogOffer, LogRead, LogRefusal, WakeupFile
from asyncobj._protocol.shared import SharedState


class Purpose(enum.IntEnum):
    SIZES = 1
    MESSAGES = 2


class Watcher(Protocol):
    def watch(self, wakeup: SharedFile, peer: int) -> None:
        """Read a peer's logs whenever it sets this. It raises OSError if that cannot be done."""


class _Offer(NamedTuple):
    number: int
    writer: LogWriter


class Logs:
    def __init__(self, shared: SharedState, watcher: Watcher) -> None:
        self.sizes_writer: LogWriter | None = None
        self.sizes_readers: dict[int, LogReader] = {}  # By peer. It is replaced, and never changed.
        self.message_writers: dict[int, LogWriter] = {}  # By peer, once that has answered.
        self.message_readers: dict[int, LogReader] = {}  # It too is only ever replaced.
        self._shared = shared
        self._watcher = watcher
        self._sizes_log: LogWriter | None = None  # The one that is offered, and has not failed.
        self._numbers = itertools.count()
        self._offered: dict[tuple[int, int], _Offer] = {}  # By peer and purpose.
        self._accepted: dict[tuple[int, int], int] = {}  # The numbers of the peers' offers, alike.

    def offer(self, peer: int, purpose: Purpose, link: Link) -> bool:
        """Return whether there is a log to offer, and so whether an answer will come."""
        try:
            writer = self._sizes_log if purpose is Purpose.SIZES else None
            writer = writer or LogWriter()
        except OSError:
            return False
        if purpose is Purpose.SIZES:
            self._sizes_log = writer
            self.sizes_writer = self.sizes_writer or writer
        number = next(self._numbers)
        self._offered[peer, purpose] = _Offer(number, writer)
        link.send(WakeupFile(), file=writer.wakeup)
        link.send(LogOffer(purpose, number, writer.add_reader(peer)), file=writer.file)
        return True

    def on_offer(self, peer: int, offer: LogOffer, link: Link) -> None:
        wakeup, file = link.files.popleft(), link.files.popleft()
        try:
            if wakeup is None or file is None:
                raise OSError("this process is out of descriptors")
            self._watcher.watch(wakeup, peer)
        except OSError:
            link.send(LogRefusal(offer.purpose, offer.number))
            return
        reader = LogReader(peer, file, offer.offset, self._shared.size, self._shared.file_frame)
        if offer.purpose == Purpose.SIZES:
            self.sizes_readers = self.sizes_readers | {peer: reader}
        else:
            self.message_readers = self.message_readers | {peer: reader}
        self._accepted[peer, offer.purpose] = offer.number
        link.send(LogRead(offer.purpose, offer.number, offer.offset))

    def is_current(self, peer: int, answer: LogRead | LogRefusal) -> bool:
        """Return False for an answer about a log that has been given up since."""
        offer = self._offered.get((peer, answer.purpose))
        return offer is not None and offer.number == answer.number

    def on_read(self, peer: int, frame: LogRead) -> None:
        writer = self._offered[peer, frame.purpose].writer
        writer.on_read(peer, frame.offset)
        if frame.purpose == Purpose.MESSAGES:
            self.message_writers[peer] = writer

    def on_refusal(self, peer: int, frame: LogRefusal) -> None:
        self._offered.pop((peer, frame.purpose)).writer.remove_reader(peer)

    def share_sizes_log(self) -> None:
        """Give callers a new log of sizes once every local rank reads it.

        A caller may have seen `log_reaches_all` before the old log failed, and go on at any time.
        Until now it finds the old log, which takes no frame, and so leaves its frame to the engine.
        """
        if self._shared.log_reaches_all:
            self.sizes_writer = self._sizes_log

    def append_sizes(self, frame: Sizes) -> bool:
        """Return whether the frame was written. If not, no peer reads a log of sizes any more."""
        if self._sizes_log and self._sizes_log.append(frame):
            return True
        self._sizes_log = None
        for peer, purpose in list(self._offered):
            if purpose == Purpose.SIZES:
                del self._offered[peer, purpose]
        return False

    def append_envelope(self, peer: int, envelope: Envelope) -> bool:
        """Return whether the envelope was written. If not, that peer has no log any more."""
        writer = self.message_writers[peer]
        if writer.append(envelope):
            writer.envelopes_written = envelope.number + 1
            return True
        del self.message_writers[peer], self._offered[peer, Purpose.MESSAGES]
        return False

    def read_from(self, peer: int, link: Link) -> None:
        """File all that a peer has written. This raises WireError if that cannot be understood."""
        for purpose, readers in (
            (Purpose.SIZES, self.sizes_readers),
            (Purpose.MESSAGES, self.message_readers),
        ):
            offset = readers[peer].read_to_end() if peer in readers else None
            if offset is not None:
                link.send(LogRead(purpose, self._accepted[peer, purpose], offset))

    def remove(self, peer: int) -> None:
        """A peer is given up, and may still be writing. This may be repeated."""
        self.message_writers.pop(peer, None)
        for readers in (self.sizes_readers, self.message_readers):
            if peer in readers:
                readers[peer].close()
        self.sizes_readers = _without(self.sizes_readers, peer)
        self.message_readers = _without(self.message_readers, peer)
        for purpose in Purpose:
            self._accepted.pop((peer, purpose), None)
            offer = self._offered.pop((peer, purpose), None)
            if offer:
                offer.writer.remove_reader(peer)

    def close(self) -> None:
        self.sizes_writer = self._sizes_log = None


def _without(readers: dict[int, LogReader], peer: int) -> dict[int, LogReader]:
    return {other: reader for other, reader in readers.items() if other != peer}
