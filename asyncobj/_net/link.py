"""One connection to one peer: frames out and frames in, without ever blocking.

Payloads move in chunks straight between the socket and their own memory. Small frames go between
the chunks, so a large transfer delays no other call for long. The link is always read, so a death
shows at once and two senders never wait for each other.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from asyncobj._protocol import wire
from asyncobj._protocol.wire import Frame, Record

CHUNK_BYTES = 4 * 2**20
_MAX_VIEWS = 512  # well under the kernel's limit for one call

Written = Callable[[], None]


class Owner(Protocol):
    size: int
    loop: asyncio.AbstractEventLoop
    scratch: memoryview

    def receive(self, peer: int, frame: Frame) -> None: ...

    def allocate(self, peer: int, frame: Frame, sizes: Sequence[int]) -> list[memoryview] | None:
        """Return memory for a payload, None if nobody wants it, or raise why it is refused."""

    def lose(self, peer: int, reason: str) -> None: ...

    def flush(self) -> None: ...


class _Cursor:
    """A position in a series of buffers."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self.views = deque(view for view in views if len(view))

    def peek(self, limit: int) -> list[memoryview]:
        ahead: list[memoryview] = []
        for view in self.views:
            if limit <= 0 or len(ahead) == _MAX_VIEWS:
                break
            ahead.append(view[:limit])
            limit -= len(view)
        return ahead

    def skip(self, count: int) -> None:
        while count:
            view = self.views.popleft()
            if count < len(view):
                return self.views.appendleft(view[count:])
            count -= len(view)


class Writer:
    """Frames may be queued before there is a socket."""

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._frames_written: list[Written] = []
        self._payloads: deque[tuple[list[bytes], _Cursor, list[Written]]] = deque()
        self._current = _Cursor(())
        self._current_written: list[Written] = []

    def __bool__(self) -> bool:
        return bool(self._frames or self._payloads or self._current.views)

    def put(self, frame: Frame, written: Written | None) -> None:
        callbacks = [written] if written else []
        if frame.records and frame.records[0].kind == wire.SEGMENTS:
            self._payloads.append(([wire.pack(frame)], _Cursor(frame.records[0].data), callbacks))
        else:
            self._frames.append(wire.pack(frame))
            self._frames_written += callbacks

    def write(self, sock: socket.socket) -> list[Written]:
        """Make one system call, and return the callbacks of what is now wholly written."""
        views = self._current.views
        if not views:
            self._refill()
        self._current.skip(sock.sendmsg(views, (), socket.MSG_NOSIGNAL))
        if views:
            return []
        written, self._current_written = self._current_written, []
        return written

    def _refill(self) -> None:
        pieces, self._frames = self._frames, []
        self._current_written, self._frames_written = self._frames_written, []
        chunk = []
        if self._payloads:
            table, cursor, written = self._payloads[0]
            chunk = cursor.peek(CHUNK_BYTES)
            cursor.skip(length := sum(map(len, chunk)))
            pieces += [*table, wire.pack_header(wire.CHUNK, 0, 0, 0, length)]
            table.clear()
            if not cursor.views:
                self._payloads.popleft()
                self._current_written += written
        self._current.views += (memoryview(b"".join(pieces)), *chunk)


