"""Moves pieces between two machines as Work on a private Gloo backend of just those two ranks.

A peer's death wakes every Gloo wait except one whose message has begun to arrive. So nothing here
waits for a piece that may be unfinished. The receiver posts a receive for the piece and one for a
tiny trailer, and says Ready. The sender posts both sends. The receiver waits for the trailer, after
which the piece has come, and its answer tells the sender the same.
"""

import contextlib
import datetime
import queue
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from asyncobj._codec import memory
from asyncobj._compat import devices, torch_private
from asyncobj._compat.torch_private import Backend
from asyncobj._host.link import SocketLink
from asyncobj._host.payloads.carriers import Carrier, OnPiece
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._protocol.link_frames import GlooKey, Piece, Ready
from asyncobj._runtime import gloo
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import logger, shared
from asyncobj._runtime.workers import SerialQueue

_CONNECT_TIMEOUT = 10.0
_PIECE_TAG, _TRAILER_TAG = 1, 2


class _Devices:
    """Pairs that share a device share its one thread."""

    def __init__(self) -> None:
        self.by_host: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()


class _LinkStore(dist.Store):
    """The store through which a pair connects. It passes each value over the ranks' link."""

    def __init__(self, send: Callable[[GlooKey], None]) -> None:
        super().__init__()
        self.incoming: queue.SimpleQueue[GlooKey] = queue.SimpleQueue()
        self._send = send
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._values[key] = value
        self._send(GlooKey(len(key.encode()), key.encode() + value))

    def get(self, key: str) -> bytes:
        while key not in self._values:
            length, data = self.incoming.get()
            if not length:
                raise RuntimeError("the other rank has given up")
            self._values[data[:length].decode()] = data[length:]
        return self._values[key]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooCarrier(Carrier):
    """One queue connects and posts, and never waits for the peer after that. The other waits."""

    def __init__(self, link: SocketLink, is_lower_rank: bool) -> None:
        super().__init__(link)
        self._rank, self._peer = (0, 1) if is_lower_rank else (1, 0)
        self._store = _LinkStore(self._send_frame)
        self._device: object = None
        self._backend: Backend | None = None
        self._posting = SerialQueue()
        self._waiting = SerialQueue()
        self._unsent: dict[tuple[int, int], list[memoryview]] = {}
        self._sends: dict[tuple[int, int], list[dist.Work]] = {}  # The posting queue's own.
        self._posting.submit(partial(self._connect, link.sock.getsockname()[0]))

    def piece_bytes(self, payload: HostPayload) -> int:
        return 2**20

    def on_frame(self, frame: GlooKey | Ready) -> None:
        if isinstance(frame, GlooKey):
            self._store.incoming.put(frame)
        else:
            key = frame.transfer, frame.start
            self._posting.submit(partial(self._post_sends, key, self._unsent.pop(key)))

    def send(self, piece: Piece, payload: HostPayload, failed: Callable[[], None]) -> None:
        self._unsent[piece.transfer, piece.start] = payload.slice(piece.start, piece.stop)
        self.link.send(piece)

    def receive(self, piece: Piece, targets: Sequence[memoryview] | None, done: OnPiece) -> None:
        if targets is not None:
            self._posting.submit(partial(self._post_receives, piece, targets, done))

    def answered(self, transfer: int, start: int) -> None:
        if not self._unsent.pop((transfer, start), None):
            self._posting.submit(partial(self._end_sends, (transfer, start)))

    def close(self) -> None:
        self._unsent.clear()
        self._store.incoming.put(GlooKey(0, b""))
        self._posting.submit(self._disconnect)

    def _send_frame(self, frame: GlooKey | Ready) -> None:
        shared(IoThread).post(partial(self.link.send, frame))

    def _connect(self, host: str) -> None:
        try:
            known = shared(_Devices).by_host
            self._device = known.get(host) or known.setdefault(
                host, torch_private.gloo_device(host)
            )
            pair = torch_private.gloo_pair(self._store, self._rank, self._device, _CONNECT_TIMEOUT)
            self._backend = pair
        except (RuntimeError, ValueError) as error:
            logger.info("cannot make a private Gloo connection: %s", error)
            self._send_frame(GlooKey(0, b""))

    def _disconnect(self) -> None:
        if self._backend is not None:
            gloo.disconnect(self._backend, [self._peer])
        self._sends.clear()
        self._backend = self._device = None

    def _post(self, method: str, buffer: memoryview) -> list[dist.Work]:
        if self._backend is None:
            raise RuntimeError("there is no connection")
        post = getattr(self._backend, method)
        piece = post([memory.as_tensor(buffer)], self._peer, _PIECE_TAG)
        return [piece, post([torch.zeros(1, device=devices.CPU)], self._peer, _TRAILER_TAG)]

    def _post_sends(self, key: tuple[int, int], views: list[memoryview]) -> None:
        try:
            self._sends[key] = self._post("send", _joined(views))
        except (RuntimeError, MemoryError):
            self._disconnect()  # This fails the peer's receive, and it answers so.

    def _end_sends(self, key: tuple[int, int]) -> None:
        with contextlib.suppress(RuntimeError):
            # Had the peer answered because the connection broke, the piece might be unfinished.
            for work in reversed(self._sends.pop(key, [])):
                work.wait(datetime.timedelta(seconds=_CONNECT_TIMEOUT))

    def _post_receives(self, piece: Piece, targets: Sequence[memoryview], done: OnPiece) -> None:
        try:
            buffer = targets[0] if len(targets) == 1 else memory.allocate(piece.stop - piece.start)
            works = self._post("recv", buffer)
        except (RuntimeError, MemoryError):
            return shared(IoThread).post(partial(done, False))
        self._send_frame(Ready(piece.transfer, piece.start))
        backend = self._backend

        def wait(_: object = backend) -> None:
            try:
                for work in reversed(works):
                    work.wait(gloo.FOREVER)
            except RuntimeError:
                return shared(IoThread).post(partial(done, False))
            if len(targets) > 1:
                memory.copy_all(targets, [buffer])
            shared(IoThread).post(partial(done, True))

        self._waiting.submit(wait)


def _joined(views: list[memoryview]) -> memoryview:
    return views[0] if len(views) == 1 else memory.snapshot(*views)
