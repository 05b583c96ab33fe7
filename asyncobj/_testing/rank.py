"""One rank of `run_ranks`: its thread, its group, and the way to end it early.

Who may touch what: the rank's thread runs the user's function, sets `result` and `error`, and then
reports its end. The thread that called `run_ranks` does all else, and reads those two only after
that report. Both threads may close the channel, since closing twice does no harm.
"""

import asyncio
import contextlib
import inspect
import math
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch.distributed as dist

from asyncobj._api import sessions
from asyncobj._api.channel import Channel, close
from asyncobj._call.session import Session
from asyncobj._compat import torch_private
from asyncobj._runtime import gloo, snapshot, threads

_MAX_LISTED = 20


def connect_groups(size: int, timeout: float) -> list[dist.ProcessGroup]:
    """Return each rank's side of a new group."""
    store = dist.HashStore()
    if not dist.is_gloo_available():  # Only the tensor collectives need a backend.
        return [dist.ProcessGroup(store, rank, size) for rank in range(size)]
    limit = min(timeout, gloo.FOREVER.total_seconds())
    with ThreadPoolExecutor(size) as pool:
        connecting = [
            pool.submit(torch_private.gloo_group, store, rank, size, limit) for rank in range(size)
        ]
    return [future.result() for future in connecting]


class Rank:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.number: int = group.rank()
        self.channel = Channel(group, transport="host")
        self.result: Any = None
        self.error: BaseException | None = None
        self._group = group
        self._thread: threading.Thread | None = None
        self._task: asyncio.Task[Any] | None = None
        self._is_interrupted = False

    def start(self, fn: Callable[[Channel], object], ended: "queue.SimpleQueue[int]") -> None:
        """Run `fn`, and put this rank's number in `ended` once it has returned or raised."""
        # A function that never returns must not keep the interpreter from exiting.
        self._thread = threading.Thread(
            target=self._run, args=(fn, ended), name=f"rank {self.number}", daemon=True
        )
        self._thread.start()

    def interrupt(self, why: str, at_fault: list[int]) -> None:
        """Fail this rank's pending and later calls, and cancel its task if it has one."""
        self._is_interrupted = True
        for session in sessions.find_all(self._group):
            _end_session(session, why, at_fault)
        task = self._task
        if task is not None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        """Fail what is pending, and free all that this rank's channels hold."""
        close(self._group, timeout=0)

    def disconnect_backend(self) -> None:
        backend = torch_private.backends(self._group).get("cpu")
        if backend is not None:
            others = [rank for rank in range(self._group.size()) if rank != self.number]
            gloo.disconnect(backend, others)

    def join(self, timeout: float) -> bool:
        """Wait for the thread to end. Return whether it has."""
        if self._thread is None or self._thread.ident is None:
            return True
        self._thread.join(max(0, min(timeout, threading.TIMEOUT_MAX)))
        return not self._thread.is_alive()

    def describe(self) -> str:
        """Say where this rank is, and which calls it has pending."""
        assert self._thread and self._thread.ident
        stack = snapshot.all_stacks().get(self._thread.ident, [])
        task = self._task
        if task is not None:
            stack = snapshot.waiting_stack(task) or stack
        stack = [(code, line) for code, line in stack if code.co_filename != threading.__file__]
        text = threads.describe_user_frames(stack, with_source=True)
        calls = [f"{call.operation} at {call.call_site}" for call in self.channel.pending()]
        pending = ", ".join(list(dict.fromkeys(calls))[:_MAX_LISTED]) or "none"
        where = text or "  Its function has ended, and it is waiting for its last calls.\n"
        return f"rank {self.number} (most recent call last):\n{where}  Pending calls: {pending}"

    def _run(self, fn: Callable[[Channel], object], ended: "queue.SimpleQueue[int]") -> None:
        try:
            result = fn(self.channel)
            self.result = (
                asyncio.run(self._await(result)) if inspect.iscoroutine(result) else result
            )
            # As at a process's exit, the calls that other ranks count on finish first.
            close(self._group, timeout=math.inf)
        except BaseException as error:  # pytest's own failures are no `Exception`.
            self.error = error
        # This comes before the closing, which makes other ranks fail in their turn.
        ended.put(self.number)
        if self.error is not None:
            self.close()

    async def _await(self, coroutine: Awaitable[object]) -> object:
        # `interrupt` sets its flag and then reads the task. This does the reverse, so at least one
        # of the two sees the other.
        self._task = asyncio.current_task()
        if self._is_interrupted and self._task:
            self._task.cancel()
        try:
            return await coroutine
        finally:
            self._task = None


def disconnect_backends(ranks: list[Rank]) -> None:
    """Close the ranks' Gloo connections, which fails the tensor collectives that wait on them."""
    # Gloo pauses for some milliseconds at each connection, so all ranks do this at once.
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(Rank.disconnect_backend, ranks))


def _end_session(session: Session, why: str, at_fault: list[int]) -> None:
    """Make a session refuse all calls. After `close`, the next call would connect afresh."""
    assert session.transport.control
    # A channel that `shrink` has made has its own numbers.
    lost = [rank for rank, member in enumerate(session.global_ranks) if member in at_fault]
    session.transport.control.run(partial(session.revoke, "", why, lost), _do_nothing)
    # With its connections open, the rank could call `shrink` and go on with a new channel.
    session.transport.begin_closing(linger=0, exits=False)


def _do_nothing() -> None:
    pass