class Reader:
    def __init__(self, owner: Owner, peer: int) -> None:
        self._owner = owner
        self._peer = peer
        self._unparsed = bytearray()
        self._payload: Frame | None = None  # what to deliver once its bytes are in
        self._into: _Cursor | None = None  # None discards them
        self._payload_left = 0
        self._chunk_left = 0

    def read(self, sock: socket.socket) -> None:
        """Make one system call and deliver the frames that it completes."""
        if self._chunk_left and self._into:
            count = sock.recvmsg_into(self._into.peek(self._chunk_left))[0]
            self._consume(count)
        else:
            count = sock.recv_into(self._owner.scratch)
            self.feed(self._owner.scratch[:count])
        if count:
            return
        if self._unparsed:
            raise EOFError("its connection ended and left a frame truncated")
        raise EOFError("its connection ended" + " in mid-payload" * bool(self._payload_left))

    def feed(self, data: bytes | memoryview) -> None:
        unparsed = self._unparsed
        unparsed += data
        while unparsed:
            if self._chunk_left:
                self._take_chunk_bytes()
                continue
            if len(unparsed) < wire.HEADER_SIZE:
                return
            kind, channel, seq, signature, length = wire.parse_header(unparsed)
            end = wire.HEADER_SIZE + (0 if kind == wire.CHUNK else length)
            if len(unparsed) < end:
                return
            body = memoryview(unparsed)[wire.HEADER_SIZE : end].tobytes()
            records = wire.parse_records(body, self._owner.size)
            del unparsed[:end]
            if kind == wire.CHUNK:
                if length > self._payload_left:
                    raise wire.WireError("a chunk ran past its payload")
                self._chunk_left = length
            elif records and records[0].kind == wire.SEGMENTS:
                self._begin_payload(Frame(kind, channel, seq, signature, records))
            else:
                self._owner.receive(self._peer, Frame(kind, channel, seq, signature, records))

    def _begin_payload(self, frame: Frame) -> None:
        _, src, dst, table = frame.records[0]
        sizes = wire.parse_numbers(table)
        if self._payload_left or not any(sizes):
            raise wire.WireError("a payload was garbled")
        self._payload_left = sum(sizes)
        try:
            segments = self._owner.allocate(self._peer, frame, sizes)
        except (MemoryError, ValueError) as error:
            refusal = Record(wire.REFUSED, src, dst, error.with_traceback(None))
            self._payload = frame._replace(records=[refusal])
        else:
            if segments:
                self._payload = frame._replace(records=[Record(wire.SEGMENTS, src, dst, segments)])
                self._into = _Cursor(segments)

    def _take_chunk_bytes(self) -> None:
        count = min(self._chunk_left, len(self._unparsed))
        if self._into:
            views = self._into.peek(count)
            count = 0
            for view in views:
                view[:] = self._unparsed[count : (count := count + len(view))]
        del self._unparsed[:count]
        self._consume(count)

    def _consume(self, count: int) -> None:
        self._chunk_left -= count
        self._payload_left -= count
        if self._into:
            self._into.skip(count)
        if not self._payload_left:
            frame, self._payload, self._into = self._payload, None, None
            if frame:
                self._owner.receive(self._peer, frame)


class Link:
    def __init__(self, owner: Owner, peer: int) -> None:
        self.peer = peer
        self.sock: socket.socket | None = None
        self.writer = Writer()
        self._reader = Reader(owner, peer)
        self._owner = owner
        self._watching_writes = False
        self._ending = False

    def attach(self, sock: socket.socket) -> None:
        self.sock = sock
        self._owner.loop.add_reader(sock.fileno(), self._on_readable)

    def write(self) -> None:
        if not self.sock:
            return
        try:
            written = self.writer.write(self.sock) if self.writer else []
            if self._ending and not self.writer:
                self.sock.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            written = []
        except OSError:
            # The reader reports the loss, after it has delivered what the peer sent first.
            self.writer = Writer()
            written = []
        if self._watching_writes != bool(self.writer):
            self._watching_writes = not self._watching_writes
            if self._watching_writes:
                self._owner.loop.add_writer(self.sock.fileno(), self._on_writable)
            else:
                self._owner.loop.remove_writer(self.sock.fileno())
        for callback in written:
            callback()

    def end(self) -> None:
        """Write what is queued, then ask the peer to hang up. A plain close could discard it."""
        self._ending = True
        self.write()

    def close(self) -> None:
        if self.sock:
            self._owner.loop.remove_reader(self.sock.fileno())
            self._owner.loop.remove_writer(self.sock.fileno())
            self.sock.close()
        self.sock = None
        self.writer = Writer()
        self._reader = Reader(self._owner, self.peer)

    def _on_writable(self) -> None:
        self.write()
        self._owner.flush()

    def _on_readable(self) -> None:
        assert self.sock
        try:
            self._reader.read(self.sock)
        except BlockingIOError:
            pass
        except (OSError, EOFError) as error:
            self._owner.lose(self.peer, str(error))
        except Exception as error:  # whatever a peer sends, this link ends and nothing hangs
            self._owner.lose(self.peer, f"it sent a frame that cannot be used: {error}")
        self._owner.flush()
