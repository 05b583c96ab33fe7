"""A rank's logs in one group: which it writes, which it reads, and how its peers get them.

A rank has one log of sizes, which all its local ranks read, and a log of messages for each peer on
its machine. A writer offers a log over their link, and counts on it only once the peer has
answered. Where no log can be had, the same frames go by the link.

A reader that has stopped keeps a log from being freed, but not for more than a socket would have to
queue: the credit and the offers of messages, and a frame for each collective that waits for it.

Who may touch what: any thread may read the four public attributes, and use the logs as `log.py`
allows. Only the I/O thread calls the methods here, and it changes an attribute in a single step.
"""

import enum
from typing import Protocol

from asyncobj._host.link import Link
from asyncobj._host.log import LogReader, LogWriter
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol.link_frames import LogOffer, LogRead, LogRefusal, WakeupFile
from asyncobj._protocol.shared import SharedState


class Purpose(enum.IntEnum):
    SIZES = 1
    MESSAGES = 2


class Watcher(Protocol):
    def watch(self, wakeup: SharedFile, peer: int) -> None:
        """Read a peer's logs whenever it sets this. It raises OSError if that cannot be done."""


class Logs:
    def __init__(self, shared: SharedState, watcher: Watcher) -> None:
        self.sizes_writer: LogWriter | None = None
        self.sizes_readers: dict[int, LogReader] = {}  # By peer. It is replaced, and never changed.
        self.message_writers: dict[int, LogWriter] = {}  # By peer, once that has answered.
        self.message_readers: dict[int, LogReader] = {}  # It too is only ever replaced.
        self._shared = shared
        self._watcher = watcher
        self._offered: dict[tuple[int, int], LogWriter] = {}  # By peer and purpose.

    def offer(self, peer: int, purpose: Purpose, link: Link) -> bool:
        """Return whether there is a log to offer, and so whether an answer will come."""
        try:
            writer = self.sizes_writer if purpose is Purpose.SIZES else None
            writer = writer or LogWriter()
        except OSError:
            return False
        if purpose is Purpose.SIZES:
            self.sizes_writer = writer
        self._offered[peer, purpose] = writer
        link.send(WakeupFile(), file=writer.wakeup)
        link.send(LogOffer(purpose, writer.add_reader(peer)), file=writer.file)
        return True

    def on_offer(self, peer: int, offer: LogOffer, link: Link) -> None:
        wakeup, file = link.files.popleft(), link.files.popleft()
        try:
            if wakeup is None or file is None:
                raise OSError("this process is out of descriptors")
            self._watcher.watch(wakeup, peer)
        except OSError:
            link.send(LogRefusal(offer.purpose))
            return
        reader = LogReader(peer, file, offer.offset, self._shared.size, self._shared.file_frame)
        if offer.purpose == Purpose.SIZES:
            self.sizes_readers = self.sizes_readers | {peer: reader}
        else:
            self.message_readers = self.message_readers | {peer: reader}
        link.send(LogRead(offer.purpose, offer.offset))

    def on_read(self, peer: int, frame: LogRead) -> None:
        writer = self._offered[peer, frame.purpose]
        writer.on_read(peer, frame.offset)
        if frame.purpose == Purpose.MESSAGES:
            self.message_writers[peer] = writer

    def on_refusal(self, peer: int, frame: LogRefusal) -> None:
        self._offered.pop((peer, frame.purpose)).remove_reader(peer)

    def read_from(self, peer: int, link: Link) -> None:
        """File all that a peer has written. This raises WireError if that cannot be understood."""
        for purpose, readers in (
            (Purpose.SIZES, self.sizes_readers),
            (Purpose.MESSAGES, self.message_readers),
        ):
            offset = readers[peer].read_to_end() if peer in readers else None
            if offset is not None:
                link.send(LogRead(purpose, offset))

    def remove(self, peer: int) -> None:
        self.message_writers.pop(peer, None)
        self.sizes_readers = _without(self.sizes_readers, peer)
        self.message_readers = _without(self.message_readers, peer)
        for purpose in Purpose:
            writer = self._offered.pop((peer, purpose), None)
            if writer:
                writer.remove_reader(peer)

    def stop_writing(self) -> None:
        """Callers write no more, since the links are about to end."""
        self._shared.log_reaches_all = False
        self.message_writers = {}


def _without(readers: dict[int, LogReader], peer: int) -> dict[int, LogReader]:
    return {other: reader for other, reader in readers.items() if other != peer}
