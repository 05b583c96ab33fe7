"""One attempt to connect a private Gloo backend of two ranks, and that backend until it ends.

Two things that Gloo does shape this. It aborts the process if it has no descriptor with which to
accept a connection, so an end gives its address only just after it has counted its free ones. And
once it has the other end's address, nothing can wake it until that end connects or it times out. So
it connects on a thread of its own, which is left behind if the attempt ends meanwhile.

Who may touch what: the I/O thread calls `on_key` and `end`. One worker at a time calls `connect`,
`post` and `disconnect`, and uses `sends`. Any thread may read the other attributes, and set
`has_carried`.
"""

import concurrent.futures
import datetime
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from asyncobj._compat import system, torch_private
from asyncobj._compat.torch_private import Backend
from asyncobj._protocol.link_frames import GlooKey
from asyncobj._runtime import gloo, workers
from asyncobj._runtime.io_thread import RETRY_AFTER
from asyncobj._runtime.process import shared

_CONNECT_TIMEOUT = 10.0
_SPARE_DESCRIPTORS = 16  # Accepting needs two, and other threads may take some meanwhile.
_GRACE = 0.25  # How long Gloo gets to return once the attempt has ended.

PieceKey = tuple[int, int]  # The transfer and the start.


class _Devices:
    """Pairs that share a device share its one thread."""

    def __init__(self) -> None:
        self.by_host: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()


class _LinkStore(dist.Store):
    """The store through which a pair connects. It passes each value over the ranks' link."""

    def __init__(self, attempt: int, send: Callable[[GlooKey], None]) -> None:
        super().__init__()
        self.incoming: queue.SimpleQueue[GlooKey | None] = queue.SimpleQueue()  # None is the end.
        self.ended = threading.Event()
        self._attempt = attempt
        self._send = send
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._values[key] = value
        self._send(GlooKey(self._attempt, len(key.encode()), key.encode() + value))

    def get(self, key: str) -> bytes:
        while key not in self._values:
            frame = self.incoming.get()
            if frame is None or self.ended.is_set():
                raise RuntimeError("one of the two ranks has given up")
            _, length, data = frame
            self._values[data[:length].decode()] = data[length:]
        return self._values[key]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooConnection:
    def __init__(self, attempt: int, is_lower_rank: bool, send: Callable[[GlooKey], None]) -> None:
        self.attempt = attempt
        self.backend: Backend | None = None
        self.has_carried = False  # Whether a piece has crossed.
        self.sends: dict[PieceKey, list[dist.Work]] = {}  # Those that have yet to be waited for.
        self._rank, self._peer = (0, 1) if is_lower_rank else (1, 0)
        self._store = _LinkStore(attempt, send)
        self._device: object = None

    @property
    def has_ended(self) -> bool:
        return self._store.ended.is_set()

    def on_key(self, frame: GlooKey) -> None:
        self._store.incoming.put(frame)

    def end(self) -> None:
        """Make `connect` return soon. A call to `disconnect` must follow."""
        self._store.ended.set()
        self._store.incoming.put(None)

    def connect(self, host: str, pause: float, waits_out_shortage: bool) -> None:
        """Connect after `pause` seconds, or else raise."""
        self._pause(pause)
        while waits_out_shortage and _is_short_of_descriptors():
            self._pause(RETRY_AFTER)
        known = shared(_Devices).by_host
        self._device = known.get(host) or known.setdefault(host, torch_private.gloo_device(host))
        # The other end may be any time late, and the count of descriptors must be a recent one.
        self._store.set(f"ready/{self._rank}", b"")
        self._store.get(f"ready/{self._peer}")
        if _is_short_of_descriptors():
            raise RuntimeError("this process is short of descriptors")
        self.backend = self._make_backend()

    def post(self, method: str, tensor: torch.Tensor, tag: int) -> dist.Work:
        """Post a "send" or a "recv"."""
        if self.backend is None:
            raise RuntimeError("there is no connection")
        work: dist.Work = getattr(self.backend, method)([tensor], self._peer, tag)
        return work

    def disconnect(self) -> None:
        if self.backend is not None:
            gloo.disconnect(self.backend, [self._peer])
        self.sends.clear()
        self.backend = self._device = None

    def _pause(self, seconds: float) -> None:
        if self._store.ended.wait(seconds):
            raise RuntimeError("one of the two ranks has given up")

    def _make_backend(self) -> Backend:
        making = workers.run_apart(
            partial(
                torch_private.gloo_pair, self._store, self._rank, self._device, _CONNECT_TIMEOUT
            )
        )
        is_last_wait = False  # Gloo gets one whole wait that has begun after the attempt's end.
        while not is_last_wait:
            is_last_wait = self.has_ended
            if concurrent.futures.wait([making], _GRACE).done:
                return making.result()
        raise RuntimeError("one of the two ranks has given up")


def _is_short_of_descriptors() -> bool:
    return system.free_descriptors() < _SPARE_DESCRIPTORS
