"""Each rank's endpoint in the group's store, and the journals that ranks share there.

Store calls can block, so they run on workers, one at a time for all groups, and none waits for a
key. Endpoints use only `set`, `get` and `check`, which every store has. Keys outlive a `close`, a
re-init or a restart, so any endpoint or journal may be stale.

No failure is final. A job waits out a shortage of descriptors. Any other error fails that job
alone, and the next one begins with a new client.

Who may touch what: the I/O thread submits jobs, and any thread may read `error` and let the store
go. The client and what has been published belong to the job that is running.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.distributed import Store, TCPStore

from asyncobj._host.connect import addresses
from asyncobj._host.connect.addresses import Endpoint
from asyncobj._runtime import workers
from asyncobj._runtime.io_thread import RETRY_AFTER
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

T = TypeVar("T")

_STORE_WAIT = 1.0  # How long a store call that is under way is waited for at a time.
_CONNECT_TIMEOUT = 5.0


class _StoreQueue(workers.SerialQueue):
    pass


class Directory:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.store: Store | None = store
        self.error: str | None = None  # Why the last job has failed, if it has.
        self.garbled: dict[int, str] = {}  # What is wrong with a rank's key, as last read.
        self.journal_keys: dict[str, str] = {}  # By name.
        self._client: Any = None  # Torch's stubs for stores lack `clone` and admit no bytes.
        self._rank = rank
        self._size = size
        self._published = b""
        self._unpublished: bytes | None = None  # What is to replace that.
        self._is_let_go = False
        self._has_turns = False
        self._in_use = threading.Lock()

    def publish(self, endpoint: Endpoint) -> None:
        text = endpoint.encode()
        self._has_turns = bool(endpoint.turns)
        self._submit(lambda: None, publishes=text)

    async def read(self, ranks: Sequence[int]) -> dict[int, Endpoint]:
        """Return the endpoints that exist, or raise OSError."""
        return await asyncio.wrap_future(self._submit(lambda: self._read(ranks)))

    async def append(self, name: str, nonce: str, lines: Sequence[str]) -> list[str]:
        """Add lines to a journal in one step, and return all of its lines, or raise OSError.

        If the store fails halfway and is tried again, the lines may be added twice.
        """
        return await asyncio.wrap_future(self._submit(lambda: self._append(name, nonce, lines)))

    def close(self, store_lives_on: bool) -> None:
        # Old turns would make this rank look punctual to the next users of these keys, if another
        # group keeps its port open and it then stops answering. But torch prints a stack trace when
        # a store is gone, as rank 0's often is by the end of a job.
        agent_has_store = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if self._has_turns and (store_lives_on or agent_has_store):
            concurrent.futures.wait([self._submit(lambda: None, publishes=b"")], _STORE_WAIT)
        self.let_go()

    def let_go(self) -> None:
        """Drop the store on this thread, so that its file or port is free for the next group."""
        self._is_let_go = True
        if self._in_use.acquire(timeout=_STORE_WAIT):
            self._in_use.release()
        self.store = self._client = None

    def _submit(
        self, job: Callable[[], T], publishes: bytes | None = None
    ) -> "concurrent.futures.Future[T]":
        """The future has the job's own failure, since the next job may soon change `error`."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if publishes is not None:
                self._unpublished = publishes
            if not result.set_running_or_notify_cancel():
                return
            outcome = self._attempt(job)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                if isinstance(outcome, OSError):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)

        shared(_StoreQueue).submit(run)
        return result

    def _attempt(self, job: Callable[[], T]) -> T | OSError:
        """Return a new error in place of the store's, whose frames would keep the store alive."""
        with self._in_use:
            while not self._is_let_go:
                try:
                    value = self._run(job)
                except Exception as error:
                    if is_shortage(error):
                        time.sleep(RETRY_AFTER)
                        continue
                    self.error = f"{type(error).__name__}: {error}".partition("\n")[0]
                    self._client = None
                    return OSError(self.error)
                self.error = None
                return value
            self.error = "its group has been destroyed"
            return OSError(self.error)

    def _run(self, job: Callable[[], T]) -> T:
        self._client = self._client or _own_client(self.store)
        # Nobody waits for a `publish`, so one that has failed is left to the next job.
        if self._unpublished is not None:
            self._replace(self._unpublished)
            self._unpublished = None
        return job()

    def _replace(self, text: bytes) -> None:
        # This rank's next group may use the same key, and its endpoint must not be overwritten.
        key = _key(self._rank)
        if not self._published or self._get([key]).get(key) == self._published:
            self._client.set(key, text)
            self._published = text

    def _read(self, ranks: Sequence[int]) -> dict[int, Endpoint]:
        texts = self._get([_key(rank) for rank in ranks])
        endpoints = {}
        for rank in ranks:
            self.garbled.pop(rank, None)
            text = texts.get(_key(rank))
            if not text:
                continue
            try:
                endpoints[rank] = Endpoint.decode(text)
            except (ValueError, TypeError, AttributeError):
                self.garbled[rank] = f"the store's key {_key(rank)} is garbled: {text!r:.60}"
        return endpoints

    def _append(self, name: str, nonce: str, lines: Sequence[str]) -> list[str]:
        if name not in self.journal_keys:
            key, heading = self._find_journal(name, nonce)
            lines = [heading, *lines]
        else:
            key = self.journal_keys[name]
        if lines:
            self._client.append(key, "".join(f"{line}\n" for line in lines))
        self.journal_keys[name] = key  # If the append has failed, the next try signs the journal.
        text: str = self._client.get(key).decode()
        return [line for line in text.splitlines() if not line.startswith("#")]

    def _find_journal(self, name: str, nonce: str) -> tuple[str, str]:
        """Skip the journals of earlier connections. Return a key, and a line to sign it with.

        That line has the writer's nonce, and the first has every rank's. A journal is this
        connection's if it has this rank's nonce, or if no writer has published another since.
        """
        heading = f"# {self._rank} {nonce}"
        for number in itertools.count():
            key = f"asyncobj/{name}/{number}"
            text = self._get([key]).get(key, b"").decode()
            if nonce in text:
                break
            nonces = {rank: found.nonce for rank, found in self._read(range(self._size)).items()}
            writers = [line.split()[1:3] for line in text.splitlines() if line.startswith("#")]
            if not writers:
                return key, " ".join([heading, *nonces.values()])
            if all(nonces.get(int(rank), theirs) == theirs for rank, theirs in writers):
                break
        return key, heading

    def _get(self, keys: list[str]) -> dict[str, bytes]:
        """Return the values of the keys that exist. Getting any other would wait for it."""
        if self._client.check(keys):
            present = keys
        elif len(keys) > 1:
            present = [key for key in keys if self._client.check([key])]
        else:
            present = []
        if not present:
            return {}
        return dict(zip(present, self._client.multi_get(present), strict=True))


def _own_client(store: Any) -> object:
    """Return a store that the user's own blocking `get` cannot hold up."""
    server = addresses.innermost(store)
    if not isinstance(server, TCPStore):
        return store
    # If the server goes, cloning keeps trying for the whole of the store's timeout and cannot be
    # stopped. So it has a thread of its own, which is left behind when the server stops answering.
    client = None
    while client is None or not concurrent.futures.wait([client], _STORE_WAIT).done:
        # This raises if the server has gone.
        socket.create_connection((server.host, server.port), _CONNECT_TIMEOUT).close()
        client = client or workers.run_apart(store.clone)
    return client.result()


def _key(rank: int) -> str:
    return f"asyncobj/{rank}"
