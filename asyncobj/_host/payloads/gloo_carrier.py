"""Moves pieces between two machines as Work on a private Gloo backend of just those two ranks.

A peer's death wakes every Gloo wait except one whose message has begun to arrive. So nothing here
waits for a piece that may be unfinished. The receiver posts a receive for the piece and one for a
tiny trailer, and says Ready. The sender posts both sends. The receiver waits for the trailer, after
which the piece has come, and its answer tells the sender the same.

Any failure ends the connection at both ranks, and a later payload begins the next attempt. Both
ranks number the attempts alike, so two that begin at once are the same one, and a piece or a key of
an earlier attempt is never taken for one of the latest.

Who may touch what: the I/O thread calls the public methods, and alone ends or replaces the
connection. The posting queue connects and posts, and never waits for the peer after that. The
waiting queue waits.
"""

import contextlib
import datetime
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from asyncobj._codec import memory
from asyncobj._compat import devices
from asyncobj._host.backoff import Backoff
from asyncobj._host.link import SocketLink
from asyncobj._host.payloads.carriers import Carrier, OnPiece
from asyncobj._host.payloads.gloo_connection import GlooConnection, PieceKey
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._protocol import wire
from asyncobj._protocol.link_frames import GlooEnd, GlooFrame, GlooKey, Piece, Ready
from asyncobj._runtime import gloo
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import logger, shared
from asyncobj._runtime.workers import SerialQueue

_SEND_TIMEOUT = datetime.timedelta(seconds=10)
_HOPELESS_AFTER = 2.0  # Attempts that have all failed for so many seconds are not expected to work.
_PIECE_TAG, _TRAILER_TAG = 1, 2


