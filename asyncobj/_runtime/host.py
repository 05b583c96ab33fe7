"""The default transport: one thread per group that runs the protocols over private sockets.

Other threads only queue things for that thread, so Ctrl-C cannot leave its state half changed, and
a call's place in the queue is its place in the order.
"""

import asyncio
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributed import HashStore

from asyncobj import _devices
from asyncobj._errors import AsyncObjError, ClosedError
from asyncobj._net.mesh import Mesh
from asyncobj._protocol.call import Op
from asyncobj._runtime import completion, workers
from asyncobj._runtime.request import Request

_LINGER = 2.0
_STORE_PATIENCE = 1.0

# Unlike os.eventfd_write this keeps the GIL, so the caller returns before the thread starts work.
_signal = ctypes.PyDLL(None).eventfd_write
_signal.argtypes = (ctypes.c_int, ctypes.c_uint64)


class HostTransport:
    def __init__(self, group: Any, timeout: float, replaced: Callable[[], bool]) -> None:
        store = HashStore() if group is None else group.get_group_store()
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.timeout = timeout
        self.closed = False
        self.pending: dict[Request, None] = {}
        self._inbox: deque[tuple[Callable[[Any], None], Request]] = deque()
        self._lock = threading.RLock()
        self._bell = os.eventfd(0)
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_debug(False)
        self._loop.set_exception_handler(self._on_crash)
        self._mesh = Mesh(self._loop, store, self.rank, self.size, replaced)
        self._engine = self._mesh.engine
        self._loop.call_soon(self._open, store)
        self._thread = threading.Thread(target=self._run, name="asyncobj-io", daemon=True)
        self._thread.start()

    def submit(self, call: Request, group: Any) -> None:
        # An item that the root puts into its own collector is loaded after its future is done.
        copy = call.options.copy or (call.op is Op.SEND and call.root == self.rank)
        captures = call.capture(copy, stage=True)
        marks = [_devices.mark(device) for c in captures.values() for device in c.staged]
        call.captured = not marks
        for dst, capture in captures.items():
            call.offer(dst, capture.segments, capture.nbytes)
        if call.problem:
            call.offer_failure(call.problem)
        if call.op is Op.RECV:
            call.take_back = self._withdraw
        met = self._mesh.is_linked(call.root) if call.op >= Op.SEND else self._mesh.connector.known
        if not met and group is not None:
            call.store = group.get_group_store()
        if not self._post(self._engine.start, call, new=True):
            call.release()
            call.fail(ClosedError(f"{call} was made while its group was being closed"))
        elif marks:
            completion.when(lambda: all(mark() for mark in marks), partial(self._captured, call))

    def _withdraw(self, call: Request) -> None:
        self._post(self._engine.streams.withdraw, call)

    def shut(self, store_lives_on: bool) -> None:
        with self._lock:
            if not self.closed:
                self.closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_LINGER + 1)
        self._mesh.connector.directory.close(store_lives_on, _STORE_PATIENCE)

    def _captured(self, call: Request, error: BaseException | None) -> None:
        if error:
            call.give_up(error)
        self._post(partial(self._engine.captured, failure=call.problem), call)

    def _post(self, event: Callable[[Any], None], call: Request, new: bool = False) -> bool:
        with self._lock:
            if self.closed:
                return False
            if new:
                self.pending[call] = None
            self._inbox.append((event, call))
            _signal(self._bell, 1)
        return True

    def _open(self, store: Any) -> None:
        self._mesh.open(store)
        self._loop.add_reader(self._bell, self._drain)

    def _drain(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._inbox)):
            event, call = self._inbox.popleft()
            event(call)
        self._mesh.flush()

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._mesh.close(_LINGER))
        self._loop.close()
        os.close(self._bell)

    def _on_crash(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        workers.logger.error("%s", context["message"], exc_info=context.get("exception"))
        for call in list(self.pending):
            call.fail(AsyncObjError(f"{call} met an internal error: {context.get('exception')!r}"))
