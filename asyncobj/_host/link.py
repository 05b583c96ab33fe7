"""One connection to one peer: frames out and frames in, without ever blocking.

A link is always read, so a death shows at once and two senders never wait for each other.

Only the I/O thread may touch anything here.
"""

import errno
import socket
from collections import deque
from typing import Protocol

from asyncobj._compat import system
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol import wire
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.frames import Frame
from asyncobj._protocol.link_frames import LinkFrame
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

_BATCH_BYTES = 2**19  # The most that one system call moves, which fits the CPU's cache.
# Frames may have been dropped, and nothing sends them again. So the link must not go on.
_NO_MEMORY = Loss(Cause.UNUSABLE, "this rank had no memory for the frames between the two")


class LinkOwner(Protocol):
    def on_frame(self, frame: Frame | LinkFrame) -> None: ...

    def on_written(self, frame: Frame | LinkFrame) -> None:
        """A frame that was sent with `confirm` is in the kernel's hands."""

    def catch_up(self) -> None:
        """Handle whatever the peer has sent by other means before what has just been read."""

    def on_lost(self, loss: Loss) -> None: ...

    def flush_soon(self) -> None:
        """Call the link's `flush` once the current events are handled."""


class Link:
    """A rank's link to itself, which needs no socket. It is also the interface of every link."""

    def __init__(self, owner: LinkOwner) -> None:
        self.is_local = system.IS_LINUX  # Whether files can be passed.
        self.files: deque[SharedFile | None] = deque()  # These come no later than their frames.
        self._owner = owner
        self._queue: deque[tuple[Frame | LinkFrame, bool, SharedFile | None]] = deque()

    def send(
        self, frame: Frame | LinkFrame, confirm: bool = False, file: SharedFile | None = None
    ) -> None:
        self._queue.append((frame, confirm, file))
        self._owner.flush_soon()

    def flush(self) -> None:
        while self._queue:
            frame, confirm, file = self._queue.popleft()
            if file:
                self.files.append(file)
            self._owner.on_frame(frame)
            if confirm:
                self._owner.on_written(frame)

    def close(self) -> None:
        self._queue.clear()
        self.files.clear()


class _Scratch:
    def __init__(self) -> None:
        self.view = memoryview(bytearray(_BATCH_BYTES))


class SocketLink(Link):
    def __init__(self, owner: LinkOwner, sock: socket.socket, group_size: int) -> None:
        super().__init__(owner)
        self.sock = sock
        self.is_local = sock.family not in (socket.AF_INET, socket.AF_INET6)
        self._io = shared(IoThread)
        self._group_size = group_size
        self._unparsed = bytearray()
        self._batch = memoryview(b"")  # The bytes of the frames that are being written.
        self._batch_file: SharedFile | None = None
        self._to_confirm: list[Frame | LinkFrame] = []  # Those of the batch that asked for it.
        self._can_write = True
        self._is_ending = False
        self._is_watching = False
        if self.is_local:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _BATCH_BYTES)
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._io.loop.add_reader(sock.fileno(), self._io.run, self._on_readable)

    @property
    def has_unsent(self) -> bool:
        """Whether closing now could discard something that was sent."""
        if self._queue or self._batch:
            return True
        return not self.is_local and system.unsent_bytes(self.sock) != 0

    def flush(self) -> None:
        try:
            while self._can_write and (self._batch or self._queue):
                self._write()
            if self._can_write and self._is_ending:
                self._can_write = False
                self.sock.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self._can_write = False  # The reader reports the loss, after what the peer sent first.
        except MemoryError:
            self._owner.on_lost(_NO_MEMORY)
        if not self._can_write:
            self._queue.clear()
            self._batch, self._batch_file, self._to_confirm = memoryview(b""), None, []
        self._watch_writes(bool(self._batch))

    def end(self) -> None:
        """Write what is queued, and then ask the peer to hang up."""
        self._is_ending = True
        self.flush()

    def close(self) -> None:
        super().close()
        self._can_write = False
        self.flush()
        self._io.loop.remove_reader(self.sock.fileno())
        self.sock.close()

    def _write(self) -> None:
        if not self._batch:
            self._refill()
        file = self._batch_file
        try:
            count = system.send(self.sock, self._batch, file.descriptor if file else None)
        except OSError as error:
            # Too many descriptors in flight is a shortage too, until the peers have read them.
            if error.errno != errno.ETOOMANYREFS and not is_shortage(error):
                raise
            raise BlockingIOError from None
        self._batch, self._batch_file = self._batch[count:], None
        if not self._batch:
            written, self._batch, self._to_confirm = self._to_confirm, memoryview(b""), []
            for frame in written:
                self._owner.on_written(frame)

    def _refill(self) -> None:
        """Take frames for one system call, which can pass only one file."""
        pieces, nbytes = [], 0
        while self._queue and nbytes < _BATCH_BYTES and not self._batch_file:
            frame, confirm, self._batch_file = self._queue.popleft()
            pieces.append(wire.pack(frame))
            nbytes += len(pieces[-1])
            if confirm:
                self._to_confirm.append(frame)
        self._batch = memoryview(b"".join(pieces))

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self._is_watching:
            self._io.loop.add_writer(self.sock.fileno(), self._io.run, self.flush)
        elif self._is_watching and not wanted:
            self._io.loop.remove_writer(self.sock.fileno())
        self._is_watching = wanted

    def _on_readable(self) -> None:
        try:
            self._read()
        except MemoryError:
            self._owner.on_lost(_NO_MEMORY)

    def _read(self) -> None:
        frames, loss = [], None
        try:
            frames = self._receive()
        except BlockingIOError:
            return
        except (OSError, EOFError) as error:
            if is_shortage(error):  # The bytes are still in the socket, which stays readable.
                return
            loss = Loss(Cause.DIED, str(error))
        except wire.WireError as error:
            loss = Loss(Cause.UNUSABLE, str(error))
        self._owner.catch_up()
        for frame in frames:
            self._owner.on_frame(frame)
        if loss:
            self._owner.on_lost(loss)

    def _receive(self) -> list[Frame | LinkFrame]:
        scratch = shared(_Scratch).view
        if self.is_local:
            count, descriptors = system.receive_local(self.sock, scratch)
            self.files += [None if d is None else SharedFile(d) for d in descriptors]
        else:
            count = self.sock.recv_into(scratch)
        if not count:
            cut = " and left a frame truncated" if self._unparsed else ""
            raise EOFError(f"its connection ended{cut} with no goodbye, as when a process dies")
        self._unparsed += scratch[:count]
        with memoryview(self._unparsed) as unparsed:
            frames, used = wire.parse(unparsed, self._group_size)
        del self._unparsed[:used]
        return frames