class GlooCarrier(Carrier):
    """A piece's data is the number of the attempt whose connection brings it."""

    def __init__(self, link: SocketLink, is_lower_rank: bool, is_only_way: bool) -> None:
        """If it `is_only_way`, payloads wait for each attempt, and that waits for descriptors."""
        super().__init__(link)
        self._host = link.sock.getsockname()[0]
        self._is_lower_rank = is_lower_rank
        self._is_only_way = is_only_way
        self._is_open = True
        self._backoff = Backoff()
        self._retry_at = 0.0
        self._posting = SerialQueue()
        self._waiting = SerialQueue()
        self._unanswered: dict[PieceKey, tuple[GlooConnection, list[memoryview]]] = {}
        self._begin(attempt=0, pause=0)

    def prepare(self) -> bool:
        """Connect again if that is due. Return whether a payload should go this way now."""
        if self._is_open and self._connection.has_ended:
            pause = max(0.0, self._retry_at - time.monotonic())
            if self._is_only_way or not pause:
                self._begin(self._connection.attempt + 1, pause)
        if self._connection.has_ended:
            return False
        # Behind a firewall each attempt takes long to fail, so payloads wait only for the first.
        is_waited_for = self._is_only_way or self._connection.attempt == 0
        return is_waited_for or self._connection.backend is not None

    def is_hopeless(self) -> bool:
        return self._connection.has_ended and self._backoff.failing_for > _HOPELESS_AFTER

    def piece_bytes(self, payload: HostPayload) -> int:
        return 2**20

    def on_frame(self, frame: GlooFrame) -> None:
        if isinstance(frame, Ready):
            key = frame.transfer, frame.start
            self._posting.submit(partial(self._post_sends, key, *self._unanswered[key]))
            return
        connection = self._follow(frame.attempt)
        if connection and isinstance(frame, GlooKey):
            connection.on_key(frame)
        elif connection:
            self._end(connection)

    def send(self, piece: Piece, payload: HostPayload, failed: Callable[[], None]) -> None:
        views = payload.slice(piece.start, piece.stop)
        self._unanswered[piece.transfer, piece.start] = self._connection, views
        self.link.send(piece._replace(data=wire.pack_numbers([self._connection.attempt])))

    def receive(self, piece: Piece, targets: Sequence[memoryview] | None, done: OnPiece) -> None:
        (attempt,) = wire.parse_numbers(piece.data)
        connection = self._follow(attempt)
        if targets is None:
            return
        if connection:
            self._posting.submit(partial(self._post_receives, connection, piece, targets, done))
        else:
            done(False)

    def answered(self, transfer: int, start: int) -> None:
        connection, _ = self._unanswered.pop((transfer, start))
        self._posting.submit(partial(_end_sends, (transfer, start), connection))

    def close(self) -> None:
        self._is_open = False
        self._unanswered.clear()
        self._connection.end()
        self._posting.submit(self._connection.disconnect)

    def _follow(self, attempt: int) -> GlooConnection | None:
        """Return the connection that the peer means, unless it has ended."""
        # The peer says that an attempt has ended before it names the next, and links keep order.
        if attempt > self._connection.attempt:
            self._begin(attempt, pause=0)
        if attempt < self._connection.attempt or self._connection.has_ended:
            return None
        return self._connection

    def _begin(self, attempt: int, pause: float) -> None:
        self._connection = GlooConnection(attempt, self._is_lower_rank, self._send_frame)
        self._posting.submit(partial(self._connect, self._connection, pause))

    def _end(self, connection: GlooConnection) -> None:
        if connection.has_ended:
            return
        connection.end()
        self._posting.submit(connection.disconnect)  # This fails the receives that are posted.
        self.link.send(GlooEnd(connection.attempt))
        if connection.has_carried:
            self._backoff.succeed()
        self._retry_at = time.monotonic() + self._backoff.fail()

    # The rest runs on the two queues.

    def _send_frame(self, frame: GlooFrame) -> None:
        shared(IoThread).post(partial(self.link.send, frame))

    def _fail(self, connection: GlooConnection, error: Exception) -> None:
        if not connection.has_ended:
            logger.info("a private Gloo connection has failed: %s", str(error))
            shared(IoThread).post(partial(self._end, connection))

    def _connect(self, connection: GlooConnection, pause: float) -> None:
        try:
            connection.connect(self._host, pause, waits_out_shortage=self._is_only_way)
        except (RuntimeError, ValueError, MemoryError) as error:
            self._fail(connection, error)

    def _post_sends(
        self, key: PieceKey, connection: GlooConnection, views: list[memoryview]
    ) -> None:
        try:
            connection.sends[key] = _post(connection, "send", _joined(views))
        except (RuntimeError, MemoryError) as error:
            connection.disconnect()  # No later piece may be taken for this one.
            self._fail(connection, error)

    def _post_receives(
        self, connection: GlooConnection, piece: Piece, targets: Sequence[memoryview], done: OnPiece
    ) -> None:
        try:
            buffer = targets[0] if len(targets) == 1 else memory.allocate(piece.stop - piece.start)
            works = _post(connection, "recv", buffer)
        except (RuntimeError, MemoryError) as error:
            connection.disconnect()  # No later piece may be taken for this one.
            self._fail(connection, error)
            return shared(IoThread).post(partial(done, False))
        self._send_frame(Ready(piece.transfer, piece.start))
        backend = connection.backend

        # The default argument keeps the backend alive while Gloo waits, even after `disconnect`.
        def wait(_: object = backend) -> None:
            try:
                for work in reversed(works):
                    work.wait(gloo.FOREVER)
            except RuntimeError as error:
                self._fail(connection, error)
                return shared(IoThread).post(partial(done, False))
            connection.has_carried = True
            if len(targets) > 1:
                memory.copy_all(targets, [buffer])
            shared(IoThread).post(partial(done, True))

        self._waiting.submit(wait)


def _post(connection: GlooConnection, method: str, buffer: memoryview) -> list[dist.Work]:
    piece = connection.post(method, memory.as_tensor(buffer), _PIECE_TAG)
    return [piece, connection.post(method, torch.zeros(1, device=devices.CPU), _TRAILER_TAG)]


def _end_sends(key: PieceKey, connection: GlooConnection) -> None:
    with contextlib.suppress(RuntimeError):
        # Had the peer answered because the connection broke, the piece might be unfinished.
        for work in reversed(connection.sends.pop(key, [])):
            work.wait(_SEND_TIMEOUT)
            connection.has_carried = True


def _joined(views: list[memoryview]) -> memoryview:
    return views[0] if len(views) == 1 else memory.snapshot(*views)
